"""What the callbacks need of a LightningModule and of its Trainer, with types.

The callbacks lie below the modules, and so cannot name their class. Lightning's Trainer declares neither its DataModule
nor its callbacks.
"""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from lightning.pytorch import Callback, Trainer
from torch import Tensor

from steerlet.datamodules.ordered import OrderedDataModule

CallbackT = TypeVar("CallbackT", bound=Callback)


def data_of(trainer: Trainer) -> OrderedDataModule:
    return trainer.datamodule  # type: ignore[attr-defined]


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def first_of_type(callbacks: Sequence[Callback], callback_class: type[CallbackT]) -> CallbackT | None:
    for callback in callbacks:
        if isinstance(callback, callback_class):
            return callback
    return None


class TrainedModule(Protocol):
    """The part of `GuideModule` that the clock, the curves and the checkpoints use."""

    #: The run's length, which the clock works out
    total_steps: int | None
    #: Whether it logs through Lightning. The curves turn that off.
    logs_itself: bool
    #: Of the last step, before clipping
    gradient_norm: Tensor

    @property
    def schedule(self) -> str: ...

    def current_lr(self, step: int) -> float: ...

    def gathered(self) -> AbstractContextManager[None]:
        """A context in which the first rank may use the networks by itself. All ranks enter it."""

    def export(self, folder: str | os.PathLike[str], training: dict[str, Any] | None = None) -> None: ...
