"""The failures that the command line tells in a line or two, each with its exit code."""

import math
import signal


class SteerletError(Exception):
    """A failure whose message is all that the user needs."""

    exit_code = 1


class UserError(SteerletError):
    """The user's mistake. The message says what, where, and how to mend it."""

    exit_code = 2


class DataError(UserError):
    """A file or a row that cannot be read."""


class Stopped(BaseException):
    """A signal ended the work. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, signum: int, detail: str = "") -> None:
        super().__init__(f"stopped by {signal.Signals(signum).name}. {detail}".strip())
        self.exit_code = 128 + signum


def require_at_least(minimum: float, group: str = "", /, **settings: float | None) -> None:
    """Refuse any of the named settings that is given and is below `minimum`, or not finite."""
    for name, value in settings.items():
        if value is not None and not minimum <= value < math.inf:
            raise UserError(f"{group}{'.' if group else ''}{name} is {value}, but must be {minimum} or more.")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
