"""The loaders that every DataModule shares: one keyed order of examples, and held-out batches for any ranks."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from itertools import islice
from typing import Any

from lightning.pytorch import LightningDataModule

from steerlet.data.documents import Tally
from steerlet.data.settings import Split
from steerlet.datamodules.feed import Batch, Feed, Ready, SizedFeed
from steerlet.datamodules.order import Blocks, Example, Place, Position, Visit, batches
from steerlet.errors import UserError
from steerlet.evaluation.held_out import PADDING_ROW
from steerlet.lm.tokens import Tokens


class OrderedDataModule(LightningDataModule):
    """Under a plain Trainer, a loader gives one epoch. Its last batch is filled up from the next epoch's order.

    Under a `Clock` it is endless and keeps its position, which is what lets a run resume in the middle of an epoch.
    """

    #: The clock sets it.
    is_endless = False
    #: Whether a training batch holds the next one, as `following`.
    looks_ahead = False
    #: Whether rows are read as training goes, and whether they come over a network.
    streaming = is_remote = False
    reuse, reuse_span = 1, 1
    _blocks: Blocks

    def __init__(self, batch_size: int, num_workers: int, seed: int) -> None:
        super().__init__()
        self.batch_size, self.num_workers, self.seed = batch_size, num_workers, seed
        self.position = self._fetched = Position()
        self.held_out: dict[Split, list[Example]] = {}
        self.epoch_examples: int | None = None
        self._feed: Feed | None = None

    def connect(self, module: Any) -> None:
        """Take from the LightningModule what cutting examples needs, such as its LM."""

    def prepare(self, tokens: Tokens) -> None:
        """Set the order, the held-out examples and the size of an epoch."""

    def collate(self, examples: list[Example]) -> Batch:
        raise NotImplementedError

    @property
    def fingerprint(self) -> str:
        """Changes when the examples do."""
        raise NotImplementedError

    @property
    def provenance(self) -> dict[str, Any]:
        """What an export says of its data."""
        return {"data": type(self).__name__}

    @property
    def tally(self) -> Tally:
        """What was skipped or changed."""
        return Tally(self.position.place.tally if self.position.place else {})

    @property
    def epoch(self) -> int:
        """How many whole epochs have been trained on."""
        own = self.position.place.epoch if self.position.place else 0
        # On a resume, Lightning fetches a stream's first batch before it has counted the last epoch as done.
        return max(own, self.trainer.current_epoch) if self.trainer and not self.is_endless else own

    def setup(self, stage: str) -> None:
        if self.trainer is None:
            raise UserError("with no Trainer, call module.connect(data) and then data.prepare(module.tokens).")
        module: Any = self.trainer.lightning_module
        module.place(self.trainer.strategy.root_device)
        module.connect(self, self.trainer.callbacks)  # type: ignore[attr-defined]
        self.prepare(module.tokens)

    def _ranks(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _visits(self, size: int, count: int | None) -> Iterator[tuple[list[Visit], Position]]:
        """The batches of all ranks together. An epoch has `count` of them, where that is known."""
        epoch = self.epoch
        start = self.position if self.is_endless else Position(Place(epoch) if epoch else None)
        for visits, position in islice(batches(self._blocks, start, size, self.reuse, self.reuse_span), count):
            yield visits, position
            if not self.is_endless and position.place and position.place.epoch > epoch:
                return

    def train_dataloader(self) -> Feed:
        rank, ranks = self._ranks()
        size, workers = self.batch_size * ranks, min(self.num_workers, 1) if self.streaming else self.num_workers
        count = math.ceil(self.epoch_examples / size) if self.epoch_examples and not self.is_endless else None
        given = (partial(self._visits, size, count), self.collate, rank, ranks, workers, self.looks_ahead)
        self._feed = SizedFeed(count, *given) if count else Feed(*given)
        return self._feed

    def _held_out_batches(self, split: Split) -> Ready:
        """Batches hold the same rows on any number of ranks. A rank that would run short repeats one, as padding."""
        rank, ranks = self._ranks()
        examples, size = self.held_out[split], self.batch_size
        own = []
        for round_start in range(0, len(examples), size * ranks):
            rows = list(range(len(examples))[round_start + rank * size :][:size])
            own.append({**self.collate([examples[row] for row in rows or [0]]), "rows": rows or [PADDING_ROW]})
        return Ready(own)

    def val_dataloader(self) -> Ready:
        return self._held_out_batches("validation")

    def test_dataloader(self) -> Ready:
        return self._held_out_batches("test")

    def transfer_batch_to_device(self, batch: Batch, device: Any, dataloader_idx: int) -> Batch:
        if "error" in batch:
            raise batch["error"]
        self._fetched = batch.pop("position", self._fetched)
        if not self.is_endless:
            self.commit()
        return {key: value.to(device) if hasattr(value, "to") else value for key, value in batch.items()}

    def commit(self) -> None:
        """The optimiser has stepped, so the batches up to here are done with."""
        self.position = self._fetched

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.position)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        place = state_dict["place"]
        self.position = self._fetched = Position(place and Place(**place), state_dict["offset"])

    def teardown(self, stage: str) -> None:
        if self._feed:
            self._feed.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")
