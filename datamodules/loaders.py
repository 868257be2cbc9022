"""One rank's batches. Those for training are made here or in worker processes."""

import signal
from collections import deque
from collections.abc import Callable, Generator, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from steerlet.datamodules.order import Example, PlannedBatch
from steerlet.errors import SteerletError
from steerlet.processes import STOP_SIGNALS, die_with_parent

ExampleBatch = dict[str, Any]
#: Passes a rank's batches on, in the main process, and ends or fails where the other ranks do.
InStep = Callable[[Iterator[ExampleBatch]], Generator[ExampleBatch]]

# A worker stalls while it tokenises a stream's next block, so it keeps many batches ready.
_PREFETCHED_BATCHES = 16


class CollatedBatches(IterableDataset[ExampleBatch]):
    """This rank's training batches, each with the `position` after it. Workers take turns to collate them.

    Args:
        plan: Gives the batches as visits, from the run's position on.
        collate: Makes a batch of examples.
        rank_slice: This rank's visits of each planned batch.
    """

    def __init__(
        self,
        plan: Callable[[], Iterator[PlannedBatch]],
        collate: Callable[[list[Example]], ExampleBatch],
        rank_slice: slice,
    ) -> None:
        self.plan = plan
        self.collate = collate
        self.rank_slice = rank_slice

    def __iter__(self) -> Iterator[ExampleBatch]:
        worker = get_worker_info()
        try:
            planned = self.plan()
            if worker is not None:
                planned = islice(planned, worker.id, None, worker.num_workers)
            for visits, position in planned:
                examples = [visit.load() for visit in visits[self.rank_slice]]
                yield {**self.collate(examples), "position": position}
        except SteerletError as error:
            # As a batch, it arrives in its turn: after the good batches, on all ranks at once, with no traceback.
            yield {"error": error}


def _start_worker(worker_id: int) -> None:
    """Make a worker ignore stop signals: one sent to the whole group must leave it alive until the run is saved."""
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
    die_with_parent()


def _unchanged(batch: Any) -> Any:
    """A `collate_fn` for batches that are whole already. The default would convert their values."""
    return batch


def _with_following(batches: Iterator[ExampleBatch], count: int) -> Iterator[ExampleBatch]:
    """Each batch, with up to `count` of the next ones as its `following`."""
    window = deque(islice(batches, count + 1))
    while window:
        batch = window.popleft()
        following = [later for later in window if "error" not in later]
        yield {**batch, "following": following}
        window.extend(islice(batches, 1))


class TrainLoader:
    """Training batches. It has no length, so where it is endless, Lightning sees the whole run as one epoch."""

    def __init__(self, batches: CollatedBatches, in_step: InStep, workers: int, batches_ahead: int) -> None:
        self.batches = batches
        self.in_step = in_step
        self.workers = workers
        self.batches_ahead = batches_ahead
        self._running: list[Generator[ExampleBatch]] = []

    def _from_workers(self) -> Generator[ExampleBatch]:
        """The batches, from worker processes if there are to be any."""
        if not self.workers:
            yield from self.batches
            return
        loader = DataLoader(
            self.batches,
            batch_size=None,
            num_workers=self.workers,
            collate_fn=_unchanged,
            prefetch_factor=_PREFETCHED_BATCHES,
            worker_init_fn=_start_worker,
            multiprocessing_context="fork",
        )
        # Workers inherit the mask, so a signal cannot reach one before it has started to ignore them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            batches = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield from batches

    def __iter__(self) -> Iterator[ExampleBatch]:
        self.close()
        from_workers = self._from_workers()
        in_step = self.in_step(from_workers)
        self._running = [from_workers, in_step]
        if self.batches_ahead:
            return _with_following(in_step, self.batches_ahead)
        return in_step

    def close(self) -> None:
        """End the workers. They ignore SIGTERM, so Python's own clean-up at exit would wait for ever."""
        while self._running:
            self._running.pop().close()


class SizedTrainLoader(TrainLoader):
    """The training batches of one epoch, where their number is known."""

    def __init__(self, batches: CollatedBatches, in_step: InStep, workers: int, batches_ahead: int, count: int) -> None:
        super().__init__(batches, in_step, workers, batches_ahead)
        self.count = count

    def __len__(self) -> int:
        return self.count


class HeldOutLoader:
    """Held-out batches. Lightning would take a bare list for several loaders."""

    def __init__(self, ready: list[ExampleBatch]) -> None:
        self.ready = ready

    def __len__(self) -> int:
        return len(self.ready)

    def __iter__(self) -> Iterator[ExampleBatch]:
        return iter(self.ready)
