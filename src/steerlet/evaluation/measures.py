"""Control, fluency and diversity of samples."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

import numpy as np

from steerlet.evaluation.intervals import share, with_intervals
from steerlet.evaluation.judges import stays_on_subject, surprise
from steerlet.generation.diversity import dist
from steerlet.generation.generator import Sample
from steerlet.lm.frozen import FrozenLM
from steerlet.networks.text_models import Embedder

FORMATS = {"on_target": ".0%", "perplexity": ".1f", "dist_1": ".2f", "dist_2": ".2f", "dist_3": ".2f"}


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


def judged(
    samples: list[Sample],
    target: str,
    hits: Callable[[list[str]], list[bool]],
    fluency: FrozenLM,
    is_chat: bool = False,
) -> list[Judged]:
    """An empty text has said nothing, so it is never on target."""
    groups = [(prompt, [one.answer for one in group]) for prompt, group in groupby(samples, lambda one: one.prompt)]
    surprises = chain(*surprise(fluency, [prompt for prompt, _ in groups], [texts for _, texts in groups], is_chat))
    return [
        Judged(target, s.prompt, s.text, s.token_ids, sum(s.scores.values()), hit and bool(s.answer.strip()), *found)
        for s, hit, found in zip(samples, hits([sample.answer for sample in samples]), surprises, strict=True)
    ]


def _from_sums(sums: Any) -> dict[str, Any]:
    count, on_target, nats, tokens, *dists = sums
    values = [on_target / count, np.exp(nats / np.maximum(tokens, 1)), *(total / count for total in dists)]
    return dict(zip(FORMATS, values, strict=True))


def measure(samples: list[Judged]) -> dict[str, Any]:
    counts = (
        (s.prompt, [1, s.on_target, s.nats, s.tokens, *(dist(s.token_ids, n) for n in (1, 2, 3))]) for s in samples
    )
    return {"samples": len(samples), **with_intervals(counts, _from_sums)}


def on_subject(name: str, embedder: Embedder, samples: list[Sample]) -> dict[str, Any]:
    prompts = [sample.prompt for sample in samples]
    stays = stays_on_subject(embedder, prompts, [sample.answer for sample in samples])
    return share(name, ((prompt, [hit, 1]) for prompt, hit in zip(prompts, stays, strict=True)))
