"""95% intervals from resampling documents or prompts, whose parts are not independent."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

from steerlet.keys import uniforms

_RESAMPLES = 2000
# Very many groups get fewer resamples, to bound the time and the memory.
_MOST_DRAWS = 4_000_000
_LEAST_RESAMPLES = 200


def _tail(groups: int) -> float:
    """The percentile to cut at. The plain 2.5 is too narrow for few groups, so it is expanded (Hesterberg, 2015).

    For n groups it is 100 · Φ(t · √(n / (n − 1))), where t is Student's 2.5% point with n − 1 degrees of freedom.
    """
    if groups <= 1:
        return 0.0
    student = stdtrit(groups - 1, 0.025)
    return 100 * float(ndtr(student * (groups / (groups - 1)) ** 0.5))


def with_intervals(
    counts: Iterable[tuple[Hashable, Sequence[float]]], measures: Callable[[Any], dict[str, Any]]
) -> dict[str, Any]:
    """Some measures, each with a bootstrap interval over groups as `NAME_interval`.

    `counts` are pairs of a group and its numbers, which are added up. `measures` is given their totals, with the
    numbers along the first axis: once as [numbers], and once for all resamples as [numbers, resamples].
    """
    by_group: dict[Hashable, Any] = defaultdict(float)
    for group, values in counts:
        by_group[group] = by_group[group] + np.array(values, float)
    sums = np.stack(list(by_group.values()))  # [groups, numbers]
    groups = len(sums)
    resamples = max(min(_RESAMPLES, _MOST_DRAWS // groups), _LEAST_RESAMPLES)
    draws = uniforms(("bootstrap",), resamples * groups)
    drawn_groups = (draws * groups).astype(int).reshape(resamples, groups)
    resampled = measures(np.stack([sums[resample].sum(0) for resample in drawn_groups], axis=1))
    tail = _tail(groups)
    row: dict[str, Any] = {}
    for name, value in measures(sums.sum(0)).items():
        row[name] = float(value)
        row[f"{name}_interval"] = np.percentile(resampled[name], [tail, 100 - tail]).tolist()
    return row


def share(name: str, counts: Iterable[tuple[Hashable, Sequence[float]]]) -> dict[str, Any]:
    """All hits over all trials, with its interval. `counts` are pairs of a group and its (hits, trials)."""

    def ratio(totals: Any) -> dict[str, Any]:
        hits, trials = totals[:2]
        return {name: hits / np.maximum(trials, 1)}

    return with_intervals(counts, ratio)


def mean(name: str, values: Iterable[tuple[Hashable, float]]) -> dict[str, Any]:
    """The mean of some values, each given with its group, and its interval."""
    return share(name, [(group, [value, 1]) for group, value in values])


def _wilson(proportion: float, trials: float) -> list[float]:
    """Wilson's (1927) 95% interval: (p + z²/2n ± z · √(p (1 − p) / n + z²/4n²)) / (1 + z²/n)."""
    added = ndtri(0.975) ** 2 / trials  # z²/n
    centre = (proportion + added / 2) / (1 + added)
    reach = np.sqrt(added * proportion * (1 - proportion) + added**2 / 4) / (1 + added)
    # Rounding must not leave the proportion outside its interval, or the interval outside 0 to 1.
    low = max(min(centre - reach, proportion), 0)
    high = min(max(centre + reach, proportion), 1)
    return [float(low), float(high)]


def rate(name: str, outcomes: Iterable[tuple[Hashable, bool]]) -> dict[str, Any]:
    """The share of outcomes that are true, each given with its group. With none, the row is empty.

    Resampling would give 100% of three replies an interval of no width. So this is Wilson's interval, for the number of
    independent trials that the groups are worth (Korn and Graubard, 1998).
    """
    by_group: dict[Hashable, list[bool]] = defaultdict(list)
    for group, outcome in outcomes:
        by_group[group].append(outcome)
    if not by_group:
        return {}
    hits = np.array([sum(group) for group in by_group.values()])
    trials = np.array([len(group) for group in by_group.values()])
    proportion = hits.sum() / trials.sum()
    variance = np.square(hits - proportion * trials).sum() / trials.sum() ** 2  # Of the proportion, over groups
    independent_trials = len(by_group)
    if variance:  # n independent trials would have a variance of p (1 − p) / n.
        independent_trials = min(proportion * (1 - proportion) / variance, trials.sum())
    return {name: float(proportion), f"{name}_interval": _wilson(proportion, independent_trials)}
