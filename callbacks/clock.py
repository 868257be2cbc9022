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

from steerlet.callbacks.trained import TrainedModule
from steerlet.errors import UserError
from steerlet.keys import integer

#: Trainer arguments that leave timing to the clock.
ENDLESS = {"max_steps": -1, "max_epochs": -1, "val_check_interval": sys.maxsize, "check_val_every_n_epoch": None}
# A stream may be longer than it was estimated to be, and its last steps must not have a rate of 0.
_LONGER_THAN_EXPECTED = 1.15


def ends_step(trainer: Trainer, batch_idx: int) -> bool:
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0


class Clock(Callback):
    """It comes first among the callbacks, so that the others see a step's end already booked.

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
        self.every_n_epochs = check_val_every_n_epoch or (1 if val_check_interval is None else None)
        self.limit_train_batches = limit_train_batches
        self.total_steps = self.max_steps
        self.epoch_batches: float | None = None
        self.owes_validation = False
        for name, count in {"max_steps": self.max_steps, "max_epochs": self.max_epochs}.items():
            if count is not None and count < 1:
                raise UserError(f"trainer.{name} is {count}, but must be 1 or more, or -1 for no limit.")
        for name, value in {"val_check_interval": self.interval, "limit_train_batches": limit_train_batches}.items():
            if value is not None and not (
                value >= 1 if isinstance(value, int) else isinstance(value, float) and 0 < value <= 1
            ):
                raise UserError(f"trainer.{name} is {value!r}. Give a number of batches, or a share of an epoch.")

    @property
    def state_key(self) -> str:
        return "clock"

    def plan(self, trainer: Trainer, module: TrainedModule, data: Any) -> None:
        """Work out the run's length, which the learning-rate schedule needs."""
        if data.epoch_examples is not None:
            self.epoch_batches = data.epoch_examples / (data.batch_size * trainer.world_size)
        limit = self.limit_train_batches
        if isinstance(limit, int):
            self.epoch_batches = min(self.epoch_batches or limit, limit)
        elif limit is not None and self.epoch_batches is not None:
            self.epoch_batches *= limit
        if self.max_epochs and self.epoch_batches:
            steps = math.ceil(self.max_epochs * self.epoch_batches / trainer.accumulate_grad_batches - 1e-9)
            self.total_steps = min(steps, self.max_steps or steps)
        module.total_steps = self.total_steps
        if self.total_steps is None and self.max_epochs and data.expected_examples:
            batch = data.batch_size * trainer.world_size * trainer.accumulate_grad_batches
            module.total_steps = math.ceil(_LONGER_THAN_EXPECTED * self.max_epochs * data.expected_examples / batch)
        if module.total_steps is None and module.schedule != "constant":
            raise UserError(
                f"the {module.schedule} schedule needs the run's length, which is not known with no limit, or for a "
                "stream of unknown size. Give --trainer.max_steps, or add --model.schedule constant."
            )

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            trainer.datamodule.is_endless = True
            trainer.val_check_interval, trainer.check_val_every_n_epoch = sys.maxsize, None
            self.plan(trainer, cast(TrainedModule, pl_module), trainer.datamodule)

    def is_over(self, step: int, epoch: int) -> bool:
        if self.max_steps and step >= self.max_steps:
            return True
        if self.limit_train_batches is not None and self.total_steps and step >= self.total_steps:
            return True
        return bool(self.max_epochs and epoch >= self.max_epochs)

    def _is_validation_due(self, trainer: Trainer, epoch_before: int, epoch: int) -> bool:
        def crossed(before: float, now: float, period: float | None) -> bool:
            return period is not None and now // period > before // period

        batches, epochs = self.interval, self.every_n_epochs
        if isinstance(batches, float):
            batches, epochs = (batches * self.epoch_batches, epochs) if self.epoch_batches else (None, 1)
        done = trainer.global_step * trainer.accumulate_grad_batches
        return crossed(done - trainer.accumulate_grad_batches, done, batches) or crossed(epoch_before, epoch, epochs)

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        is_over = self.is_over(trainer.global_step, trainer.datamodule.epoch)
        if self.owes_validation and trainer.enable_validation:
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.run()
            trainer.training = True
        self.owes_validation = False
        trainer.should_stop |= is_over

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Dropout is keyed like every other draw, so no random state is saved."""
        part = batch_idx % trainer.accumulate_grad_batches
        torch.manual_seed(integer(self.seed, "dropout", trainer.global_rank, trainer.global_step, part))

    def on_train_batch_end(
        self, trainer: Any, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if ends_step(trainer, batch_idx):
            data = trainer.datamodule
            epoch_before = data.epoch
            data.commit()
            trainer.should_stop |= self.is_over(trainer.global_step, data.epoch)
            is_due = trainer.should_stop or self._is_validation_due(trainer, epoch_before, data.epoch)
            self.owes_validation = is_due and trainer.enable_validation
        trainer.val_check_batch = 1 if self.owes_validation else sys.maxsize

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.owes_validation = False

    def state_dict(self) -> dict[str, Any]:
        return {"owes_validation": self.owes_validation}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.owes_validation = state_dict["owes_validation"]

    def on_save_checkpoint(self, trainer: Any, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        del checkpoint["loops"]
        checkpoint["epoch"] = trainer.datamodule.epoch

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        steps = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total
        steps.ready = steps.completed = checkpoint["global_step"]


def leave_signals_alone(trainer: Trainer) -> None:
    """Lightning's handlers save, and call other ranks, from inside the handler, where they can hang."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
