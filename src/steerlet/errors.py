"""The failures that the command line tells in a line or two, each with its exit code."""

import math
import signal
from dataclasses import fields
from typing import Any, Literal, get_args, get_origin


class SteerletError(Exception):
    """A failure whose message is all that the user needs."""

    exit_code = 1


class UserError(SteerletError):
    """The user's mistake. The message says what, where, and how to fix it."""

    exit_code = 2


class DataError(UserError):
    """A file or a row that cannot be read."""


class Rejected(SteerletError):
    """All went well, and the verdict that was to be a gate is against a guide."""

    exit_code = 3


class Stopped(BaseException):
    """A signal ended the work. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, signum: int, detail: str = "") -> None:
        super().__init__(f"stopped by {signal.Signals(signum).name}. {detail}".strip())
        self.exit_code = 128 + signum


def require_at_least(minimum: float, group: str = "", /, **settings: float | None) -> None:
    """Refuse any of the named settings that is given and is below `minimum`, or not finite."""
    for name, value in settings.items():
        if value is not None and not minimum <= value < math.inf:
            flag = f"{group}.{name}" if group else name
            raise UserError(f"{flag} is {value}, but must be {minimum} or more.")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def _choices_of(annotation: Any) -> list[str]:
    """The values that a `Literal` type lists. It may also be one part of a union or a sequence."""
    choices: list[str] = []
    for part in (annotation, *get_args(annotation)):
        if get_origin(part) is Literal:
            choices += get_args(part)
    return choices


def require_choices(settings: Any) -> None:
    """Refuse any field of a dataclass that is none of the values which its `Literal` type lists."""
    for field in fields(settings):
        choices = _choices_of(field.type)
        value = getattr(settings, field.name)
        if not choices or value == field.default:
            continue
        items = value if isinstance(value, tuple | list) else [value]
        if not all(item in choices for item in items):
            raise UserError(f"{field.name} is {value!r}, but must be {' or '.join(choices)}.")
