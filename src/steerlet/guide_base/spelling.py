"""How a guide's weight is written: `NAME:2`, or `(guide, 2)`."""

import math
import os
from numbers import Real
from pathlib import Path
from typing import Any

from steerlet.errors import UserError
from steerlet.generation.contract import name_of


def split_weight(text: str) -> tuple[str, float]:
    """`name:2` is ("name", 2.0), and `name` is ("name", 1.0)."""
    name, colon, last = text.rpartition(":")
    try:
        return (name, float(last)) if colon else (text, 1.0)
    except ValueError:
        return text, 1.0


def checked_weight(weight: float) -> float:
    if not isinstance(weight, Real) or not math.isfinite(weight):
        raise UserError(f"a guide's weight is {weight!r}, but must be a number: above 0 for toward, below 0 for away.")
    return weight


def with_weight(choice: Any) -> tuple[Any, float]:
    is_text = isinstance(choice, str) and not Path(choice).exists()
    given, weight = choice if isinstance(choice, tuple) else split_weight(choice) if is_text else (choice, 1.0)
    return given, checked_weight(weight)


def spelled(choice: Any) -> str:
    """A guide as the command line would name it. A live one has only its name."""
    if isinstance(choice, tuple):
        return ":".join(map(spelled, choice))
    return str(choice) if isinstance(choice, str | Real | os.PathLike) else name_of(choice)
