"""95% intervals from resampling documents or prompts, whose parts are not independent."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

from steerlet.keys import uniforms

_RESAMPLES = 2000
_MOST_DRAWS = 4_000_000


def _tail(groups: int) -> float:
    """The percentile to cut at. The plain 2.5 is too narrow for few groups, so it is expanded (Hesterberg, 2015)."""
    return 100 * float(ndtr(stdtrit(groups - 1, 0.025) * (groups / (groups - 1)) ** 0.5)) if groups > 1 else 0.0


def with_intervals(
    counts: Iterable[tuple[Hashable, Sequence[float]]], measures: Callable[[Any], dict[str, Any]]
) -> dict[str, Any]:
    """`counts` are added up for each group. `measures` takes their totals, with the counts along the first axis."""
    by_group: dict[Hashable, Any] = defaultdict(float)
    for group, values in counts:
        by_group[group] = by_group[group] + np.array(values, float)
    sums = np.stack(list(by_group.values()))
    resamples = max(min(_RESAMPLES, _MOST_DRAWS // len(sums)), 200)
    chosen = (uniforms(("bootstrap",), resamples * len(sums)) * len(sums)).astype(int).reshape(resamples, -1)
    resampled, row = measures(np.stack([sums[one].sum(0) for one in chosen], axis=1)), {}
    tail = _tail(len(sums))
    for name, value in measures(sums.sum(0)).items():
        row.update(
            {name: float(value), f"{name}_interval": np.percentile(resampled[name], [tail, 100 - tail]).tolist()}
        )
    return row


def share(name: str, counts: Iterable[tuple[Hashable, Sequence[float]]]) -> dict[str, Any]:
    """`counts` are (hits, trials)."""
    return with_intervals(counts, lambda totals: {name: totals[0] / np.maximum(totals[1], 1)})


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
    mean = hits.sum() / trials.sum()
    variance = np.square(hits - mean * trials).sum() / trials.sum() ** 2
    independent = min(mean * (1 - mean) / variance, trials.sum()) if variance else len(by_group)

    z = ndtri(0.975)
    added = z**2 / independent
    centre = (mean + added / 2) / (1 + added)
    reach = np.sqrt(added * mean * (1 - mean) + added**2 / 4) / (1 + added)
    interval = [max(min(centre - reach, mean), 0), min(max(centre + reach, mean), 1)]
    return {name: float(mean), f"{name}_interval": [float(end) for end in interval]}
