"""Which direction each label steers along."""

import re
from collections.abc import Sequence

from steerlet.data.labels import label_key
from steerlet.errors import DataError

MOST_DIRECTIONS = 16
_VERY = re.compile(r"very[_-]?")
_NUMBER = re.compile(r"[-+−]?\d+(\.\d+)?")


def _by_sign(keys: dict[str, str]) -> dict[str, str] | None:
    """Labels that are numbers on both sides of 0, as their signs. It is None for any others."""
    if not all(map(_NUMBER.fullmatch, keys.values())):
        return None
    signs = {}
    for label, key in keys.items():
        number = float(key.replace("−", "-"))
        if number == 0:
            signs[label] = "neutral"
        else:
            signs[label] = "positive" if number > 0 else "negative"
    return signs if {"negative", "positive"} <= set(signs.values()) else None


def _without_very(keys: dict[str, str]) -> dict[str, str]:
    """Unless that would leave one label alone, as of "hot" and "very hot"."""
    pooled = {}
    for label, key in keys.items():
        very = _VERY.match(key)
        pooled[label] = key[very.end() :] if very else key
    return pooled if len(set(pooled.values())) > 1 else keys


def poles_of(labels: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Each label's direction, and 1 or −1 for its end of it.

    Grades are pooled: very_positive is positive, and so are 1 and 2 beside −1. Two labels are the ends of one
    direction, and `neutral` or 0 is left out from between them. Otherwise each label has a direction of its own,
    against the rest.
    """
    keys = {label: label_key(label) for label in labels}
    keys = _by_sign(keys) or _without_very(keys)
    names = sorted(set(keys.values()))
    if names == ["negative", "neutral", "positive"]:
        names.remove("neutral")
    if len(names) > MOST_DIRECTIONS:
        raise DataError(
            f"a vector learns up to {MOST_DIRECTIONS} labels, and these rows have {len(names):,}. Keep the one that "
            "you want, and give all the other rows one label."
        )
    places = {label: names.index(key) for label, key in keys.items() if key in names}
    return {label: (0, 2 * place - 1) if len(names) == 2 else (place, 1) for label, place in places.items()}


def signs_of(pole: Sequence[int], directions: int) -> list[int]:
    """For each direction, the end at which a text of that pole lies."""
    return [pole[1] if direction == pole[0] else -1 for direction in range(directions)]
