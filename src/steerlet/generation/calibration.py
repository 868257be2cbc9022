"""What weight 1 means: the strongest setting of a guide that stays within a budget of damage.

Damage is measured on text that the guide writes for validation prompts, beside plain text from the same random
numbers. It must pass with both signs, and under two samplers: the LM's default, where loops show, and a wide one,
where unlikely tokens do.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from steerlet.generation.chain import chained
from steerlet.generation.contract import Batch, Weighted
from steerlet.generation.diversity import dist
from steerlet.generation.generator import with_sampling
from steerlet.generation.loop import decode
from steerlet.generation.options import DEFAULT_NEW_TOKENS, Options
from steerlet.generation.pool import Text
from steerlet.generation.prompts import Prompt
from steerlet.lm.frozen import FrozenLM

PROMPTS, _MOST_COPIES = 64, 4
MOST_PERPLEXITY_RATIO, MOST_ADDED_REPETITION = 1.5, 0.1
_SCALES = [2 ** (-step / 2) for step in range(17)]


@dataclass(frozen=True)
class Fluency:
    """For each text: the plain LM's `loss` in nats, its `tokens`, and as `repetition` the share of bigrams repeated."""

    loss: Tensor
    tokens: Tensor
    repetition: Tensor

    @property
    def _loss_per_token(self) -> Tensor:
        """Its mean is that over all tokens, and its spread gives the error of that ratio."""
        mean = self.loss.sum() / self.tokens.sum()
        return mean + (self.loss - mean * self.tokens) / self.tokens.mean()

    def is_within_budget_of(self, plain: "Fluency") -> bool:
        """Up to a standard error, or chance alone would weaken a guide for an LM whose texts vary much."""
        added = torch.stack([self._loss_per_token - plain._loss_per_token, self.repetition - plain.repetition])
        least = added.mean(1) - added.std(1) / added.shape[1] ** 0.5
        return bool(least[0] <= math.log(MOST_PERPLEXITY_RATIO) and least[1] <= MOST_ADDED_REPETITION)


def fluency(lm: FrozenLM, prompts: Sequence[Prompt], guides: Sequence[Any], options: Options) -> Fluency:
    """Of what the LM writes under `guides`."""
    contexts = [prompt.context(lm.tokens) for prompt in prompts]
    new_tokens = min(options.max_new_tokens or DEFAULT_NEW_TOKENS, (lm.limit or sys.maxsize) - max(map(len, contexts)))
    copies = min(PROMPTS // len(prompts), _MOST_COPIES)
    keys = [[("calibration", row, copy) for copy in range(copies)] for row in range(len(prompts))]
    for guide in guides:
        guide.attach(lm, options)
    start = chained([Weighted(guide) for guide in guides])
    tokens = decode(Batch(lm, contexts, keys, new_tokens, prompts), options.sampling(), start, for_users=True)
    texts = [Text.of(ids, lm) for ids in tokens.flatten(0, 1).tolist()]
    lengths = torch.tensor([len(text.ids) + text.ended for text in texts])
    log_p = lm.teacher_force(contexts, tokens.clamp(min=0)).log_probs.flatten(0, 1).cpu()
    loss = -log_p.where(torch.arange(log_p.shape[1]) < lengths[:, None], 0).sum(1)
    return Fluency(loss, lengths.float(), torch.tensor([1 - dist(text.ids, 2) for text in texts]))


def strongest_scale(lm: FrozenLM, prompts: Sequence[Prompt], guide_at: Callable[[float], Any], tokens: int) -> float:
    """The first of 1, 0.71, 0.5 and so on at which `guide_at(±scale)` stays within the budget, or else 0."""
    lm, prompts = lm.for_chat if any(prompt.is_chat for prompt in prompts) else lm, prompts[:PROMPTS]
    samplers = (
        with_sampling(lm, [], Options(max_new_tokens=tokens)),
        Options(max_new_tokens=tokens, top_k=0, top_p=0.9),
    )
    plain = [(options, fluency(lm, prompts, [], options)) for options in samplers]

    def passes(scale: float) -> bool:
        trials = ((guide_at(sign * scale), *one) for one in plain for sign in (1, -1))
        return all(fluency(lm, prompts, [guide], options).is_within_budget_of(own) for guide, options, own in trials)

    return next(filter(passes, _SCALES), 0.0)
