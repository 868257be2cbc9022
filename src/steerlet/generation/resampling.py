"""Draw candidates from the LM, and keep one with probability softmax(s).

The winner is the candidate with the largest s + Gumbel noise, which is exactly that draw. Only the leader so far needs
keeping, so memory does not grow with the number of candidates, and chunking does not change the result. Without
the noise it is PPLM's sample and rank.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from steerlet.errors import SteerletError
from steerlet.generation.diversity import is_varied
from steerlet.generation.loop import decode
from steerlet.keys import Key, uniforms
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.paths import Trunk
from steerlet.lm.settings import Sampling
from steerlet.lm.tokens import Ids, Tokens

# Bounds the prefill and the shared cache when prompts are long.
_CONTEXT_TOKENS_PER_ROW = 128


class Scorer(Protocol):
    """A guide that puts a weight on a whole continuation."""

    @property
    def kind(self) -> str:
        """Its key among a sample's scores."""

    def weigh(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        """Log-weights [prompts, continuations]. Prompts have no BOS; a continuation that ended holds its EOS."""


@dataclass(frozen=True)
class Candidate:
    ids: Ids
    ended: bool
    scores: dict[str, float]


@dataclass(frozen=True)
class Resampler:
    lm: FrozenLM
    scorers: Sequence[Scorer]
    sampling: Sampling
    new_tokens: int
    samples: int
    candidates: int
    batch_size: int
    seed: int
    start: Callable[[list[Ids]], Trunk] | None = None  # In place of the LM's own prefill, to steer
    takes_best: bool = False
    min_dist: float = 0.0
    first_row: int = 0

    def run(self, prompts: list[Ids], advance: Callable[[int], None] = lambda _: None) -> Iterator[list[Candidate]]:
        """For each prompt in order, its samples. `advance` hears of every chunk of candidates."""
        for rows in self._groups(prompts):
            group = [prompts[row] for row in rows]
            prefill = (self.start or self.lm.prefill)([self.lm.tokens.context(prompt) for prompt in group])
            leaders: dict[tuple[int, int], tuple[tuple[bool, float], Candidate]] = {}
            total = self.samples * self.candidates
            for start in range(0, total, self.batch_size):
                places = [divmod(i, self.candidates) for i in range(start, min(start + self.batch_size, total))]
                keys: list[list[Key]] = [
                    [(self.seed, "generate", self.first_row + row, *place) for place in places] for row in rows
                ]
                written = decode(self.lm, prefill, keys, self.new_tokens, self.sampling, stop_at_eos=True)
                for row, row_keys, pool in zip(rows, keys, self._candidates(group, written.tolist()), strict=True):
                    for (sample, _), key, candidate in zip(places, row_keys, pool, strict=True):
                        gumbel = 0.0 if self.takes_best else -math.log(-math.log(uniforms((*key, "pick"), 1)[0]))
                        bid = (is_varied(candidate.ids, self.min_dist), sum(candidate.scores.values()) + gumbel)
                        if (row, sample) not in leaders or bid > leaders[row, sample][0]:
                            leaders[row, sample] = (bid, candidate)
                advance(len(rows) * len(places))
            for row in rows:
                yield [leaders[row, sample][1] for sample in range(self.samples)]

    def _groups(self, prompts: list[Ids]) -> Iterator[range]:
        """Runs of prompts whose candidates fit in one batch."""
        most = max(self.batch_size // (self.samples * self.candidates), 1)
        start = longest = 0
        for row, prompt in enumerate(prompts):
            count, longest = row + 1 - start, max(longest, len(prompt))
            if count > 1 and (count > most or count * longest > self.batch_size * _CONTEXT_TOKENS_PER_ROW):
                yield range(start, row)
                start, longest = row, len(prompt)
        if prompts:
            yield range(start, len(prompts))

    def _candidates(self, prompts: list[Ids], written: list[list[Ids]]) -> list[list[Candidate]]:
        def before_stop(ids: Ids) -> tuple[Ids, bool]:
            stop = next((i for i, token in enumerate(ids) if token in self.lm.stops), None)
            return ids[:stop], stop is not None

        cut = [[before_stop(ids) for ids in pool] for pool in written]
        eos = self.lm.stops[:1] if self.lm.tokens.eos is None else [self.lm.tokens.eos]
        shown = [[ids + eos if ended else ids for ids, ended in pool] for pool in cut]
        scores = {}
        for scorer in self.scorers:
            weights = scorer.weigh(self.lm.tokens, prompts, shown)
            if weights.isnan().any():
                raise SteerletError(f"the {scorer.kind} gave a score that is not a number, so its weights are broken.")
            scores[scorer.kind] = weights.tolist()
        return [
            [Candidate(*pair, {kind: s[row][column] for kind, s in scores.items()}) for column, pair in enumerate(pool)]
            for row, pool in enumerate(cut)
        ]
