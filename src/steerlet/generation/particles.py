"""Resampling while writing: sequential Monte Carlo, and its simple form, one winner for each block of tokens.

A pool's rows are particles. A particle's log-weight is the change in s since it was last resampled. SMC resamples when
the effective sample size falls under half of the pool, and tends to P · exp s whatever s makes of unfinished texts. The
simple form goes on from one particle after every block, and has the real-in-pool bound for each block.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from steerlet.generation.contract import Weighted, has
from steerlet.generation.pool import Text, log_weights
from steerlet.generation.prompts import Asked, Prompt
from steerlet.generation.stopping import stopped_text
from steerlet.keys import Key, uniforms
from steerlet.lm.frozen import FrozenLM
from steerlet.tokenization.tokens import Ids, Tokens

Method = Literal["whole", "blocks", "smc"]
_LEAST_EFFECTIVE_SHARE = 0.5


def effective_size(logits: Tensor) -> Tensor:
    return 1 / logits.softmax(-1).square().sum(-1)


class _Pool:
    def __init__(self, scorers: Sequence[Weighted], tokens: Tokens, prompt: Ids, size: int) -> None:
        self.tokens, self.prompt = tokens, prompt
        may_follow = not (isinstance(prompt, Asked) and tokens.thought_marks)  # Scorers skip thoughts.
        self.scorers = [
            (x, x.guide.follow(tokens, prompt, size) if may_follow and has(x.guide, "follow") else None)
            for x in scorers
        ]
        self.spent = torch.zeros(size, dtype=torch.float64)

    def score(self, texts: list[Text]) -> Tensor:
        shown = [text.shown for text in texts]
        scored = [
            (one, follower.read(shown) if follower else one.scores(self.tokens, [self.prompt], [shown])[0])
            for one, follower in self.scorers
        ]
        return log_weights(texts, scored)

    def select(self, rows: Tensor, scores: Tensor) -> None:
        self.spent = scores[rows]
        for _, follower in self.scorers:
            if follower:
                follower.select(rows)


class Particles:
    """The `ancestors` of the decoding loop. Each pool has a prompt, a key, and `size` rows in a run."""

    def __init__(
        self,
        pools: list[tuple[Prompt, Key]],
        size: int,
        scorers: Sequence[Weighted],
        lm: FrozenLM,
        method: Method,
        block_tokens: int,
        takes_best: bool,
    ) -> None:
        self.pools, self.named = [_Pool(scorers, lm.tokens, prompt.for_scorers, size) for prompt, _ in pools], pools
        self.size, self.lm = size, lm
        self.method, self.block_tokens, self.takes_best = method, block_tokens, takes_best

    @property
    def spent(self) -> Tensor:
        """For each row, the part of its final s that resampling has already acted on."""
        return torch.cat([pool.spent for pool in self.pools])

    def _ancestors(self, weights: Tensor, uniform: float) -> Tensor | None:
        """A pool in which every text is ruled out goes on as it is."""
        if weights.isneginf().all():
            return None
        if self.method == "blocks" and self.takes_best:
            return weights.argmax().repeat(self.size)
        if self.method == "blocks":
            places = torch.full((self.size,), uniform, dtype=torch.float64)
        elif effective_size(weights) < _LEAST_EFFECTIVE_SHARE * self.size:
            places = (torch.arange(self.size, dtype=torch.float64) + uniform) / self.size  # Systematic resampling
        else:
            return None
        cdf = weights.softmax(0).cumsum(0)
        return torch.searchsorted(cdf, places * cdf[-1])

    def __call__(self, written: Tensor) -> Tensor | None:
        length, own = written.shape[1], torch.arange(self.size)
        if length % self.block_tokens:
            return None
        chosen: list[Tensor] = []
        grouped = written.unflatten(0, (-1, self.size)).tolist()
        for pool, (prompt, key), texts in zip(self.pools, self.named, grouped, strict=True):
            if prompt.params and length >= prompt.params.new_tokens:  # Only its neighbours are still being written.
                chosen.append(own + len(chosen) * self.size)
                continue
            scores = pool.score([stopped_text(prompt, ids, self.lm) for ids in texts])
            rows = self._ancestors(scores - pool.spent, uniforms((*key, "resample", length), 1)[0])
            if rows is not None:
                pool.select(rows, scores)
            chosen.append((own if rows is None else rows) + len(chosen) * self.size)
        rows = torch.cat(chosen)
        return None if rows.equal(torch.arange(len(rows))) else rows.to(written.device)
