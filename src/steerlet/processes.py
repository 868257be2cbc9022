"""A process's start, its signals and its children."""

import ctypes
import gc
import signal
import sys
from importlib import import_module
from types import FrameType

from steerlet.errors import Stopped

# SLURM sends SIGUSR1 ahead of a job's end, when asked to.
STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name))
_PR_SET_PDEATHSIG = 1


def import_for_good(module: str) -> None:
    """Import a module that pulls in large libraries, and keep Python's garbage collector off their objects.

    They live as long as the process. Walking them would take a sixth of the import's time, and more at the exit.
    """
    if module in sys.modules:
        return
    gc.disable()
    try:
        import_module(module)
        gc.freeze()
    finally:
        gc.enable()


def _raise_stopped(signum: int, _: FrameType | None) -> None:
    raise Stopped(signum)


def stop_at_once_on_signals() -> None:
    """For work that has nothing to save."""
    for signum in STOP_SIGNALS:
        signal.signal(signum, _raise_stopped)


def die_with_parent() -> None:
    """On Linux, end this process when its parent ends, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
