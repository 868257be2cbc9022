"""What a run's callbacks need of any LightningModule. They lie below the modules, and so cannot name their class."""

import os
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor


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

    @property
    def data(self) -> Any:
        """Its DataModule."""

    def current_lr(self, step: int) -> float: ...

    def gathered(self) -> AbstractContextManager[None]:
        """All ranks enter it. Meanwhile the first one may use the networks by itself."""

    def export(self, folder: str | os.PathLike[str], training: dict[str, Any] | None = None) -> None: ...
