"""95% intervals from resampling documents or prompts, whose parts are not independent."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr, stdtrit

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
