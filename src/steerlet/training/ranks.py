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

# By this variable, a rank knows that its parent is the first rank, and no outside launcher.
_LAUNCHER = "STEERLET_LAUNCHER_PID"
_PATIENCE_SECONDS = 30
_HARMLESS_WARNINGS = ".*(LeafSpec|find_unused_parameters=True was specified|nn.functional.all_gather).*"


def is_first_rank() -> bool:
    """Whether this process is rank 0. The launcher's variables tell that before any trainer exists."""
    if "RANK" in os.environ:
        return os.environ["RANK"] == "0"
    return all(os.environ.get(name, "0") == "0" for name in ("LOCAL_RANK", "SLURM_PROCID", "NODE_RANK", "GROUP_RANK"))


@contextmanager
def _quieter() -> Iterator[None]:
    """Lightning tells only its warnings, less some harmless ones. Ranks after the first tell only errors."""
    levels = {logging.getLogger(name): logging.WARNING for name in ("lightning.pytorch", "lightning.fabric")}
    if not is_first_rank():
        levels[log] = logging.ERROR
    levels_before = {logger: logger.level for logger in levels}
    for logger, level in levels.items():
        logger.setLevel(level)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _HARMLESS_WARNINGS)
            yield
    finally:
        for logger, level in levels_before.items():
            logger.setLevel(level)


@contextmanager
def as_one_rank() -> Iterator[None]:
    """The context of a command that may run on several ranks: only the first speaks, and the others end after it.

    Lightning's launcher answers a child's non-zero exit by killing rank 0, whose exit code and last words are then
    lost. So a child that stops in good order waits for rank 0 to end it.
    """
    is_child = os.environ.get(_LAUNCHER) == str(os.getppid()) and os.environ.get("LOCAL_RANK", "0") != "0"
    os.environ[_LAUNCHER] = str(os.getpid())
    if is_child:
        die_with_parent()
    with _quieter():
        try:
            yield
        except (SteerletError, Stopped):
            if is_child:
                time.sleep(_PATIENCE_SECONDS)
            raise


def end_children(trainer: Trainer, has_finished: bool) -> None:
    """End the ranks that this process started.

    After a good end they may have more of a user's script to run, so they are waited for as this process ends.
    """
    children = getattr(trainer.strategy.launcher, "procs", [])
    if has_finished:
        atexit.register(_end, children, _PATIENCE_SECONDS)
    else:
        _end(children, 0)


def _end(children: list[subprocess.Popen[bytes]], seconds: int) -> None:
    """Wait so long for each child, and then kill it."""
    for child in children:
        try:
            child.wait(seconds)
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
            child.returncode = 0  # Or Lightning's watcher would take it for a crash.
