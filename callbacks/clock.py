"""A run's clock: when a step ends, when to validate, and when to stop. Only this file touches Lightning's loops.

Lightning's saved loop state repeats or skips work, depending on the hook that saved it. So checkpoints hold none of it.
Lightning sees each start as one new, endless epoch, and is told only the number of optimiser steps taken. Epochs are
the DataModule's.
"""

import math
import sys
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from steerlet.callbacks.trained import TrainedModule, data_of
from steerlet.datamodules.ordered import OrderedDataModule
from steerlet.errors import UserError
from steerlet.keys import integer

#: Trainer arguments that leave timing to the clock.
ENDLESS = {"max_steps": -1, "max_epochs": -1, "val_check_interval": sys.maxsize, "check_val_every_n_epoch": None}
# A stream may be longer than it was estimated to be, and its last steps must not have a rate of 0.
_LONGER_THAN_EXPECTED = 1.15
# Without it, a whole number of steps that was computed a hair too high would be rounded up.
_ROUNDING_ERROR = 1e-9


def ends_step(trainer: Trainer, batch_idx: int) -> bool:
    """Whether the optimiser steps after this batch."""
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0


def examples_in_a_step(trainer: Trainer, data: OrderedDataModule) -> int:
    """How many examples an optimiser step trains on, over all ranks."""
    return data.batch_size * trainer.world_size * trainer.accumulate_grad_batches


def _is_count_or_share(value: float) -> bool:
    """Lightning's convention: an int counts batches, and a float is a share of an epoch."""
    if isinstance(value, int):
        return value >= 1
    return isinstance(value, float) and 0 < value <= 1


def _passes_a_multiple(before: float, now: float, period: float | None) -> bool:
    return period is not None and now // period > before // period


class Clock(Callback):
    """Decides when a run validates and stops, and moves the data's position on after each optimiser step.

    It comes first among the callbacks, so that the others see a step's end already booked.
    The arguments are the Trainer's, with their usual meanings, and take the place of its own.
    Validation waits for the end of the optimiser step.
    """

    def __init__(
        self,
        seed: int = 0,
        max_steps: int = -1,
        max_epochs: int | None = None,
        val_check_interval: float | None = None,
        check_val_every_n_epoch: int | None = None,
        limit_train_batches: float | None = None,
    ) -> None:
        self.seed = seed
        self.max_steps = None if max_steps == -1 else max_steps
        self.max_epochs = None if max_epochs == -1 else max_epochs
        self.interval = val_check_interval
        self.every_n_epochs: int | None = None
        if check_val_every_n_epoch:
            self.every_n_epochs = check_val_every_n_epoch
        elif val_check_interval is None:
            self.every_n_epochs = 1
        self.limit_train_batches = limit_train_batches
        #: The run's length in optimiser steps, where it is known
        self.total_steps = self.max_steps
        #: One rank's batches in an epoch, where that is known. Epochs may end inside a batch.
        self.epoch_batches: float | None = None
        #: Whether a validation is due and has not ended. A checkpoint keeps this, so that a resume makes up for it.
        self.owes_validation = False
        for name, count in {"max_steps": self.max_steps, "max_epochs": self.max_epochs}.items():
            if count is not None and count < 1:
                raise UserError(f"trainer.{name} is {count}, but must be 1 or more, or -1 for no limit.")
        for name, value in {"val_check_interval": self.interval, "limit_train_batches": limit_train_batches}.items():
            if value is not None and not _is_count_or_share(value):
                raise UserError(f"trainer.{name} is {value!r}. Give a number of batches, or a share of an epoch.")

    @property
    def state_key(self) -> str:
        return "clock"

    def _batches_in_an_epoch(self, trainer: Trainer, data: OrderedDataModule) -> float | None:
        limit = self.limit_train_batches
        if data.epoch_examples is None:
            return limit if isinstance(limit, int) else None
        batches = data.epoch_examples / (data.batch_size * trainer.world_size)
        if limit is None:
            return batches
        if isinstance(limit, int):
            return min(batches, limit) if batches else limit
        return batches * limit

    def plan(self, trainer: Trainer, module: TrainedModule, data: OrderedDataModule) -> None:
        """Work out the run's length, which the learning-rate schedule needs."""
        self.epoch_batches = self._batches_in_an_epoch(trainer, data)
        if self.max_epochs and self.epoch_batches:
            steps = self.max_epochs * self.epoch_batches / trainer.accumulate_grad_batches
            self.total_steps = math.ceil(steps - _ROUNDING_ERROR)
            if self.max_steps:
                self.total_steps = min(self.total_steps, self.max_steps)
        module.total_steps = self.total_steps
        if self.total_steps is None and self.max_epochs and data.expected_examples:
            examples = _LONGER_THAN_EXPECTED * self.max_epochs * data.expected_examples
            module.total_steps = math.ceil(examples / examples_in_a_step(trainer, data))
        if module.total_steps is None and module.schedule != "constant":
            raise UserError(
                f"the {module.schedule} schedule needs the run's length, which is not known with no limit, or for a "
                "stream of unknown size. Give --trainer.max_steps, or add --model.schedule constant."
            )

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        data = data_of(trainer)
        data.is_endless = True
        trainer.val_check_interval = sys.maxsize
        trainer.check_val_every_n_epoch = None
        self.plan(trainer, cast(TrainedModule, pl_module), data)

    def is_over(self, step: int, epoch: int) -> bool:
        """Whether the run has reached a limit, after so many steps and whole epochs."""
        if self.max_steps and step >= self.max_steps:
            return True
        if self.limit_train_batches is not None and self.total_steps and step >= self.total_steps:
            return True
        return bool(self.max_epochs and epoch >= self.max_epochs)

    def _is_validation_due(self, trainer: Trainer, epoch_before: int, epoch: int) -> bool:
        every_n_batches = self.interval
        every_n_epochs = self.every_n_epochs
        if isinstance(every_n_batches, float):  # It is a share of an epoch.
            if self.epoch_batches:
                every_n_batches *= self.epoch_batches
            else:  # An epoch's length is unknown, so only its end can be told.
                every_n_batches = None
                every_n_epochs = 1
        batches = trainer.global_step * trainer.accumulate_grad_batches
        batches_before = batches - trainer.accumulate_grad_batches
        if _passes_a_multiple(batches_before, batches, every_n_batches):
            return True
        return _passes_a_multiple(epoch_before, epoch, every_n_epochs)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Make up for a validation that a stop cut short."""
        is_over = self.is_over(trainer.global_step, data_of(trainer).epoch)
        if self.owes_validation and trainer.enable_validation:
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.run()
            trainer.training = True
        self.owes_validation = False
        trainer.should_stop |= is_over

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Seed dropout by a key, like every other draw, so that no random state need be saved."""
        batch_in_step = batch_idx % trainer.accumulate_grad_batches
        torch.manual_seed(integer(self.seed, "dropout", trainer.global_rank, trainer.global_step, batch_in_step))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if ends_step(trainer, batch_idx):
            data = data_of(trainer)
            epoch_before = data.epoch
            data.commit()
            trainer.should_stop |= self.is_over(trainer.global_step, data.epoch)
            is_due = trainer.should_stop or self._is_validation_due(trainer, epoch_before, data.epoch)
            self.owes_validation = is_due and trainer.enable_validation
        # Lightning validates after each batch whose number is a multiple of this.
        trainer.val_check_batch = 1 if self.owes_validation else sys.maxsize

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.owes_validation = False

    def state_dict(self) -> dict[str, Any]:
        return {"owes_validation": self.owes_validation}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.owes_validation = state_dict["owes_validation"]

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        del checkpoint["loops"]
        checkpoint["epoch"] = data_of(trainer).epoch

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Set the counter from which Lightning reads `global_step`."""
        steps = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total
        steps.ready = checkpoint["global_step"]
        steps.completed = checkpoint["global_step"]


def leave_signals_alone(trainer: Trainer) -> None:
    """Keep Lightning from installing its signal handlers. They save and call other ranks, which can hang there."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
