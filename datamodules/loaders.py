"""One rank's batches. Those for training are made here or in worker processes."""

import signal
from collections import deque
from collections.abc import Callable, Generator, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from steerlet.datamodules.order import Example, ExampleRef, Position
from steerlet.errors import SteerletError
from steerlet.processes import STOP_SIGNALS, die_with_parent

Batch = dict[str, Any]


class _Batches(IterableDataset[Batch]):
    def __init__(
        self,
        visits: Callable[[], Iterator[tuple[list[ExampleRef], Position]]],
        collate: Callable[[list[Example]], Batch],
        share: slice,
    ) -> None:
        self.visits, self.collate, self.share = visits, collate, share

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        try:
            for visits, position in islice(
                self.visits(), *((worker.id, None, worker.num_workers) if worker else (None,))
            ):
                yield {**self.collate([visit.load() for visit in visits[self.share]]), "position": position}
        except SteerletError as error:
            # As a batch, it arrives in its turn: after the good batches, on all ranks at once, with no traceback.
            yield {"error": error}


def _start_worker(_: int) -> None:
    """A signal to the whole process group must leave the workers alive until the checkpoint is saved."""
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
    die_with_parent()


def _as_it_is(batch: Any) -> Any:
    return batch


def _with_following(batches: Iterator[Batch], count: int) -> Iterator[Batch]:
    window = deque(islice(batches, count + 1))
    while window:
        batch = window.popleft()
        yield {**batch, "following": [one for one in window if "error" not in one]}
        window.extend(islice(batches, 1))


class TrainLoader:
    """Training batches. It has no length, so where it is endless, Lightning sees the whole run as one epoch."""

    def __init__(
        self,
        visits: Callable[[], Iterator[tuple[list[ExampleRef], Position]]],
        collate: Callable[[list[Example]], Batch],
        share: slice,
        in_step: Callable[[Iterator[Batch]], Generator[Batch]],
        workers: int,
        batches_ahead: int = 0,
    ) -> None:
        """`share` is this rank's visits of a batch. `in_step` is given the batches in the main process."""
        self.batches, self.in_step = _Batches(visits, collate, share), in_step
        self.workers, self.batches_ahead = workers, batches_ahead
        self.running: list[Generator[Batch]] = []

    def _run(self) -> Generator[Batch]:
        if not self.workers:
            yield from self.batches
            return
        options: dict[str, Any] = {"worker_init_fn": _start_worker, "multiprocessing_context": "fork"}
        loader = DataLoader(
            self.batches, None, num_workers=self.workers, collate_fn=_as_it_is, prefetch_factor=16, **options
        )
        # Workers inherit the mask, so a signal cannot reach one before it has started to ignore them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            batches = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield from batches

    def __iter__(self) -> Iterator[Batch]:
        self.close()
        self.running.append(self._run())
        self.running.append(self.in_step(self.running[-1]))
        return _with_following(self.running[-1], self.batches_ahead) if self.batches_ahead else self.running[-1]

    def close(self) -> None:
        """End the workers. They ignore SIGTERM, so Python's own clean-up at exit would wait for ever."""
        while self.running:
            self.running.pop().close()


class SizedTrainLoader(TrainLoader):
    def __init__(self, count: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.count = count

    def __len__(self) -> int:
        return self.count


class HeldOutLoader:
    """Held-out batches. Lightning would take a bare list for several loaders."""

    def __init__(self, ready: list[Batch]) -> None:
        self.ready = ready

    def __len__(self) -> int:
        return len(self.ready)

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.ready)
