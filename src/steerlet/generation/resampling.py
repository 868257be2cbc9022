"""Draw candidates from the LM, and keep one with probability softmax(s).

The winner is the candidate with the largest s + Gumbel noise, which is exactly that draw. Only the leader so far needs
keeping, so memory does not grow with the number of candidates, and chunking does not change the result. Without
the noise it is PPLM's sample and rank.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from steerlet.generation.contract import Batch, Start, Weighted, unguided
from steerlet.generation.diversity import is_varied
from steerlet.generation.loop import decode
from steerlet.generation.particles import Method, Particles
from steerlet.generation.parts import by_rows
from steerlet.generation.pool import log_weights
from steerlet.generation.prompts import Prompt
from steerlet.generation.server_sampler import RemoteSampler
from steerlet.generation.stopping import StoppingCriteria, stopped_text
from steerlet.keys import Key, uniforms
from steerlet.lm.frozen import FrozenLM
from steerlet.models.settings import Sampling
from steerlet.tokenization.tokens import Ids

# Bounds the prefill and the shared cache when prompts are long.
_CONTEXT_TOKENS_PER_ROW = 128


@dataclass(frozen=True)
class Candidate:
    ids: Ids
    ended: bool
    scores: dict[str, float]
    log_weight: float
    is_ruled_out: bool
    stop_token: int | None = None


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
    start: Start = unguided
    takes_best: bool = False
    min_dist: float = 0.0
    first_row: int = 0
    method: Method = "whole"
    block_tokens: int = 10
    server: RemoteSampler | None = None

    def run(self, prompts: Sequence[Prompt]) -> Iterator[list[Candidate]]:
        """For each prompt in order, its samples."""
        winners = self.winners(prompts)
        return (list(islice(winners, self.samples)) for _ in prompts)

    def winners(
        self, prompts: Sequence[Prompt], advance: Callable[[int], None] = lambda _: None
    ) -> Iterator[Candidate]:
        """Each prompt's samples in turn, as they are finished. `advance` hears of every chunk of candidates."""
        total = self.samples * self.candidates
        # Particles meet while they are written, so a pool is never split.
        step = (
            self.batch_size if self.method == "whole" else max(self.batch_size // self.candidates, 1) * self.candidates
        )
        for rows in self._groups(prompts):
            group = [prompts[row] for row in rows]
            batch = Batch(self.lm, [prompt.context(self.lm.tokens) for prompt in group], [], self.new_tokens, group)
            leaders: dict[tuple[int, int], tuple[tuple[bool, bool, float], Candidate]] = {}
            for start in range(0, total, step):
                places = [divmod(i, self.candidates) for i in range(start, min(start + step, total))]
                keys: list[list[Key]] = [[(*self._key(prompts[row], row), *place) for place in places] for row in rows]
                chunk, together = batch.with_keys(keys), 1 if self.method == "whole" else self.candidates
                pools = self._write(chunk) if self.server else by_rows(chunk, self._write, together)
                for row, row_keys, pool in zip(rows, keys, pools, strict=True):
                    for (sample, _), key, candidate in zip(places, row_keys, pool, strict=True):
                        gumbel = 0.0 if self.takes_best else -math.log(-math.log(uniforms((*key, "pick"), 1)[0]))
                        is_allowed, is_fresh = not candidate.is_ruled_out, is_varied(candidate.ids, self.min_dist)
                        bid = (is_allowed, is_fresh, candidate.log_weight + gumbel)
                        if (row, sample) not in leaders or bid > leaders[row, sample][0]:
                            leaders[row, sample] = (bid, candidate)
                advance(len(rows) * len(places))
                # Prompts share a chunk only where it holds all of their candidates.
                finished = range(start // self.candidates, (start + len(places)) // self.candidates)
                yield from (leaders.pop((row, sample))[1] for row in rows for sample in finished)

    def _key(self, prompt: Prompt, row: int) -> Key:
        params = prompt.params
        return (params.seed, "generate", params.row) if params else (self.seed, "generate", self.first_row + row)

    def _groups(self, prompts: Sequence[Prompt]) -> Iterator[range]:
        """Runs of prompts whose candidates fit in one batch."""
        most = max(self.batch_size // (self.samples * self.candidates), 1)
        start = longest = 0
        for row, prompt in enumerate(prompts):
            count, longest = row + 1 - start, max(longest, len(prompt.ids))
            if count > 1 and (count > most or count * longest > self.batch_size * _CONTEXT_TOKENS_PER_ROW):
                yield range(start, row)
                start, longest = row, len(prompt.ids)
        if prompts:
            yield range(start, len(prompts))

    def _write(self, batch: Batch) -> list[list[Candidate]]:
        """Each prompt's candidates."""
        samples: list[Any] = [key[-2] for key in batch.keys[0]]  # The one that each copy is a candidate for
        particles, asked = None, [prompt.for_scorers for prompt in batch.prompts]
        if self.method != "whole":
            pairs = zip(batch.prompts, batch.keys, strict=True)
            pools = [(prompt, key) for prompt, own in pairs for key in own[:: self.candidates]]
            how = (self.method, self.block_tokens, self.takes_best)
            particles = Particles(pools, self.candidates, self.scorers, self.lm, *how)
        rows = [(prompt, sample if self.candidates == 1 else None) for prompt in batch.prompts for sample in samples]
        stopping = StoppingCriteria(self.lm, rows) if any(prompt.params for prompt in batch.prompts) else None
        if self.server:
            written = self.server.decode(batch, self.sampling)
        else:
            written = decode(batch, self.sampling, self.start, True, particles, stopping).tolist()
        texts = [
            [stopped_text(x, ids, self.lm) for ids in pool] for x, pool in zip(batch.prompts, written, strict=True)
        ]
        shown = [[text.shown for text in pool] for pool in texts]
        scored = [(one, one.scores(self.lm.tokens, asked, shown).flatten()) for one in self.scorers]
        flat = [text for pool in texts for text in pool]
        weights = (log_weights(flat, scored) - (particles.spent if particles else 0)).tolist()
        named = [(one.name, scores.tolist()) for one, scores in scored]

        def candidate(row: int) -> Candidate:
            told = {name: scores[row] for name, scores in named if math.isfinite(scores[row])}
            weight = weights[row] if len(told) == len(named) else -math.inf  # One with a missing score comes last.
            return Candidate(
                flat[row].ids, flat[row].ended, told, weight, weights[row] == -math.inf, flat[row].stop_token
            )

        return [list(map(candidate, range(row, row + batch.copies))) for row in range(0, batch.rows, batch.copies)]
