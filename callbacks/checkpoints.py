"""When checkpoints are saved: by steps, by time, after validation, and before any orderly stop.

Every save holds the state at the end of an optimiser step. A signal handler only sets a flag, which the ranks pool at
the next step's end, so all of them save and stop together, whichever was signalled. They also pool it while one of
them waits for a sampling server, which may be down: see `sampling.together`.
"""

import logging
import math
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from steerlet.callbacks.checkpoint_files import FORMAT_VERSION, HEADER, AtomicCheckpointIO
from steerlet.callbacks.clock import Clock, ends_step, leave_signals_alone
from steerlet.callbacks.curves import held_out_metrics
from steerlet.callbacks.run_folder import RunFolder
from steerlet.callbacks.shards import local_part
from steerlet.callbacks.trained import TrainedModule, data_of
from steerlet.console import log, notice
from steerlet.datamodules.ordered import OrderedDataModule
from steerlet.errors import DataError, SteerletError, Stopped, UserError, require_at_least
from steerlet.processes import STOP_SIGNALS

_NO_STEP = "No step was taken. Run the same command to start again."


def pooled(trainer: Trainer, *values: int | torch.Tensor) -> list[int]:
    """The largest of each value over the ranks. Of a flag, that tells whether any rank has it set."""
    device = trainer.strategy.root_device
    largest = torch.stack([torch.as_tensor(value, device=device).long() for value in values])
    if trainer.world_size > 1:
        torch.distributed.all_reduce(largest, torch.distributed.ReduceOp.MAX)
    return largest.tolist()


class Checkpoints(Callback):
    """Saves last.ckpt and best.ckpt, exports the best guide, and stops the run in good order on a signal."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        clock: Clock,
        every_minutes: float | None = 5.0,
        every_n_steps: int | None = None,
    ) -> None:
        """When last.ckpt is saved, beside after each validation and on a signal.

        Args:
            every_minutes: The most work that a SIGKILL can lose.
            every_n_steps: Also save at every multiple of this many steps.
        """
        require_at_least(0, "checkpoint", every_minutes=every_minutes)
        require_at_least(1, "checkpoint", every_n_steps=every_n_steps)
        self.folder = folder if isinstance(folder, RunFolder) else RunFolder(folder)
        self.clock = clock
        self.every_seconds = math.inf if every_minutes is None else 60 * every_minutes
        self.every_n_steps = every_n_steps
        #: What the run wants each checkpoint to say of it: its settings, fingerprints and the like
        self.header: dict[str, Any] = {}
        #: The metrics of the present weights, if those have been validated
        self.validation: dict[str, float] | None = None
        self.best_loss = math.inf
        #: Where the next best checkpoint moves an old one whose loss could not be compared with it
        self.keeps_best_as: Path | None = None
        #: The first stop signal that this rank got, or 0
        self.signum = 0
        self.has_begun = False
        #: Whether any loss was not finite. It is a tensor, so that no batch waits for the device.
        self.has_non_finite_loss = torch.tensor(False)
        self.saved_step = 0
        self.saved_at = time.monotonic()
        self.former_handlers: dict[int, Any] = {}

    def provenance(self, data: OrderedDataModule) -> dict[str, Any]:
        """What an export says of its run's corpus, and of the Hub commits of its models."""
        provenance = dict(data.provenance)
        if "commits" in self.header:
            provenance["commits"] = self.header["commits"]
        return provenance

    def _note_signal(self, signum: int, _: FrameType | None) -> None:
        if not self.has_begun:  # What comes before a new run's first step may take minutes, and leaves nothing to save.
            raise Stopped(signum, _NO_STEP)
        if self.signum:
            return
        if log.isEnabledFor(logging.WARNING):
            with suppress(OSError):  # Not through logging, whose lock the interrupted code may hold.
                os.write(2, b"Finishing this step and saving.\n")
        self.signum = signum

    def _refuse_non_finite(self, trainer: Trainer, subject: str) -> NoReturn:
        last_save = "No checkpoint was saved"
        if self.saved_step:
            last_save = f"{self.folder.last} is from step {self.saved_step}"
        raise SteerletError(
            f"{subject} not finite at step {trainer.global_step}. {last_save}. "
            "Lower --model.lr and run the command again."
        )

    def _check_weights(self, trainer: Trainer) -> None:
        trained = [parameter for parameter in trainer.lightning_module.parameters() if parameter.requires_grad]
        are_finite = all(local_part(parameter).isfinite().all() for parameter in trained)
        (is_any_rank_broken,) = pooled(trainer, not are_finite)
        if is_any_rank_broken:
            self._refuse_non_finite(trainer, "the weights are")

    def _save(self, trainer: Trainer, is_best: bool = False) -> None:
        self._check_weights(trainer)
        for logger in trainer.loggers:
            logger.save()
        if is_best:
            options = {"keep_old_as": self.keeps_best_as}
            self.keeps_best_as = None
            trainer.save_checkpoint(self.folder.best, weights_only=False, storage_options=options)
        options = {"keep_old_as": self.folder.previous}
        trainer.save_checkpoint(self.folder.last, weights_only=False, storage_options=options)
        self.saved_step = trainer.global_step
        self.saved_at = time.monotonic()

    def _save_if_new(self, trainer: Trainer) -> None:
        if trainer.global_step != self.saved_step:
            self._save(trainer)

    def stop_on(self, trainer: Trainer, signum: int) -> None:
        """Save and stop, unless `signum` is 0. All ranks call it with the pooled signal.

        Batches since the last step's end are done again on the resume.
        """
        if not signum:
            return
        if trainer.global_step == 0:
            raise Stopped(signum, _NO_STEP)
        self._save_if_new(trainer)
        raise Stopped(signum, f"Step {trainer.global_step} is saved. Run the same command to go on.")

    def _stop_if_signalled(self, trainer: Trainer) -> None:
        (signum,) = pooled(trainer, self.signum)
        self.stop_on(trainer, signum)

    def _is_comparable(self, header: dict[str, Any]) -> bool:
        """Whether the checkpoint with this header may stay the best. If not, the next validation's replaces it.

        A loss from another format was taken on other examples or tokens. A guide under another budget of KL may
        score better only because it is stronger than is now allowed.
        """
        then = header.get("settings", {})
        now = self.header.get("settings", {})
        has_same_budgets = all(then.get(name) == now.get(name) for name in ("model.kl", "model.keep_kl"))
        return header["format_version"] == FORMAT_VERSION and has_same_budgets

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        leave_signals_alone(trainer)
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()

    def _recall_best_loss(self, trainer: Trainer) -> None:
        """Take the loss to beat from the folder's best.ckpt, which the first rank alone reads."""
        best = self.folder.best_saved() if trainer.is_global_zero else None
        if best is not None and self._is_comparable(best.header):
            self.keeps_best_as = None
            loss = best.header["validation"]["loss"]
        else:
            self.keeps_best_as = self.folder.superseded_best
            loss = math.inf
        self.best_loss = trainer.strategy.broadcast(loss)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step = trainer.global_step
        highest_step, negated_lowest_step = pooled(trainer, step, -step)
        if highest_step != -negated_lowest_step:
            raise UserError(f"the ranks found different checkpoints. Put {self.folder.path} on a shared filesystem.")
        self._recall_best_loss(trainer)
        if trainer.is_global_zero:
            self.folder.set_damaged_aside()
        self.saved_step = step
        self.saved_at = time.monotonic()
        self.has_begun = step > 0
        if threading.current_thread() is threading.main_thread():  # No other is told of signals.
            for signum in STOP_SIGNALS:
                self.former_handlers[signum] = signal.signal(signum, self._note_signal)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.has_begun = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.has_non_finite_loss = ~outputs["loss"].isfinite() | self.has_non_finite_loss
        if not ends_step(trainer, batch_idx):
            return
        self.validation = None
        is_time_here = time.monotonic() - self.saved_at >= self.every_seconds
        gradient_norm = cast(TrainedModule, pl_module).gradient_norm
        is_broken_here = ~gradient_norm.isfinite() | self.has_non_finite_loss
        signum, is_broken, is_time = pooled(trainer, self.signum, is_broken_here, is_time_here)
        if is_broken:
            self._refuse_non_finite(trainer, "the loss or its gradient is")
        self.stop_on(trainer, signum)
        is_multiple = self.every_n_steps and trainer.global_step % self.every_n_steps == 0
        if (is_time or is_multiple) and not self.clock.owes_validation:  # A validation ends with a save.
            self._save(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Stop on a signal, since a long validation may outlast the grace period. The resume validates again."""
        self._stop_if_signalled(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        self.validation = held_out_metrics(trainer, "val")
        if not math.isfinite(self.validation["loss"]):
            self._refuse_non_finite(trainer, "the validation loss is")
        is_best = self.validation["loss"] <= self.best_loss  # Where validation cannot choose, the later weights win.
        self.best_loss = min(self.best_loss, self.validation["loss"])
        self._save(trainer, is_best)
        if is_best:  # So that a guide can be tried while it trains.
            self._export(trainer, cast(TrainedModule, pl_module))

    def _export(self, trainer: Trainer, module: TrainedModule) -> None:
        with module.gathered():
            if trainer.is_global_zero:
                training = self.provenance(data_of(trainer))
                training["best_step"] = trainer.global_step
                training["validation"] = self.validation
                module.export(self.folder.export, training)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_if_new(trainer)
        self._stop_if_signalled(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Save after a broken row. That is safe, as all ranks meet it in one batch, before the batch is used."""
        if isinstance(exception, DataError) and trainer.global_step != self.saved_step:
            self._save(trainer)
            notice(f"Step {trainer.global_step} is saved.")
        self.teardown(trainer, pl_module, "fit")  # Lightning skips it after an exception.

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        while self.former_handlers:
            signum, handler = self.former_handlers.popitem()
            signal.signal(signum, handler)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[HEADER] = {
            **self.header,
            "format_version": FORMAT_VERSION,
            "ranks": trainer.world_size,
            "validation": self.validation,
        }
