"""Resampling while writing: sequential Monte Carlo, and its simple form, one winner for each block of tokens.

A pool's rows are particles, and s is a text's summed score. A particle's log-weight is the change in s since it was
last resampled. SMC resamples when the effective sample size falls under half of the pool, and tends to P · exp s
whatever s makes of unfinished texts. The simple form goes on from one particle after every block, and has the
real-in-pool bound for each block.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from steerlet.generation.contract import Weighted, has
from steerlet.generation.pool import log_weights
from steerlet.generation.prompts import Asked, Prompt
from steerlet.generation.stopping import stopped_text
from steerlet.keys import Key, uniforms
from steerlet.lm.frozen import FrozenLM
from steerlet.tokenization.tokens import Ids

Method = Literal["whole", "blocks", "smc"]
_LEAST_EFFECTIVE_SHARE = 0.5


def effective_size(logits: Tensor) -> Tensor:
    """1 / Σ w², for w = softmax(logits): how many equally weighted particles they are worth."""
    return 1 / logits.softmax(-1).square().sum(-1)


class _Scorer(NamedTuple):
    """A scorer, and what its `follow` gave, if it can read a growing text without starting again."""

    weighted: Weighted
    follower: Any


class ParticlePool:
    """The `size` particles behind one sample. `key` keys its resampling."""

    def __init__(self, prompt: Prompt, key: Key, size: int, scorers: Sequence[Weighted], lm: FrozenLM) -> None:
        self.prompt = prompt
        self.key = key
        self.lm = lm
        self.scorers_prompt = prompt.for_scorers
        # Scorers skip thoughts, so what they read of a reasoning model's text does not simply grow.
        may_think = isinstance(self.scorers_prompt, Asked) and lm.tokens.thought_marks
        self.scorers = []
        for weighted in scorers:
            follower = None
            if has(weighted.guide, "follow") and not may_think:
                follower = weighted.guide.follow(lm.tokens, self.scorers_prompt, size)
            self.scorers.append(_Scorer(weighted, follower))
        #: Each particle's s when it was last resampled
        self.spent = torch.zeros(size, dtype=torch.float64)

    def score(self, written: list[Ids]) -> Tensor:
        """Each particle's s so far, [size]."""
        texts = [stopped_text(self.prompt, ids, self.lm) for ids in written]
        shown = [text.shown for text in texts]
        scored = []
        for weighted, follower in self.scorers:
            if follower:
                scores = follower.read(shown)
            else:
                scores = weighted.scores(self.lm.tokens, [self.scorers_prompt], [shown])[0]
            scored.append((weighted, scores))
        return log_weights(texts, scored)

    def select(self, parents: Tensor, scores: Tensor) -> None:
        """Let each particle go on from its one of `parents`."""
        self.spent = scores[parents]
        for scorer in self.scorers:
            if scorer.follower:
                scorer.follower.select(parents)


class Particles:
    """The `ancestors` of the decoding loop. The batch's rows are those of each pool in turn."""

    def __init__(
        self, pools: list[ParticlePool], size: int, method: Method, block_tokens: int, takes_best: bool
    ) -> None:
        self.pools = pools
        self.size = size
        self.method = method
        self.block_tokens = block_tokens
        self.takes_best = takes_best

    @property
    def spent(self) -> Tensor:
        """For each row, the part of its final s that resampling has already acted on."""
        return torch.cat([pool.spent for pool in self.pools])

    def _drawn_parents(self, weights: Tensor, uniform: float) -> Tensor | None:
        """The particle that each goes on from, by their log-weights [size], or None to leave them as they are."""
        if weights.isneginf().all():  # Every text is ruled out, so there is nothing to prefer.
            return None
        if self.method == "blocks" and self.takes_best:
            return weights.argmax().repeat(self.size)
        if self.method == "blocks":
            quantiles = torch.full((self.size,), uniform, dtype=torch.float64)
        elif effective_size(weights) < _LEAST_EFFECTIVE_SHARE * self.size:
            # Systematic resampling: one draw places `size` evenly spaced quantiles.
            quantiles = (torch.arange(self.size, dtype=torch.float64) + uniform) / self.size
        else:
            return None
        cdf = weights.softmax(0).cumsum(0)
        return torch.searchsorted(cdf, quantiles * cdf[-1])

    def _resample(self, pool: ParticlePool, written: list[Ids]) -> Tensor:
        """Resample a pool if it is due, and give each particle's parent within it, [size]."""
        length = len(written[0])
        unchanged = torch.arange(self.size)
        params = pool.prompt.params
        if params and length >= params.new_tokens:  # Only its neighbours are still being written.
            return unchanged
        scores = pool.score(written)
        uniform = uniforms((*pool.key, "resample", length), 1)[0]
        parents = self._drawn_parents(scores - pool.spent, uniform)
        if parents is None:
            return unchanged
        pool.select(parents, scores)
        return parents

    def __call__(self, written: Tensor) -> Tensor | None:
        """The row that each row goes on from, given the tokens so far [rows, T], or None if all go on as they are."""
        if written.shape[1] % self.block_tokens:
            return None
        by_pool = written.unflatten(0, (-1, self.size)).tolist()
        parents = []
        for number, (pool, texts) in enumerate(zip(self.pools, by_pool, strict=True)):
            first_row = number * self.size
            parents.append(first_row + self._resample(pool, texts))
        rows = torch.cat(parents)
        if rows.equal(torch.arange(len(rows))):
            return None
        return rows.to(written.device)
