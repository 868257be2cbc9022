"""Which direction each label steers along."""

from collections.abc import Sequence

from steerlet.data.labels import label_key
from steerlet.errors import DataError

MOST_DIRECTIONS = 16


def poles_of(labels: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Each label's direction, and 1 or −1 for its end of it.

    Grades are pooled: very_positive is positive. Two labels are the ends of one direction, and `neutral` is left out
    from between positive and negative. Otherwise each label has a direction of its own, against the rest.
    """
    keys = {label: label_key(label) for label in labels}
    pooled = {label: key.removeprefix("very").lstrip("_-") for label, key in keys.items()}
    keys = pooled if len(set(pooled.values())) > 1 else keys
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
