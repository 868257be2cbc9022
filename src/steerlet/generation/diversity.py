"""Dist-n: the share of a text's n-grams that are different."""

from collections.abc import Hashable, Sequence


def dist(items: Sequence[Hashable], n: int) -> float:
    grams = [tuple(items[start : start + n]) for start in range(len(items) - n + 1)]
    return len(set(grams)) / len(grams) if grams else 1.0


def is_varied(ids: Sequence[int], min_dist: float) -> bool:
    """PPLM's filter on the mean of Dist-1, 2 and 3. A text too short to have all three does not pass."""
    return not min_dist or (len(ids) >= 3 and sum(dist(ids, n) for n in (1, 2, 3)) / 3 >= min_dist)
