"""Control, fluency and diversity of samples."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

import numpy as np

from steerlet.evaluation.chance import Outcomes
from steerlet.evaluation.intervals import mean, rate, with_intervals
from steerlet.evaluation.judges import Surprise, stays_on_subject, surprise
from steerlet.evaluation.runner import Arm, Exchange
from steerlet.generation.diversity import dist
from steerlet.lm.frozen import FrozenLM
from steerlet.networks.text_models import Embedder

FORMATS = {"on_target": ".0%", "perplexity": ".1f", "dist_1": ".2f", "dist_2": ".2f", "dist_3": ".2f"}


#: Which of some texts are on target
Hits = Callable[[list[str]], list[bool]]


@dataclass(frozen=True)
class Judged:
    """One sample, and what the judges made of it. The samples of one `group` are not independent."""

    group: Hashable
    prompt: str
    text: str
    token_ids: list[int]
    guide_score: float
    on_target: bool
    nats: float
    tokens: int


def _surprises(exchanges: Sequence[Exchange], fluency: FrozenLM | None, is_chat: bool) -> list[Surprise]:
    """The fluency LM's surprise at each reply. Replies in a row to one request share its pass."""
    if fluency is None:
        return [Surprise(0.0, 0)] * len(exchanges)
    requests = []
    answers = []
    for request, group in groupby(exchanges, key=lambda exchange: exchange.request):
        requests.append(request)
        answers.append([exchange.sample.answer for exchange in group])
    return list(chain(*surprise(fluency, requests, answers, is_chat)))


def judged(arm: Arm, exchanges: Sequence[Exchange], hits: Hits | None, fluency: FrozenLM | None) -> list[Judged]:
    """What the judges make of each reply: `hits` says which are on target, and `fluency` gives their nats.

    The judges read a reply's answer, without any thoughts. An empty one has said nothing, so it is never on target.
    """
    answers = [exchange.sample.answer for exchange in exchanges]
    on_target = hits(answers) if hits else [False] * len(answers)
    surprises = _surprises(exchanges, fluency, arm.generator.is_chat([exchange.prompt for exchange in exchanges]))
    samples = []
    for exchange, hit, (nats, tokens) in zip(exchanges, on_target, surprises, strict=True):
        sample = exchange.sample
        samples.append(
            Judged(
                group=exchange.group,
                prompt=exchange.request,
                text=sample.text,
                token_ids=sample.token_ids,
                guide_score=sum(sample.scores.values()),
                on_target=hit and bool(sample.answer.strip()),
                nats=nats,
                tokens=tokens,
            )
        )
    return samples


def target_outcomes(samples: Sequence[Judged]) -> Outcomes:
    """Each sample's group, and whether it is on target."""
    return [(sample.group, sample.on_target) for sample in samples]


def perplexity(name: str, samples: Sequence[Judged]) -> dict[str, Any]:
    """exp(Σ nats / Σ tokens) over all the samples, with its interval."""

    def from_totals(totals: Any) -> dict[str, Any]:
        nats, tokens = totals
        return {name: np.exp(nats / np.maximum(tokens, 1))}

    counts = [(sample.group, [sample.nats, sample.tokens]) for sample in samples]
    return with_intervals(counts, from_totals)


def measure(samples: Sequence[Judged]) -> dict[str, Any]:
    """The columns of `FORMATS`, with their intervals. Dist-n is the mean of each sample's own."""
    row: dict[str, Any] = {"samples": len(samples)}
    row.update(rate("on_target", target_outcomes(samples)))
    row.update(perplexity("perplexity", samples))
    for n in (1, 2, 3):
        row.update(mean(f"dist_{n}", [(sample.group, dist(sample.token_ids, n)) for sample in samples]))
    return row


def on_subject(name: str, embedder: Embedder, exchanges: Sequence[Exchange]) -> dict[str, Any]:
    """The share of replies that stay on their request's subject, with its interval."""
    requests = [exchange.request for exchange in exchanges]
    stays = stays_on_subject(embedder, requests, [exchange.sample.answer for exchange in exchanges])
    return rate(name, [(exchange.group, hit) for exchange, hit in zip(exchanges, stays, strict=True)])
