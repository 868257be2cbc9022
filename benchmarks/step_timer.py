import time

from lightning.pytorch import Callback


class StepTimer(Callback):
    """When each step of the latest run ended."""

    ends: list[float]

    def on_train_start(self, *_: object) -> None:
        StepTimer.ends = []

    def on_train_batch_end(self, *_: object) -> None:
        StepTimer.ends.append(time.perf_counter())
