"""Draw candidates from the LM, and keep one with probability softmax(s).

The winner is the candidate with the largest s + Gumbel noise, which is exactly that draw. Only the leader so far needs
keeping, so memory does not grow with the number of candidates, and chunking does not change the result. Without
the noise it is PPLM's sample and rank.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from steerlet.generation.diversity import is_varied
from steerlet.generation.loop import decode
from steerlet.generation.particles import Method, Particles
from steerlet.generation.scorers import Weighted
from steerlet.keys import Key, uniforms
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.paths import Trunk
from steerlet.lm.settings import Sampling
from steerlet.lm.tokens import Ids

# Bounds the prefill and the shared cache when prompts are long.
_CONTEXT_TOKENS_PER_ROW = 128


@dataclass(frozen=True)
class Candidate:
    ids: Ids
    ended: bool
    scores: dict[str, float]
    log_weight: float


@dataclass(frozen=True)
class Resampler:
    lm: FrozenLM
    scorers: Sequence[Weighted]
    sampling: Sampling
    new_tokens: int
    samples: int
    candidates: int
    batch_size: int
    seed: int
    start: Callable[[list[Ids], Tensor | None], Trunk] | None = None  # In place of the LM's own prefill, to steer
    planned: Callable[[range, list[list[Key]]], Trunk] | None = None  # In place of any prefill, where rows have plans
    takes_best: bool = False
    min_dist: float = 0.0
    first_row: int = 0
    method: Method = "whole"
    block_tokens: int = 10

    def run(self, prompts: list[Ids], advance: Callable[[int], None] = lambda _: None) -> Iterator[list[Candidate]]:
        """For each prompt in order, its samples. `advance` hears of every chunk of candidates."""
        total = self.samples * self.candidates
        # Particles meet while they are written, so a pool is never split.
        step = (
            self.batch_size if self.method == "whole" else max(self.batch_size // self.candidates, 1) * self.candidates
        )
        for rows in self._groups(prompts):
            group = [prompts[row] for row in rows]
            if not self.planned:
                trunk = (self.start or self.lm.prefill)([self.lm.tokens.context(prompt) for prompt in group], None)
            leaders: dict[tuple[int, int], tuple[tuple[bool, float], Candidate]] = {}
            for start in range(0, total, step):
                places = [divmod(i, self.candidates) for i in range(start, min(start + step, total))]
                keys: list[list[Key]] = [
                    [(self.seed, "generate", self.first_row + row, *place) for place in places] for row in rows
                ]
                pools = self._write(self.planned(rows, keys) if self.planned else trunk, group, keys)
                for row, row_keys, pool in zip(rows, keys, pools, strict=True):
                    for (sample, _), key, candidate in zip(places, row_keys, pool, strict=True):
                        gumbel = 0.0 if self.takes_best else -math.log(-math.log(uniforms((*key, "pick"), 1)[0]))
                        bid = (is_varied(candidate.ids, self.min_dist), candidate.log_weight + gumbel)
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

    def _shown(self, ids: Ids) -> Ids:
        """What a scorer is given: the text up to its stop, and then EOS."""
        stop = next((i for i, token in enumerate(ids) if token in self.lm.stops), None)
        return ids if stop is None else [*ids[:stop], ids[stop] if self.lm.tokens.eos is None else self.lm.tokens.eos]

    def _write(self, trunk: Trunk, prompts: list[Ids], keys: list[list[Key]]) -> list[list[Candidate]]:
        particles = None
        if self.method != "whole":
            pools = [
                (prompt, key) for prompt, own in zip(prompts, keys, strict=True) for key in own[:: self.candidates]
            ]
            how = (self.method, self.block_tokens, self.takes_best)
            particles = Particles(pools, self.candidates, self.scorers, self.lm.tokens, self._shown, *how)
        written = decode(self.lm, trunk, keys, self.new_tokens, self.sampling, stop_at_eos=True, ancestors=particles)
        shown = [[self._shown(ids) for ids in pool] for pool in written.tolist()]
        scores = [(one, one.scores(self.lm.tokens, prompts, shown).tolist()) for one in self.scorers]
        spent = particles.spent.view(len(prompts), -1).tolist() if particles else None

        def candidate(row: int, column: int) -> Candidate:
            ids, own = shown[row][column], [(one, values[row][column]) for one, values in scores]
            ended = ids[-1] in self.lm.stops
            # A score that is not finite rules the text out, whatever the sign of its weight.
            log_weight = sum(one.weight * value if math.isfinite(value) else -math.inf for one, value in own)
            told = {one.scorer.kind: value for one, value in own if math.isfinite(value)}
            return Candidate(ids[: len(ids) - ended], ended, told, log_weight - (spent[row][column] if spent else 0))

        return [[candidate(row, column) for column in range(len(pool))] for row, pool in enumerate(shown)]
