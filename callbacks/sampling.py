"""What the generation callbacks share: a server that samples ahead of training, and failing on all ranks together."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeVar

from lightning.pytorch import Callback, Trainer

from steerlet.errors import DataError, UserError, require_at_least
from steerlet.generation.contract import Batch
from steerlet.generation.remote.sampler import Pending, RemoteSampler
from steerlet.models.settings import Sampling, checked_address
from steerlet.tokenization.tokens import Ids

T = TypeVar("T")
_BATCHES_AHEAD = 3


def together(trainer: Trainer, work: Callable[[], T]) -> T:
    """What fails on one rank stops them all before the batch is used, so that they can save."""
    found: Any = None
    failure = None
    try:
        found = work()
    except DataError as error:
        failure = error
    if trainer.strategy.reduce_boolean_decision(failure is not None, all=False):
        told = (trainer.strategy.broadcast(failure and str(failure), rank) for rank in range(trainer.world_size))
        raise DataError(next(filter(None, list(told)))) from failure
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

    def sampler(self, module: Any) -> RemoteSampler:
        assert self.server
        self._sampler = self._sampler or RemoteSampler(self.server, module.lm, self.patience)
        return self._sampler

    def served(
        self, module: Any, batches: Sequence[Batch], sampling: Sampling, stops: Collection[int]
    ) -> list[list[Ids]]:
        """The first batch's samples. The others are asked for now."""
        sampler = self.sampler(module)
        for batch in (batch for batch in batches if _name(batch) not in self._asked):
            self._asked[_name(batch)] = sampler.submit(batch, sampling, stops)
        found = sampler.collect(self._asked.pop(_name(batches[0])))
        while len(self._asked) > 2 * _BATCHES_AHEAD:  # Some were never used, as past the end of an epoch.
            del self._asked[next(iter(self._asked))]
        return found

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self.server and stage == "fit" and trainer.datamodule:
            trainer.datamodule.batches_ahead = _BATCHES_AHEAD

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if self._sampler:
            self._sampler.close()
        self._sampler, self._asked = None, {}

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")  # Lightning skips it after an exception.
