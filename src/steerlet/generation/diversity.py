"""Dist-n: the share of a text's n-grams that are different."""

from collections.abc import Hashable, Sequence


def dist(items: Sequence[Hashable], n: int) -> float:
    """Dist-n of a text's tokens or words (Li et al., 2016)."""
    grams = [tuple(items[start : start + n]) for start in range(len(items) - n + 1)]
    if not grams:
        return 1.0
    return len(set(grams)) / len(grams)


def is_varied(ids: Sequence[int], min_dist: float) -> bool:
    """Whether a text passes PPLM's filter on the mean of Dist-1, 2 and 3. With a `min_dist` of 0, all do."""
    if not min_dist:
        return True
    if len(ids) < 3:  # It has no trigram.
        return False
    mean = sum(dist(ids, n) for n in (1, 2, 3)) / 3
    return mean >= min_dist
