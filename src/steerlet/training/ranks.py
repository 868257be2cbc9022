"""This process as one rank among others: who speaks, and how all of them end."""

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
    if not is_first_rank():
        log.setLevel(logging.ERROR)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(LeafSpec|find_unused_parameters=True was specified).*")
        try:
            yield
        except (SteerletError, Stopped):
            if is_child:
                time.sleep(_PATIENCE_SECONDS)
            raise


def end_children(trainer: Trainer, has_finished: bool) -> None:
    for child in getattr(trainer.strategy.launcher, "procs", []):
        try:
            child.wait(_PATIENCE_SECONDS if has_finished else 0)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
            child.returncode = 0  # Or Lightning's watcher would take it for a crash.
