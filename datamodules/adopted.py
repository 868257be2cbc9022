"""Any LightningDataModule with map-style datasets, given our order, so that it resumes exactly on any ranks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from steerlet.data.settings import Split
from steerlet.datamodules.index import Indexed
from steerlet.datamodules.loaders import ExampleBatch
from steerlet.datamodules.order import Example
from steerlet.datamodules.ordered import OrderedDataModule
from steerlet.errors import UserError
from steerlet.keys import digest
from steerlet.storage import cache_root


class _Items:
    """A loader's dataset as examples. Each only names its item, which `Adopted.collate` then loads."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader.dataset)  # type: ignore[arg-type]

    def __getitem__(self, index: int) -> Example:
        # Indexing a range raises IndexError past the end, which is what ends a loop over the items.
        return {"loader": self.loader, "index": range(len(self))[index]}


class Adopted(OrderedDataModule):
    """A user's LightningDataModule, in our order.

    It keeps the loaders' datasets and `collate_fn`, and the training loader's batch size and number of workers.
    """

    def __init__(self, inner: LightningDataModule, seed: int) -> None:
        self.inner = inner
        self.name = type(inner).__name__
        cache_root().mkdir(parents=True, exist_ok=True)
        with FileLock(cache_root() / f".{self.name}.lock"):  # The ranks have not met yet.
            inner.prepare_data()
        inner.setup("fit")
        train = self._items("train")
        held_out: dict[Split, Any] = {"validation": self._items("val"), "test": []}
        if is_overridden("test_dataloader", inner):
            inner.setup("test")
            held_out["test"] = self._items("test")

        super().__init__(train.loader.batch_size or 1, train.loader.num_workers, seed)
        self._blocks = Indexed(train, np.arange(len(train)), seed)
        self.epoch_examples = len(train)
        self.held_out = held_out

    def _items(self, stage: str) -> _Items:
        """The items of the user's loader for a stage. One that chooses its own order or batches is refused."""
        method = f"{stage}_dataloader"
        loader = None
        if is_overridden(method, self.inner):
            loader = getattr(self.inner, method)()
        is_plain = isinstance(loader, DataLoader) and type(loader.sampler) in (RandomSampler, SequentialSampler)
        if not (loader and is_plain and loader.batch_size):
            raise UserError(
                f"{self.name}.{method} must give a DataLoader with a batch_size and no sampler, on a dataset "
                "that has a length and is not empty. For a stream, subclass steerlet.datamodules.base.CorpusDataModule."
            )
        return _Items(loader)

    def __getattr__(self, name: str) -> Any:
        """Any other attribute is that of the user's DataModule, so that a module finds `max_tokens` and the like."""
        return getattr(self.__dict__["inner"], name)

    def connect(self, module: LightningModule) -> None:
        if hasattr(self.inner, "connect"):
            self.inner.connect(module)

    def collate(self, examples: list[Example]) -> ExampleBatch:
        loader = examples[0]["loader"]
        batch = loader.collate_fn([loader.dataset[example["index"]] for example in examples])
        if not isinstance(batch, Mapping):
            raise UserError(f"the batches of {self.name} must be dicts, not {type(batch).__name__}s.")
        return dict(batch)

    @property
    def fingerprint(self) -> str:
        sizes = [self.epoch_examples, *map(len, self.held_out.values())]
        return digest([getattr(self.inner, "fingerprint", None), sizes])

    @property
    def provenance(self) -> dict[str, Any]:
        return {"data": self.name}

    def transfer_batch_to_device(self, batch: ExampleBatch, device: torch.device, dataloader_idx: int) -> ExampleBatch:
        batch = super().transfer_batch_to_device(batch, device, dataloader_idx)
        return move_data_to_device(batch, device)  # A user's batch may hold tensors within lists and dicts.
