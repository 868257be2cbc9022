"""Any LightningDataModule with map-style datasets, given our order, so that it resumes exactly on any ranks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from filelock import FileLock
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from steerlet.datamodules.index import Indexed
from steerlet.datamodules.loaders import Batch
from steerlet.datamodules.order import Example
from steerlet.datamodules.ordered import OrderedDataModule
from steerlet.errors import UserError
from steerlet.keys import digest
from steerlet.storage import cache_root


class _Items:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader.dataset)  # type: ignore[arg-type]

    def __getitem__(self, index: int) -> Example:
        return {"loader": self.loader, "index": range(len(self))[index]}


class Adopted(OrderedDataModule):
    """It keeps the loaders' datasets and `collate_fn`, and the training loader's batch size and number of workers."""

    def __init__(self, inner: LightningDataModule, seed: int) -> None:
        self.inner, self.name = inner, type(inner).__name__
        cache_root().mkdir(parents=True, exist_ok=True)
        with FileLock(cache_root() / f".{self.name}.lock"):  # The ranks have not met yet.
            inner.prepare_data()
        inner.setup("fit")
        train, validation, test = self._items("train"), self._items("val"), None
        if is_overridden("test_dataloader", inner):
            inner.setup("test")
            test = self._items("test")
        super().__init__(train.loader.batch_size or 1, train.loader.num_workers, seed)
        self._blocks, self.epoch_examples = Indexed(train, np.arange(len(train)), seed), len(train)
        self.held_out = {"validation": validation, "test": test or []}  # type: ignore[dict-item]

    def _items(self, stage: str) -> _Items:
        method = f"{stage}_dataloader"
        loader = getattr(self.inner, method)() if is_overridden(method, self.inner) else None
        is_plain = isinstance(loader, DataLoader) and type(loader.sampler) in (RandomSampler, SequentialSampler)
        if not (loader and is_plain and loader.batch_size):
            raise UserError(
                f"{self.name}.{method} must give a DataLoader with a batch_size and no sampler, on a dataset "
                "that has a length and is not empty. For a stream, subclass steerlet.datamodules.base.CorpusDataModule."
            )
        return _Items(loader)

    def __getattr__(self, name: str) -> Any:
        """A module reads what it needs to know, such as `max_tokens`, from the user's own."""
        return getattr(self.__dict__["inner"], name)

    def connect(self, module: Any) -> None:
        getattr(self.inner, "connect", lambda _: None)(module)

    def collate(self, examples: list[Example]) -> Batch:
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

    def transfer_batch_to_device(self, batch: Batch, device: Any, dataloader_idx: int) -> Batch:
        return move_data_to_device(super().transfer_batch_to_device(batch, device, dataloader_idx), device)
