"""How a guide is named with its label and its weight: `DIR[:LABEL][:WEIGHT]`, or `(guide[, label][, weight])`."""

import math
import os
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from steerlet.errors import UserError
from steerlet.generation.contract import name_of


class Spelling(NamedTuple):
    """A guide, or its name, and what was written after it: a label, a weight, both or neither."""

    guide: Any
    parts: Sequence[Any]

    def label_and_weight(self, needs_label: bool) -> tuple[str | None, float]:
        """The parts, told apart. A last number is the weight, unless it is the only label that the guide gets.

        So the 1 of DIR:1 is a label for a guide with labels, and a weight for one with none.
        """
        parts = list(self.parts)
        least_parts_with_a_weight = 2 if needs_label else 1
        weight = 1.0
        if len(parts) >= least_parts_with_a_weight and _is_number(parts[-1]):
            weight = checked_weight(float(parts.pop()))
        label = ":".join(str(part) for part in parts)  # A label may hold colons.
        return label or None, weight


def _is_number(part: Any) -> bool:
    try:
        float(part)
    except (TypeError, ValueError):
        return False
    return True


def _split_name(text: str) -> Spelling:
    """A text, cut after the name. That is its longest start which is a path here, since a path may hold colons."""
    pieces = text.split(":")
    for count in range(len(pieces), 1, -1):
        name = ":".join(pieces[:count])
        if Path(name).expanduser().exists():
            return Spelling(name, pieces[count:])
    return Spelling(pieces[0], pieces[1:])


def spelling_of(choice: Any) -> Spelling:
    """A trained guide as the caller gave it, in any of its forms, taken apart."""
    if isinstance(choice, tuple):
        first = spelling_of(choice[0])
        return Spelling(first.guide, [*first.parts, *choice[1:]])
    if isinstance(choice, str | os.PathLike):
        return _split_name(os.fspath(choice))
    return Spelling(choice, [])


def split_weight(text: str) -> tuple[str, float]:
    """`name:2` is ("name", 2.0), and `name` is ("name", 1.0)."""
    name, colon, last = text.rpartition(":")
    if colon and _is_number(last):
        return name, float(last)
    return text, 1.0


def checked_weight(weight: float) -> float:
    if not isinstance(weight, Real) or not math.isfinite(weight):
        raise UserError(f"a guide's weight is {weight!r}, but must be a number: above 0 for toward, below 0 for away.")
    return weight


def with_weight(choice: Any) -> tuple[Any, float]:
    """A guide that takes no label, and its weight. Its name may hold colons, as `package.module:function` does."""
    guide = choice
    weight = 1.0
    if isinstance(choice, tuple):
        guide, weight = choice
    elif isinstance(choice, str) and not Path(choice).exists():
        guide, weight = split_weight(choice)
    return guide, checked_weight(weight)


def spelled(choice: Any) -> str:
    """A guide as the command line would name it. A live one has only its name."""
    if isinstance(choice, tuple):
        return ":".join(spelled(part) for part in choice)
    if isinstance(choice, str | Real | os.PathLike):
        return str(choice)
    return name_of(choice)
