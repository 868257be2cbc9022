"""What the generation callbacks share: a server that samples ahead of training, and stopping on all ranks together."""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from lightning.pytorch import Callback, LightningModule, Trainer

from steerlet.callbacks.checkpoints import Checkpoints, pooled
from steerlet.errors import DataError, UserError, require_at_least
from steerlet.generation.contract import Batch
from steerlet.generation.server_sampler import Pending, RemoteSampler
from steerlet.lm.frozen import FrozenLM
from steerlet.models.settings import Sampling, checked_address
from steerlet.remote.waiting import polling
from steerlet.tokenization.tokens import Ids

T = TypeVar("T")
_BATCHES_AHEAD = 3


class _Abandoned(BaseException):
    """It unwinds the work of a rank that was waiting for a server."""


class _Agreement:
    """What the ranks know of each other while they work. Each call of `_pool` meets one call on every other rank."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.checkpoints = next((one for one in trainer.callbacks if isinstance(one, Checkpoints)), None)
        self.is_any_waiting = False
        self.has_any_failed = False
        self.signum = 0

    def _pool(self, is_waiting: bool, has_failed: bool) -> None:
        own_signum = self.checkpoints.signum if self.checkpoints else 0
        is_any_waiting, has_any_failed, signum = pooled(self.trainer, is_waiting, has_failed, own_signum)
        self.is_any_waiting = bool(is_any_waiting)
        self.has_any_failed = bool(has_any_failed)
        # Where no rank waits, a signal is left for the step's end, so that the step is not lost.
        self.signum = signum if is_any_waiting else 0

    @property
    def must_stop(self) -> bool:
        return self.has_any_failed or bool(self.signum)

    def poll(self) -> None:
        """For a rank that waits for a server."""
        self._pool(is_waiting=True, has_failed=False)
        if self.must_stop:
            raise _Abandoned

    def finish(self, has_failed: bool) -> None:
        """For a rank whose work has ended. It answers the others' polls until theirs has too."""
        while not self.must_stop:
            self._pool(is_waiting=False, has_failed=has_failed)
            if not self.is_any_waiting:
                return


def together(trainer: Trainer, work: Callable[[], T]) -> T:
    """What fails on one rank stops them all before the batch is used, so that they can save.

    So does a signal to any rank while one waits for a server. After such a wait, `work` must call no other rank.
    """
    agreement = _Agreement(trainer)
    found: Any = None
    failure = None
    try:
        with suppress(_Abandoned), polling(agreement.poll):
            found = work()
    except DataError as error:
        failure = error
    agreement.finish(has_failed=failure is not None)
    if agreement.checkpoints:
        agreement.checkpoints.stop_on(trainer, agreement.signum)
    if agreement.has_any_failed:
        told = [trainer.strategy.broadcast(failure and str(failure), rank) for rank in range(trainer.world_size)]
        raise DataError(next(filter(None, told))) from failure
    return found


def _name(batch: Batch) -> Hashable:
    return tuple(key for keys in batch.keys for key in keys)


class ServedCallback(Callback):
    """With a `server`, its samples are asked for a few batches before they are needed."""

    def use_server(self, group: str, server: str | None, patience: float, **local: Any) -> None:
        """`local` are the settings that only sampling in this process has."""
        require_at_least(0.1, group, patience=patience)
        if server and (given := [name for name, value in local.items() if value]):
            raise UserError(f"{group}.{given[0]} is for sampling here, and a server is given. Leave one of them out.")
        self.server, self.patience = server and checked_address(server), patience
        self._sampler: RemoteSampler | None = None
        self._asked: dict[Hashable, Pending] = {}

    def remote(self, lm: FrozenLM) -> RemoteSampler:
        assert self.server
        self._sampler = self._sampler or RemoteSampler(self.server, lm, self.patience)
        return self._sampler

    def served(
        self, lm: FrozenLM, batches: Sequence[Batch], sampling: Sampling, stops: Collection[int]
    ) -> list[list[Ids]]:
        """The first batch's samples. The others are asked for now."""
        sampler = self.remote(lm)
        for batch in (batch for batch in batches if _name(batch) not in self._asked):
            self._asked[_name(batch)] = sampler.submit(batch, sampling, stops)
        found = sampler.collect(self._asked.pop(_name(batches[0])))
        while len(self._asked) > 2 * _BATCHES_AHEAD:  # Some were never used, as past the end of an epoch.
            del self._asked[next(iter(self._asked))]
        return found

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        if self.server and stage == "fit" and trainer.datamodule:
            trainer.datamodule.batches_ahead = _BATCHES_AHEAD

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._sampler:
            self._sampler.close()
        self._sampler, self._asked = None, {}

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")  # Lightning skips it after an exception.
