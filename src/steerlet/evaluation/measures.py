"""Control, fluency and diversity of samples, with intervals from resampling prompts."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from steerlet.generation.diversity import dist
from steerlet.keys import uniforms

MEASURES = ("on_target", "perplexity", "dist_1", "dist_2", "dist_3")
_RESAMPLES = 2000


@dataclass(frozen=True)
class Judged:
    """One sample, and what the judges made of it."""

    target: str
    prompt: str
    text: str
    token_ids: list[int]
    guide_score: float
    on_target: bool
    nats: float
    tokens: int


def _from_sums(sums: Any) -> Any:
    count, on_target, nats, tokens, *dists = np.moveaxis(sums, -1, 0)
    return np.stack([on_target / count, np.exp(nats / np.maximum(tokens, 1)), *(total / count for total in dists)], -1)


def measure(samples: list[Judged]) -> dict[str, Any]:
    """Each measure, and its 95% interval. Samples of one prompt are resampled together, as they are not independent."""
    by_prompt: dict[str, Any] = defaultdict(lambda: np.zeros(7))
    for s in samples:
        by_prompt[s.prompt] += [1, s.on_target, s.nats, s.tokens, *(dist(s.token_ids, n) for n in (1, 2, 3))]
    sums = np.stack(list(by_prompt.values()))
    chosen = (uniforms(("bootstrap",), _RESAMPLES * len(sums)) * len(sums)).astype(int).reshape(_RESAMPLES, -1)
    lows, highs = np.percentile(_from_sums(sums[chosen].sum(1)), [2.5, 97.5], axis=0).tolist()
    row: dict[str, Any] = {"samples": len(samples)}
    for name, value, low, high in zip(MEASURES, _from_sums(sums.sum(0)).tolist(), lows, highs, strict=True):
        row.update({name: value, f"{name}_interval": [low, high]})
    return row


def shown(row: dict[str, Any], name: str) -> str:
    form = {"on_target": ".0%", "perplexity": ".1f"}.get(name, ".2f")
    low, high = row[f"{name}_interval"]
    return f"{row[name]:{form}} ({low:{form}}–{high:{form}})"
