"""This process as one rank among others: who speaks, and how all of them end."""

import atexit
import logging
import os
import subprocess
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import Trainer

from steerlet.console import log
from steerlet.errors import SteerletError, Stopped
from steerlet.processes import die_with_parent

_LAUNCHER = "STEERLET_LAUNCHER_PID"
_PATIENCE_SECONDS = 30


def is_first_rank() -> bool:
    """Known from the launcher's variables, before any trainer exists."""
    if "RANK" in os.environ:
        return os.environ["RANK"] == "0"
    return all(os.environ.get(name, "0") == "0" for name in ("LOCAL_RANK", "SLURM_PROCID", "NODE_RANK", "GROUP_RANK"))


@contextmanager
def as_one_rank() -> Iterator[None]:
    """Lightning's launcher answers a child's non-zero exit by killing rank 0, whose exit code and last words are then
    lost. So a child that stops in good order waits for rank 0 to end it.
    """
    is_child = os.environ.get(_LAUNCHER) == str(os.getppid()) and os.environ.get("LOCAL_RANK", "0") != "0"
    os.environ[_LAUNCHER] = str(os.getpid())
    if is_child:
        die_with_parent()
    quieter = {logging.getLogger(name): logging.WARNING for name in ("lightning.pytorch", "lightning.fabric")}
    quieter.update({} if is_first_rank() else {log: logging.ERROR})
    before = {logger: logger.level for logger in quieter}
    for logger, level in quieter.items():
        logger.setLevel(level)
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", ".*(LeafSpec|find_unused_parameters=True was specified|nn.functional.all_gather).*"
        )
        try:
            yield
        except (SteerletError, Stopped):
            if is_child:
                time.sleep(_PATIENCE_SECONDS)
            raise
        finally:
            for logger, level in before.items():
                logger.setLevel(level)


def end_children(trainer: Trainer, has_finished: bool) -> None:
    """After a good end they may have more of a user's script to run, so they are waited for as this process ends."""
    children = getattr(trainer.strategy.launcher, "procs", [])
    if has_finished:
        atexit.register(_end, children, _PATIENCE_SECONDS)
    else:
        _end(children, 0)


def _end(children: list[subprocess.Popen[bytes]], seconds: int) -> None:
    for child in children:
        try:
            child.wait(seconds)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
            child.returncode = 0  # Or Lightning's watcher would take it for a crash.
