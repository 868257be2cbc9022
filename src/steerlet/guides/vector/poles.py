"""Which direction each label steers along, and toward which end of it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from steerlet.data.labels import label_key
from steerlet.errors import DataError

#: A run's time grows with its directions.
MOST_DIRECTIONS = 16
_VERY = re.compile(r"very[_-]?")
_NUMBER = re.compile(r"[-+−]?\d+(\.\d+)?")


class Pole(NamedTuple):
    """A label's place: the index of its direction, and 1 or −1 for its end of that."""

    direction: int
    sign: int


def _pooled_by_sign(keys: dict[str, str]) -> dict[str, str] | None:
    """Each label's sign as a word, if the labels are numbers on both sides of 0. It is None for any others."""
    if not all(map(_NUMBER.fullmatch, keys.values())):
        return None
    signs = {}
    for label, key in keys.items():
        number = float(key.replace("−", "-"))
        if number > 0:
            signs[label] = "positive"
        elif number < 0:
            signs[label] = "negative"
        else:
            signs[label] = "neutral"
    if {"negative", "positive"} <= set(signs.values()):
        return signs
    return None


def _pooled_without_very(keys: dict[str, str]) -> dict[str, str]:
    """Each label's key without a leading "very", unless that would leave one group, as of "hot" and "very hot"."""
    pooled = {}
    for label, key in keys.items():
        very = _VERY.match(key)
        pooled[label] = key[very.end() :] if very else key
    if len(set(pooled.values())) > 1:
        return pooled
    return keys


def poles_of(labels: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Each label's `Pole`: its direction, and its end of it.

    Grades are pooled: very_positive is positive, and so are 1 and 2 beside −1. Two labels are the ends of one
    direction, and `neutral` or 0 is left out from between them. Otherwise each label has a direction of its own,
    against the rest.
    """
    keys = {label: label_key(label) for label in labels}
    group_of_label = _pooled_by_sign(keys)
    if group_of_label is None:
        group_of_label = _pooled_without_very(keys)
    groups = sorted(set(group_of_label.values()))
    if groups == ["negative", "neutral", "positive"]:
        groups.remove("neutral")
    if len(groups) > MOST_DIRECTIONS:
        raise DataError(
            f"a vector learns up to {MOST_DIRECTIONS} labels, and these rows have {len(groups):,}. Keep the one that "
            "you want, and give all the other rows one label."
        )

    if len(groups) == 2:
        pole_of_group = {groups[0]: Pole(0, -1), groups[1]: Pole(0, 1)}
    else:
        pole_of_group = {group: Pole(direction, 1) for direction, group in enumerate(groups)}
    return {label: pole_of_group[group] for label, group in group_of_label.items() if group in pole_of_group}


def signs_of(pole: Sequence[int], directions: int) -> list[int]:
    """For each direction, the end at which a text of that pole lies. In other labels' directions it is of the rest."""
    direction, sign = pole
    signs = [-1] * directions
    signs[direction] = sign
    return signs
