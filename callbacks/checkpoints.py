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
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from steerlet.callbacks.checkpoint_files import FORMAT_VERSION, HEADER, AtomicCheckpointIO
from steerlet.callbacks.clock import Clock, ends_step, leave_signals_alone
from steerlet.callbacks.curves import held_out_metrics
from steerlet.callbacks.run_folder import RunFolder
from steerlet.callbacks.shards import local_part
from steerlet.callbacks.trained import TrainedModule
from steerlet.console import log, notice
from steerlet.errors import DataError, SteerletError, Stopped, UserError, require_at_least
from steerlet.processes import STOP_SIGNALS

_NO_STEP = "No step was taken. Run the same command to start again."


def pooled(trainer: Trainer, *values: Any) -> list[int]:
    """The largest of each value over the ranks."""
    device = trainer.strategy.root_device
    largest = torch.stack([torch.as_tensor(value, device=device).long() for value in values])
    if trainer.world_size > 1:
        torch.distributed.all_reduce(largest, torch.distributed.ReduceOp.MAX)
    return largest.tolist()


class Checkpoints(Callback):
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
        self.folder, self.clock = folder if isinstance(folder, RunFolder) else RunFolder(folder), clock
        self.every_seconds = math.inf if every_minutes is None else 60 * every_minutes
        self.every_n_steps = every_n_steps
        self.header: dict[str, Any] = {}
        self.validation: dict[str, float] | None = None
        self.best_loss = math.inf
        self.keeps_best_as: Path | None = None
        self.signum, self.has_begun = 0, False
        self.is_broken = torch.tensor(False)
        self.saved_step, self.saved_at = 0, time.monotonic()
        self.former_handlers: dict[int, Any] = {}

    def provenance(self, data: Any) -> dict[str, Any]:
        """What an export says of its run's corpus, and of the Hub commits of its models."""
        return {**data.provenance, **({"commits": self.header["commits"]} if "commits" in self.header else {})}

    def _flag(self, signum: int, _: FrameType | None) -> None:
        if not self.has_begun:  # What comes before a new run's first step may take minutes, and leaves nothing to save.
            raise Stopped(signum, _NO_STEP)
        if not self.signum and log.isEnabledFor(logging.WARNING):
            with suppress(OSError):  # Not through logging, whose lock the interrupted code may hold.
                os.write(2, b"Finishing this step and saving.\n")
        self.signum = self.signum or signum

    def _refuse_non_finite(self, trainer: Trainer, what: str) -> None:
        kept = f"{self.folder.last} is from step {self.saved_step}" if self.saved_step else "No checkpoint was saved"
        raise SteerletError(
            f"{what} not finite at step {trainer.global_step}. {kept}. Lower --model.lr and run the command again."
        )

    def _save(self, trainer: Trainer, is_best: bool = False) -> None:
        trained = (local_part(x) for x in trainer.lightning_module.parameters() if x.requires_grad)
        if pooled(trainer, not all(part.isfinite().all() for part in trained))[0]:
            self._refuse_non_finite(trainer, "the weights are")
        for logger in trainer.loggers:
            logger.save()
        if is_best:
            options, self.keeps_best_as = {"keep_old_as": self.keeps_best_as}, None
            trainer.save_checkpoint(self.folder.best, weights_only=False, storage_options=options)
        trainer.save_checkpoint(
            self.folder.last, weights_only=False, storage_options={"keep_old_as": self.folder.previous}
        )
        self.saved_step, self.saved_at = trainer.global_step, time.monotonic()

    def _save_if_new(self, trainer: Trainer) -> None:
        if trainer.global_step != self.saved_step:
            self._save(trainer)

    def stop_on(self, trainer: Trainer, signum: int) -> None:
        """All ranks call it with the pooled signal, or with 0. Batches since the last step's end are done again."""
        if not signum:
            return
        if trainer.global_step == 0:
            raise Stopped(signum, _NO_STEP)
        self._save_if_new(trainer)
        raise Stopped(signum, f"Step {trainer.global_step} is saved. Run the same command to go on.")

    def _is_comparable(self, header: dict[str, Any]) -> bool:
        """Whether that checkpoint may stay the best. Otherwise the next validation's replaces it, whatever its loss.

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

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step = trainer.global_step
        if pooled(trainer, step, -step) != [step, -step]:
            raise UserError(f"the ranks found different checkpoints. Put {self.folder.path} on a shared filesystem.")
        best = self.folder.best_saved() if trainer.is_global_zero else None
        is_comparable = best is not None and self._is_comparable(best.header)
        self.keeps_best_as = None if is_comparable else self.folder.superseded_best
        loss = best.header["validation"]["loss"] if best and is_comparable else math.inf
        self.best_loss = trainer.strategy.broadcast(loss)
        if trainer.is_global_zero:
            self.folder.set_damaged_aside()
        self.saved_step, self.saved_at, self.has_begun = step, time.monotonic(), step > 0
        if threading.current_thread() is threading.main_thread():  # No other is told of signals.
            self.former_handlers = {signum: signal.signal(signum, self._flag) for signum in STOP_SIGNALS}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.has_begun = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.is_broken = ~outputs["loss"].isfinite() | self.is_broken
        if not ends_step(trainer, batch_idx):
            return
        self.validation = None
        is_time = time.monotonic() - self.saved_at >= self.every_seconds
        is_broken = ~cast(TrainedModule, pl_module).gradient_norm.isfinite() | self.is_broken
        signum, is_broken, is_due = pooled(trainer, self.signum, is_broken, is_time)
        if is_broken:
            self._refuse_non_finite(trainer, "the loss or its gradient is")
        self.stop_on(trainer, signum)
        is_multiple = self.every_n_steps and trainer.global_step % self.every_n_steps == 0
        if (is_due or is_multiple) and not self.clock.owes_validation:
            self._save(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """A long validation must not outlast the grace period. The clock makes up for it on the resume."""
        self.stop_on(trainer, *pooled(trainer, self.signum))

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
            best = {"best_step": trainer.global_step, "validation": self.validation}
            module = cast(TrainedModule, pl_module)
            with module.gathered():
                if trainer.is_global_zero:
                    module.export(self.folder.export, {**self.provenance(module.data), **best})

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_if_new(trainer)
        self.stop_on(trainer, *pooled(trainer, self.signum))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """All ranks meet a broken row in one batch, before it is used."""
        if isinstance(exception, DataError) and trainer.global_step != self.saved_step:
            self._save(trainer)
            notice(f"Step {trainer.global_step} is saved.")
        self.teardown(trainer, pl_module, "fit")  # Lightning skips it after an exception.

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        while self.former_handlers:
            signal.signal(*self.former_handlers.popitem())

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        run = {"format_version": FORMAT_VERSION, "ranks": trainer.world_size, "validation": self.validation}
        checkpoint[HEADER] = {**self.header, **run}
