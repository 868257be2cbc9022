"""The loaders that every DataModule shares: one keyed order of examples, and held-out batches for any ranks."""

import math
from collections.abc import Generator, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import LightningDataModule

from steerlet.console import notice
from steerlet.data.documents import SkipCounter
from steerlet.data.settings import Split
from steerlet.datamodules.loaders import CollatedBatches, ExampleBatch, HeldOutLoader, SizedTrainLoader, TrainLoader
from steerlet.datamodules.order import Blocks, EpochStart, Example, PlannedBatch, Position, planned_batches
from steerlet.datamodules.shares import Share, dealt_again
from steerlet.datamodules.stream import ShardedStream
from steerlet.errors import DataError, UserError
from steerlet.evaluation.held_out import PADDING_ROW
from steerlet.tokenization.tokens import Tokens

# A rank that has met an error gives this as its epoch, so that the minimum over ranks tells all of them.
_FAILED = -1


class _Progress(NamedTuple):
    """This rank's position, and how many epochs all ranks have finished."""

    position: Position
    epochs_done: int


def _position_from(stored: dict[str, Any]) -> Position:
    """The inverse of `Position.as_stored`."""
    place = stored["place"]
    if not place:
        return Position(None, stored["offset"])
    if "rank" in place:
        return Position(Share.from_stored(place), stored["offset"])
    return Position(EpochStart(**place), stored["offset"])


def _position_in_stream(stored: list[Position], parts_in_epoch: int, rank: int, ranks: int) -> Position:
    """Where a rank goes on in a stream, given the stored position of every former rank."""
    position_of = {}
    share_of = {}
    for position in stored:
        assert isinstance(position.place, Share)
        position_of[position.place.rank] = position
        share_of[position.place.rank] = position.place.after_visits(position.offset)
    if len(stored) == ranks:
        return position_of[rank]
    shares = [share_of[former_rank] for former_rank in sorted(share_of)]
    return Position(dealt_again(shares, parts_in_epoch, rank, ranks))


class OrderedDataModule(LightningDataModule):
    """A DataModule whose order of examples is keyed, and so can be resumed on any number of ranks.

    Under a plain Trainer, a loader gives one epoch. Its last batch is filled up from the next epoch's order. Under a
    `Clock` it is endless and keeps its position, which is what lets a run resume in the middle of an epoch.
    """

    #: Whether the training loader goes on past an epoch's end. The clock sets it.
    is_endless = False
    #: How many of the next batches a training batch holds, as `following`.
    batches_ahead = 0
    #: Whether rows are read as training goes.
    streaming = False
    #: Whether they come over a network.
    is_remote = False
    #: How many times an epoch visits each example, and how many examples pass between two of those visits.
    reuse = 1
    reuse_span = 1
    #: A guess at `epoch_examples`, for a stream.
    expected_examples: int | None = None
    _blocks: Blocks

    def __init__(self, batch_size: int, num_workers: int, seed: int) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.seed = seed
        self.held_out: dict[Split, list[Example]] = {}
        self.epoch_examples: int | None = None
        # A fetched batch counts as trained on only once the optimiser has stepped, and `commit` is called.
        self._fetched = _Progress(Position(), 0)
        self.position = Position()
        self._epochs_done = 0
        self._others: list[Position] = []  # Those of the other ranks, as `gather` last heard them
        self._train_loader: TrainLoader | None = None

    @classmethod
    def linked(cls, values: dict[str, Any]) -> dict[str, Any]:
        """The constructor's arguments that follow from a run's other settings, which are by their flags' names."""
        return {}

    def check(self) -> None:
        """Raise the errors that can be found with no model."""

    def coverage(self, visits: float | None = None) -> dict[str, Any] | None:
        """How much of the corpus so many visits cover, or those so far: a number of `documents`, `of` how many."""
        return None

    def prepare(self, tokens: Tokens) -> None:
        """Set the order, the held-out examples and the size of an epoch."""

    def collate(self, examples: list[Example]) -> ExampleBatch:
        raise NotImplementedError

    @property
    def fingerprint(self) -> str:
        """A hash that changes when the examples do."""
        raise NotImplementedError

    @property
    def provenance(self) -> dict[str, Any]:
        """What an export says of its data."""
        return {"data": type(self).__name__}

    @property
    def positions(self) -> list[Position]:
        """This rank's position, and in a stream the others', as `gather` last heard them."""
        return [self.position, *self._others]

    @property
    def _shares(self) -> list[Share]:
        """The ranks' shares of a stream. An indexed corpus has none."""
        return [position.place for position in self.positions if isinstance(position.place, Share)]

    @property
    def tally(self) -> SkipCounter:
        """What was skipped or changed. Of other ranks' shares, it holds what `gather` last heard."""
        tally = SkipCounter()
        for share in self._shares:
            tally += SkipCounter(share.tally)
        return tally

    @property
    def workers(self) -> int:
        """How many processes make batches. A second one would read and tokenise all of a stream's share again."""
        return min(self.num_workers, 1) if self.streaming else self.num_workers

    @property
    def epoch(self) -> int:
        """How many whole epochs have been trained on."""
        if self.is_endless or self.trainer is None:
            return self._epochs_done
        # On a resume, Lightning fetches a stream's first batch before it has counted the last epoch as done.
        return max(self._epochs_done, self.trainer.current_epoch)

    def setup(self, stage: str) -> None:
        if self.trainer is None:
            raise UserError("with no Trainer, call module.connect(data) and then data.prepare(module.tokens).")
        module: Any = self.trainer.lightning_module  # A GuideModule, which lies in a layer above
        module.place(self.trainer.strategy.root_device)
        module.connect(self, self.trainer.callbacks)  # type: ignore[attr-defined]
        self.prepare(module.tokens)

    def _ranks(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks."""
        if self.trainer is None:
            return 0, 1
        return self.trainer.global_rank, self.trainer.world_size

    @property
    def _has_peers(self) -> bool:
        """Whether other ranks read shares of their own, and so must be heard."""
        _, ranks = self._ranks()
        return self.streaming and ranks > 1 and dist.is_initialized()

    def _of_all_ranks(self, value: Any) -> list[Any]:
        _, ranks = self._ranks()
        values = [None] * ranks
        dist.all_gather_object(values, value)
        return values

    def _plan(self, size: int, count: int | None) -> Iterator[PlannedBatch]:
        """The batches that the loader is to give: `count` of them, or without end where that is None."""
        if self.is_endless:
            start = self.position
        elif self.epoch > 0:
            start = Position(EpochStart(self.epoch))
        else:
            start = Position()
        return islice(planned_batches(self._blocks, start, size, self.reuse, self.reuse_span), count)

    def _lowest_of_ranks(self, number: int) -> int:
        assert self.trainer
        lowest = torch.tensor(number, device=self.trainer.strategy.root_device)
        dist.all_reduce(lowest, dist.ReduceOp.MIN)
        return int(lowest)

    def _shared_error(self, error: Exception | None) -> Exception:
        """This rank's error, or else that of the first rank that has one. Every rank must call it."""
        messages = self._of_all_ranks(str(error or ""))
        if error is not None:
            return error
        return DataError(next(message for message in messages if message))

    def _in_step(self, batches: Iterator[ExampleBatch]) -> Generator[ExampleBatch]:
        """The batches, each with `epochs_done`. All ranks meet an error in the same one, and end an epoch together."""
        first_epoch = self.epoch
        for batch in batches:
            epochs_done = _FAILED if "error" in batch else batch["position"].epoch
            if self._has_peers and self.trainer:
                epochs_done = self._lowest_of_ranks(epochs_done)
                if epochs_done == _FAILED:
                    batch = {"error": self._shared_error(batch.get("error"))}
            yield batch | {"epochs_done": epochs_done}
            is_epoch_over = not self.is_endless and epochs_done > first_epoch
            if "error" in batch or is_epoch_over:
                return

    def train_dataloader(self) -> TrainLoader:
        # A stream plans this rank's batches alone. An index plans those of all ranks together.
        rank, ranks = (0, 1) if self.streaming else self._ranks()
        size = self.batch_size * ranks
        count = None
        if self.epoch_examples and not self.is_endless:
            count = math.ceil(self.epoch_examples / size)
        # A strided slice gives a reused example to the same rank each time, whose cache holds its negatives.
        batches = CollatedBatches(partial(self._plan, size, count), self.collate, slice(rank, None, ranks))
        if count is None:
            self._train_loader = TrainLoader(batches, self._in_step, self.workers, self.batches_ahead)
        else:
            self._train_loader = SizedTrainLoader(batches, self._in_step, self.workers, self.batches_ahead, count)
        return self._train_loader

    def _held_out_batches(self, split: Split) -> HeldOutLoader:
        """This rank's batches of a held-out split. A batch holds the same `rows` on any number of ranks."""
        rank, ranks = self._ranks()
        examples = self.held_out[split]
        batches = []
        for round_start in range(0, len(examples), self.batch_size * ranks):
            start = round_start + rank * self.batch_size
            end = min(start + self.batch_size, len(examples))
            rows = list(range(start, end))
            if rows:
                batch = self.collate([examples[row] for row in rows])
            else:  # Ranks must take equal numbers of steps, so one that runs short repeats an example, as padding.
                batch = self.collate([examples[0]])
                rows = [PADDING_ROW]
            batches.append({**batch, "rows": rows})
        return HeldOutLoader(batches)

    def val_dataloader(self) -> HeldOutLoader:
        return self._held_out_batches("validation")

    def test_dataloader(self) -> HeldOutLoader:
        return self._held_out_batches("test")

    def transfer_batch_to_device(self, batch: ExampleBatch, device: torch.device, dataloader_idx: int) -> ExampleBatch:
        """Lightning calls this as a batch's turn comes, so here its error is raised and its position noted."""
        if "error" in batch:
            raise batch["error"]
        if "position" in batch:
            self._fetched = _Progress(batch.pop("position"), batch.pop("epochs_done"))
        if not self.is_endless:
            self.commit()
        moved = {}
        for key, value in batch.items():
            moved[key] = value.to(device) if hasattr(value, "to") else value
        return moved

    def commit(self) -> None:
        """Count the batches that were fetched as trained on. It is called once the optimiser has stepped."""
        self.position = self._fetched.position
        self._epochs_done = self._fetched.epochs_done

    def gather(self) -> None:
        """Hear where the other ranks are. Every rank must call it."""
        if self._has_peers:
            rank, _ = self._ranks()
            self._others = self._of_all_ranks(self.position)
            del self._others[rank]

    def state_dict(self) -> dict[str, Any]:
        self.gather()
        state = self.position.as_stored()
        if self.streaming:
            state["others"] = [position.as_stored() for position in self._others]
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        positions = [_position_from(stored) for stored in [state_dict, *state_dict.get("others", [])]]
        position = positions[0]
        if isinstance(self._blocks, ShardedStream) and isinstance(position.place, Share):
            rank, ranks = self._ranks()
            position = _position_in_stream(positions, len(self._blocks.parts), rank, ranks)
        elif self.streaming and position.offset:
            notice("The stored position is in another order of the data, so the stream begins that epoch again.")
            position = Position(position.place)
        self._fetched = _Progress(position, min(stored.epoch for stored in positions))
        self.commit()

    def teardown(self, stage: str) -> None:
        if self._train_loader is not None:
            self._train_loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")
