"""What the generation callbacks share: a server that samples ahead of training, and stopping on all ranks together."""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

from lightning.pytorch import Callback, LightningModule, Trainer

from steerlet.callbacks.checkpoints import Checkpoints, pooled
from steerlet.callbacks.trained import callbacks_of, data_of, first_of_type
from steerlet.errors import DataError, UserError, require_at_least
from steerlet.generation.contract import Batch
from steerlet.generation.server_sampler import Pending, RemoteSampler
from steerlet.lm.frozen import FrozenLM
from steerlet.models.settings import Sampling, checked_address
from steerlet.remote.waiting import polling
from steerlet.tokenization.tokens import Ids

T = TypeVar("T")
# A server is asked for so many batches beyond the one in use.
_BATCHES_AHEAD = 3


class _Abandoned(BaseException):
    """Raised to unwind the work of a rank that was waiting for a server, when the ranks must stop."""


class _Agreement:
    """What the ranks know of each other while they work. Each call of `_pool` meets one call on every other rank."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.checkpoints = first_of_type(callbacks_of(trainer), Checkpoints)
        self.is_any_waiting = False
        self.has_any_failed = False
        self.signum = 0

    def _pool(self, is_waiting: bool, has_failed: bool) -> None:
        signum_here = self.checkpoints.signum if self.checkpoints else 0
        is_any_waiting, has_any_failed, signum = pooled(self.trainer, is_waiting, has_failed, signum_here)
        self.is_any_waiting = bool(is_any_waiting)
        self.has_any_failed = bool(has_any_failed)
        # Where no rank waits, a signal is left for the step's end, so that the step is not lost.
        self.signum = signum if is_any_waiting else 0

    @property
    def must_stop(self) -> bool:
        return self.has_any_failed or bool(self.signum)

    def poll(self) -> None:
        """Tell the others that this rank waits for a server, and give up the wait if they must stop."""
        self._pool(is_waiting=True, has_failed=False)
        if self.must_stop:
            raise _Abandoned

    def finish(self, has_failed: bool) -> None:
        """Tell the others that this rank's work has ended, and answer their polls until theirs has too."""
        while not self.must_stop:
            self._pool(is_waiting=False, has_failed=has_failed)
            if not self.is_any_waiting:
                return


def together(trainer: Trainer, work: Callable[[], T]) -> T:
    """The result of `work`, which every rank runs. A `DataError` on one rank is raised on all, so that they can save.

    A signal to any rank stops them all too, while one waits for a server. After such a wait, `work` must call no other
    rank.
    """
    agreement = _Agreement(trainer)
    result: Any = None
    failure = None
    try:
        with suppress(_Abandoned), polling(agreement.poll):
            result = work()
    except DataError as error:
        failure = error
    agreement.finish(has_failed=failure is not None)
    if agreement.checkpoints:
        agreement.checkpoints.stop_on(trainer, agreement.signum)
    if agreement.has_any_failed:
        raise DataError(_first_message(trainer, failure)) from failure
    return result


def _first_message(trainer: Trainer, failure: DataError | None) -> str:
    """The message of the lowest rank that failed. All ranks call it."""
    message_here = None if failure is None else str(failure)
    messages = [trainer.strategy.broadcast(message_here, rank) for rank in range(trainer.world_size)]
    return next(message for message in messages if message)


def _identity(batch: Batch) -> Hashable:
    """A batch's random keys, which tell it from any other."""
    return tuple(chain.from_iterable(batch.keys))


class ServedCallback(Callback):
    """A generation callback that may sample on a `server`, which it asks a few batches before they are needed."""

    def use_server(self, group: str, server: str | None, patience: float, **local: Any) -> None:
        """Check and keep the server's settings. `local` are the settings that only sampling in this process has."""
        require_at_least(0.1, group, patience=patience)
        for name, value in local.items():
            if server and value:
                raise UserError(f"{group}.{name} is for sampling here, and a server is given. Leave one of them out.")
        self.server = checked_address(server) if server else None
        self.patience = patience
        self._sampler: RemoteSampler | None = None
        self._pending: dict[Hashable, Pending] = {}

    def remote(self, lm: FrozenLM) -> RemoteSampler:
        """The server's client, which is made on first use."""
        assert self.server
        if self._sampler is None:
            self._sampler = RemoteSampler(self.server, lm, self.patience)
        return self._sampler

    def served(
        self, lm: FrozenLM, batches: Sequence[Batch], sampling: Sampling, stops: Collection[int]
    ) -> list[list[Ids]]:
        """The first batch's samples, as [contexts][copies]. Those of the other batches are asked for now."""
        sampler = self.remote(lm)
        for batch in batches:
            identity = _identity(batch)
            if identity not in self._pending:
                self._pending[identity] = sampler.submit(batch, sampling, stops)
        samples = sampler.collect(self._pending.pop(_identity(batches[0])))
        while len(self._pending) > 2 * _BATCHES_AHEAD:  # Some were never used, as past the end of an epoch.
            oldest = next(iter(self._pending))
            del self._pending[oldest]
        return samples

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.server and stage == "fit" and data_of(trainer):
            data_of(trainer).batches_ahead = _BATCHES_AHEAD

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._sampler:
            self._sampler.close()
        self._sampler = None
        self._pending = {}

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")  # Lightning skips it after an exception.
