"""The loaders that every DataModule shares: one keyed order of examples, and held-out batches for any ranks."""

import math
from collections.abc import Generator, Iterator
from dataclasses import asdict
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningDataModule

from steerlet.console import notice
from steerlet.data.documents import SkipCounter
from steerlet.data.settings import Split
from steerlet.datamodules.loaders import Batch, HeldOutLoader, SizedTrainLoader, TrainLoader
from steerlet.datamodules.order import Blocks, Example, ExampleRef, Place, Position, batches
from steerlet.datamodules.shares import ShardedStream, Share, dealt_again
from steerlet.errors import DataError, UserError
from steerlet.evaluation.held_out import PADDING_ROW
from steerlet.tokenization.tokens import Tokens


class OrderedDataModule(LightningDataModule):
    """Under a plain Trainer, a loader gives one epoch. Its last batch is filled up from the next epoch's order.

    Under a `Clock` it is endless and keeps its position, which is what lets a run resume in the middle of an epoch.
    """

    #: The clock sets it.
    is_endless = False
    #: How many of the next batches a training batch holds, as `following`.
    batches_ahead = 0
    #: Whether rows are read as training goes, and whether they come over a network.
    streaming = is_remote = False
    reuse, reuse_span = 1, 1
    #: A guess at `epoch_examples`, for a stream.
    expected_examples: int | None = None
    _blocks: Blocks

    def __init__(self, batch_size: int, num_workers: int, seed: int) -> None:
        super().__init__()
        self.batch_size, self.num_workers, self.seed = batch_size, num_workers, seed
        self.position, self._epoch = self._fetched = (Position(), 0)
        self._others: list[Position] = []
        self.held_out: dict[Split, list[Example]] = {}
        self.epoch_examples: int | None = None
        self._feed: TrainLoader | None = None

    @classmethod
    def linked(cls, values: dict[str, Any]) -> dict[str, Any]:
        """The constructor's arguments that follow from a run's other settings, which are by their flags' names."""
        return {}

    def connect(self, module: Any) -> None:
        """Take from the LightningModule what cutting examples needs, such as its LM."""

    def check(self) -> None:
        """Refuse what can be told with no model."""

    def coverage(self, visits: float | None = None) -> dict[str, Any] | None:
        """How many `documents` so many training examples come from, or those so far, and `of` how many."""
        return None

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
    def tally(self) -> SkipCounter:
        """What was skipped or changed. Of other ranks' shares, it holds what `gather` last heard."""
        return sum(
            (SkipCounter(position.place.tally) for position in self.positions if isinstance(position.place, Share)),
            SkipCounter(),
        )

    @property
    def positions(self) -> list[Position]:
        return [self.position, *self._others]

    @property
    def workers(self) -> int:
        return min(self.num_workers, 1) if self.streaming else self.num_workers

    @property
    def epoch(self) -> int:
        """How many whole epochs have been trained on."""
        # On a resume, Lightning fetches a stream's first batch before it has counted the last epoch as done.
        return max(self._epoch, self.trainer.current_epoch) if self.trainer and not self.is_endless else self._epoch

    def setup(self, stage: str) -> None:
        if self.trainer is None:
            raise UserError("with no Trainer, call module.connect(data) and then data.prepare(module.tokens).")
        module: Any = self.trainer.lightning_module
        module.place(self.trainer.strategy.root_device)
        module.connect(self, self.trainer.callbacks)  # type: ignore[attr-defined]
        self.prepare(module.tokens)

    def _ranks(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    @property
    def _has_peers(self) -> bool:
        """Whether other ranks read shares of their own, and so must be heard."""
        return self.streaming and self._ranks()[1] > 1 and dist.is_initialized()

    def _of_all_ranks(self, value: Any) -> list[Any]:
        dist.all_gather_object(values := [None] * self._ranks()[1], value)
        return values

    def _visits(self, size: int, count: int | None) -> Iterator[tuple[list[ExampleRef], Position]]:
        """An epoch has `count` batches, where that is known."""
        epoch = self.epoch
        start = self.position if self.is_endless else Position(Place(epoch) if epoch else None)
        return islice(batches(self._blocks, start, size, self.reuse, self.reuse_span), count)

    def _in_step(self, own: Iterator[Batch]) -> Generator[Batch]:
        """All ranks meet an error in the same batch. An epoch is over when it is over for all."""
        epoch = self.epoch
        for batch in own:
            reached = batch["position"].place.epoch if "error" not in batch else -1
            if self._has_peers and self.trainer:
                lowest = torch.tensor(reached, device=self.trainer.strategy.root_device)
                dist.all_reduce(lowest, dist.ReduceOp.MIN)
                if (reached := int(lowest)) < 0:
                    told = self._of_all_ranks(str(batch.get("error", "")))
                    batch = {"error": batch.get("error") or DataError(next(filter(None, told)))}
            yield batch | {"epochs_done": reached}
            if "error" in batch or (not self.is_endless and reached > epoch):
                return

    def train_dataloader(self) -> TrainLoader:
        rank, ranks = (0, 1) if self.streaming else self._ranks()
        size = self.batch_size * ranks
        count = math.ceil(self.epoch_examples / size) if self.epoch_examples and not self.is_endless else None
        # A strided share gives a reused example to the same rank each time, whose cache holds its negatives.
        own = (partial(self._visits, size, count), self.collate, slice(rank, None, ranks))
        given = (*own, self._in_step, self.workers, self.batches_ahead)
        self._feed = SizedTrainLoader(count, *given) if count else TrainLoader(*given)
        return self._feed

    def _held_out_batches(self, split: Split) -> HeldOutLoader:
        """Batches hold the same rows on any number of ranks. A rank that would run short repeats one, as padding."""
        rank, ranks = self._ranks()
        examples, size = self.held_out[split], self.batch_size
        own = []
        for round_start in range(0, len(examples), size * ranks):
            rows = list(range(len(examples))[round_start + rank * size :][:size])
            own.append({**self.collate([examples[row] for row in rows or [0]]), "rows": rows or [PADDING_ROW]})
        return HeldOutLoader(own)

    def val_dataloader(self) -> HeldOutLoader:
        return self._held_out_batches("validation")

    def test_dataloader(self) -> HeldOutLoader:
        return self._held_out_batches("test")

    def transfer_batch_to_device(self, batch: Batch, device: Any, dataloader_idx: int) -> Batch:
        if "error" in batch:
            raise batch["error"]
        if "position" in batch:
            self._fetched = (batch.pop("position"), batch.pop("epochs_done"))
        if not self.is_endless:
            self.commit()
        return {key: value.to(device) if hasattr(value, "to") else value for key, value in batch.items()}

    def commit(self) -> None:
        """The optimiser has stepped, so the batches up to here are done with."""
        self.position, self._epoch = self._fetched

    def gather(self) -> None:
        """Hear where the other ranks are. Every rank must call it."""
        if self._has_peers:
            self._others = self._of_all_ranks(self.position)
            del self._others[self._ranks()[0]]

    def state_dict(self) -> dict[str, Any]:
        self.gather()
        return asdict(self.position) | ({"others": list(map(asdict, self._others))} if self.streaming else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        stored = [state_dict, *state_dict.get("others", [])]
        kind: Any = Share if "rank" in (state_dict["place"] or {}) else Place
        positions = [Position(one["place"] and kind(**one["place"]), one["offset"]) for one in stored]
        own, (rank, ranks) = positions[0], self._ranks()
        if isinstance(self._blocks, ShardedStream) and kind is Share:
            positions.sort(key=lambda position: position.place.rank)
            is_same = len(positions) == ranks
            own = positions[rank] if is_same else dealt_again(positions, len(self._blocks.parts), rank, ranks)
        elif self.streaming and own.offset:
            notice("The stored position is in another order of the data, so the stream begins that epoch again.")
            own = Position(own.place)
        self.position, self._epoch = self._fetched = (own, min(x.place.epoch if x.place else 0 for x in positions))

    def teardown(self, stage: str) -> None:
        if self._feed:
            self._feed.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")
