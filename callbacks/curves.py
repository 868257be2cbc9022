"""Sends each step's and each validation's metrics to the loggers and the progress bar.

A row's step is the number of optimiser steps taken. Training metrics are means over the ranks and over the step's
batches. Lightning's own logging gives the last batch of rank 0, after the checkpoint that should cover it.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from steerlet.callbacks.clock import Clock, ends_step
from steerlet.callbacks.metrics_csv import MetricsCsv
from steerlet.callbacks.trained import TrainedModule
from steerlet.console import notice, progress


def held_out_metrics(trainer: Trainer, prefix: str) -> dict[str, float]:
    """The metrics of the latest validation (`val`) or test (`test`), by their plain names."""
    found = ((key.partition("/"), value) for key, value in trainer.callback_metrics.items())
    return {name: float(value) for (start, _, name), value in found if start == prefix}


def step_metrics(means: dict[str, Any]) -> dict[str, Any]:
    """From the means of what `training_step` gave. Where that counts `nats`, the loss is those of a token."""
    metrics = {name: value for name, value in means.items() if name != "nats"}
    return {**metrics, "loss": means["nats"] / means["tokens"]} if "nats" in means else metrics


class Curves(Callback):
    def __init__(self, clock: Clock, table: MetricsCsv | None = None, show_progress: bool = True) -> None:
        self.clock, self.table, self.show_progress = clock, table, show_progress
        self.batches: list[torch.Tensor] = []
        self.started = time.monotonic()
        self.bar = ExitStack()
        self.advance: Callable[..., None] = lambda *_: None

    def _log(self, trainer: Any, prefix: str, metrics: dict[str, float]) -> None:
        row = {"epoch": trainer.datamodule.epoch, **{f"{prefix}/{name}": value for name, value in metrics.items()}}
        for logger in trainer.loggers:
            if prefix != "test" or logger is not self.table:  # The test is no part of the curve.
                logger.log_metrics(row, trainer.global_step)

    def _open_bar(self, title: str, total: int | None, done: int = 0) -> None:
        self.advance = self.bar.enter_context(progress(title, total, done, self.show_progress))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        cast(TrainedModule, pl_module).logs_itself = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.table:
            self.table.rewind(trainer.global_step, self.clock.owes_validation)
        self._open_bar("Training", self.clock.total_steps, trainer.global_step)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.started = time.monotonic()

    def on_train_batch_end(
        self, trainer: Any, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Lightning has divided the loss by the number of batches in a step.
        outputs = {**outputs, "loss": outputs["loss"] * trainer.accumulate_grad_batches}
        self.batches.append(torch.stack([value.to(pl_module.device).double() for value in outputs.values()]))
        if not ends_step(trainer, batch_idx):
            return
        note = ""
        if trainer.should_stop or (trainer.log_every_n_steps and trainer.global_step % trainer.log_every_n_steps == 0):
            means: Any = trainer.strategy.reduce(torch.stack(self.batches).mean(0), reduce_op="mean")
            metrics = step_metrics(dict(zip(outputs, means.tolist(), strict=True)))
            if "tokens" in metrics:
                tokens = metrics.pop("tokens") * len(self.batches) * trainer.world_size
                metrics["tokens_per_second"] = tokens / (time.monotonic() - self.started)
            module = cast(TrainedModule, pl_module)
            metrics["gradient_norm"] = float(module.gradient_norm)
            metrics["lr"] = module.current_lr(trainer.global_step - 1)
            self._log(trainer, "train", metrics)
            note = f"loss {metrics['loss']:.3f}"
        self.advance(1, note)
        self.batches.clear()
        self.started = time.monotonic()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            metrics = held_out_metrics(trainer, "val")
            self._log(trainer, "val", metrics)
            shown = ", ".join(f"{name} {value:.3f}" for name, value in list(metrics.items())[:4] if name != "rows")
            notice(f"Step {trainer.global_step}, validation: {shown}")
            self.started = time.monotonic()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open_bar("Testing", int(sum(trainer.num_test_batches)))

    def on_test_batch_end(self, *_: Any, **__: Any) -> None:
        self.advance(1)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log(trainer, "test", held_out_metrics(trainer, "test"))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.bar.close()
