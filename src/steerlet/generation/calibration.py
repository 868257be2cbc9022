"""What weight 1 means: the strongest setting of a guide that stays within a budget of damage.

Damage is measured on text that the guide writes for validation prompts, beside plain text from the same random
numbers. It must pass with both signs, and under two samplers: the LM's default, where loops show, and a wide one,
where unlikely tokens do.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from steerlet.generation.chain import chained
from steerlet.generation.contract import Batch, Weighted
from steerlet.generation.diversity import dist
from steerlet.generation.generator import with_sampling
from steerlet.generation.loop import decode
from steerlet.generation.options import Options
from steerlet.generation.pool import Text
from steerlet.generation.prompts import Prompt
from steerlet.lm.frozen import FrozenLM

PROMPTS, _NEW_TOKENS = 32, 48
MOST_PERPLEXITY_RATIO, MOST_ADDED_REPETITION = 1.5, 0.1
_SCALES = [2 ** (-step / 2) for step in range(17)]


@dataclass(frozen=True)
class Fluency:
    """`loss` is the plain LM's, in nats a token. `repetition` is the share of a text's bigrams that it repeats."""

    loss: float
    repetition: float

    def is_within_budget_of(self, plain: "Fluency") -> bool:
        is_fluent = self.loss - plain.loss <= math.log(MOST_PERPLEXITY_RATIO)
        return is_fluent and self.repetition - plain.repetition <= MOST_ADDED_REPETITION


def fluency(lm: FrozenLM, prompts: Sequence[Prompt], guides: Sequence[Any], options: Options) -> Fluency:
    """Of what the LM writes under `guides`."""
    contexts = [prompt.context(lm.tokens) for prompt in prompts]
    new_tokens = min(_NEW_TOKENS, lm.limit - max(map(len, contexts))) if lm.limit else _NEW_TOKENS
    keys = [[("calibration", row, copy) for copy in range(PROMPTS // len(prompts))] for row in range(len(prompts))]
    for guide in guides:
        guide.attach(lm, options)
    start = chained([Weighted(guide) for guide in guides])
    tokens = decode(Batch(lm, contexts, keys, new_tokens, prompts), options.sampling(), start, for_users=True)
    texts = [Text.of(ids, lm) for ids in tokens.flatten(0, 1).tolist()]
    lengths = torch.tensor([len(text.ids) + text.ended for text in texts])
    log_p = lm.read(contexts, tokens.clamp(min=0)).log_probs.flatten(0, 1).cpu()
    loss = -log_p[torch.arange(log_p.shape[1]) < lengths[:, None]].mean()
    return Fluency(float(loss), 1 - fmean(dist(text.ids, 2) for text in texts))


def strongest_scale(lm: FrozenLM, prompts: Sequence[Prompt], guide_at: Callable[[float], Any]) -> float:
    """The first of 1, 0.71, 0.5 and so on at which `guide_at(±scale)` stays within the budget, or else 0."""
    lm, prompts = lm.for_chat if any(prompt.is_chat for prompt in prompts) else lm, prompts[:PROMPTS]
    samplers = (with_sampling(lm, [], Options()), Options(top_k=0, top_p=0.9))
    plain = [(options, fluency(lm, prompts, [], options)) for options in samplers]

    def passes(scale: float) -> bool:
        trials = ((guide_at(sign * scale), *one) for one in plain for sign in (1, -1))
        return all(fluency(lm, prompts, [guide], options).is_within_budget_of(own) for guide, options, own in trials)

    return next(filter(passes, _SCALES), 0.0)
