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
from steerlet.callbacks.trained import TrainedModule, data_of
from steerlet.console import notice, progress

# How many of a validation's metrics are printed
_PRINTED_METRICS = 4


def held_out_metrics(trainer: Trainer, prefix: str) -> dict[str, float]:
    """The metrics of the latest validation (`val`) or test (`test`), by their plain names."""
    metrics = {}
    for key, value in trainer.callback_metrics.items():
        stage, _, name = key.partition("/")
        if stage == prefix:
            metrics[name] = float(value)
    return metrics


def with_undivided_loss(outputs: dict[str, Any], trainer: Trainer) -> dict[str, Any]:
    """What `training_step` returned. Lightning hands it on with the loss divided by the batches in a step."""
    return {**outputs, "loss": outputs["loss"] * trainer.accumulate_grad_batches}


def step_metrics(means: dict[str, Any]) -> dict[str, Any]:
    """A step's metrics, from the means of its batches' outputs. Where those count `nats`, the loss is per token."""
    metrics = dict(means)
    if "nats" in metrics:
        metrics["loss"] = metrics.pop("nats") / metrics["tokens"]
    return metrics


def _is_step_logged(trainer: Trainer) -> bool:
    if trainer.should_stop:
        return True
    every_n_steps: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return bool(every_n_steps) and trainer.global_step % every_n_steps == 0


class Curves(Callback):
    """Logs the metrics of each optimiser step, validation and test, and shows the progress bar."""

    def __init__(self, clock: Clock, table: MetricsCsv | None = None, show_progress: bool = True) -> None:
        self.clock = clock
        self.table = table
        self.show_progress = show_progress
        #: The outputs of each batch of this step, as one tensor [outputs]
        self.batch_outputs: list[torch.Tensor] = []
        self.step_started = time.monotonic()
        self.bar = ExitStack()
        self.advance: Callable[..., None] = lambda *_: None

    def _log(self, trainer: Trainer, prefix: str, metrics: dict[str, float]) -> None:
        row: dict[str, float] = {"epoch": data_of(trainer).epoch}
        for name, value in metrics.items():
            row[f"{prefix}/{name}"] = value
        for logger in trainer.loggers:
            if prefix == "test" and logger is self.table:  # The test is no part of the curve.
                continue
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
        self.step_started = time.monotonic()

    def _metrics_of_step(self, trainer: Trainer, module: TrainedModule, names: list[str]) -> dict[str, float]:
        """The step's metrics over all ranks. `names` are those of the batches' outputs, in order."""
        means_here = torch.stack(self.batch_outputs).mean(0)  # [outputs]
        means = trainer.strategy.reduce(means_here, reduce_op="mean")
        metrics = step_metrics(dict(zip(names, means.tolist(), strict=True)))
        if "tokens" in metrics:
            tokens = metrics.pop("tokens") * len(self.batch_outputs) * trainer.world_size
            metrics["tokens_per_second"] = tokens / (time.monotonic() - self.step_started)
        metrics["gradient_norm"] = float(module.gradient_norm)
        metrics["lr"] = module.current_lr(trainer.global_step - 1)
        return metrics

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        outputs = with_undivided_loss(outputs, trainer)
        values = [value.to(pl_module.device).double() for value in outputs.values()]
        self.batch_outputs.append(torch.stack(values))
        if not ends_step(trainer, batch_idx):
            return
        note = ""
        if _is_step_logged(trainer):
            metrics = self._metrics_of_step(trainer, cast(TrainedModule, pl_module), list(outputs))
            self._log(trainer, "train", metrics)
            note = f"loss {metrics['loss']:.3f}"
        self.advance(1, note)
        self.batch_outputs.clear()
        self.step_started = time.monotonic()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        metrics = held_out_metrics(trainer, "val")
        self._log(trainer, "val", metrics)
        first_names = list(metrics)[:_PRINTED_METRICS]
        figures = ", ".join(f"{name} {metrics[name]:.3f}" for name in first_names if name != "rows")
        notice(f"Step {trainer.global_step}, validation: {figures}")
        self.step_started = time.monotonic()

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
