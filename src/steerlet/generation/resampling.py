"""Draw candidates from the LM, and keep one with probability softmax(s), where s is a text's summed score.

The winner is the candidate with the largest s + Gumbel noise, which is exactly that draw. Only the leader so far needs
keeping, so memory does not grow with the number of candidates, and chunking does not change the result. Without
the noise it is PPLM's sample and rank.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from steerlet.generation.contract import Batch, Start, Weighted, unguided
from steerlet.generation.diversity import is_varied
from steerlet.generation.loop import decode
from steerlet.generation.particles import Method, ParticlePool, Particles
from steerlet.generation.parts import by_rows
from steerlet.generation.pool import Text, log_weights
from steerlet.generation.prompts import Prompt
from steerlet.generation.server_sampler import RemoteSampler
from steerlet.generation.stopping import RowOwner, StoppingCriteria, stopped_text
from steerlet.keys import Key, uniforms
from steerlet.lm.frozen import FrozenLM
from steerlet.models.settings import Sampling
from steerlet.tokenization.tokens import Ids

# Bounds the prefill and the shared cache when prompts are long.
_CONTEXT_TOKENS_PER_ROW = 128


@dataclass(frozen=True)
class Candidate:
    """A text that may become a sample. `scores` are by scorer, and `log_weight` is what it is chosen by."""

    ids: Ids
    ended: bool
    scores: dict[str, float]
    log_weight: float
    is_ruled_out: bool
    stop_token: int | None = None


class _Place(NamedTuple):
    """Which of a prompt's samples a row is written for, and which of that sample's candidates it is."""

    sample: int
    candidate: int


class _Rank(NamedTuple):
    """Of two candidates, the one with the higher rank wins. An earlier field outweighs all later ones."""

    is_allowed: bool
    is_varied: bool
    noisy_log_weight: float


class _Leader(NamedTuple):
    """The best candidate for a sample so far."""

    rank: _Rank
    candidate: Candidate


def _candidate(text: Text, scores: dict[str, float], log_weight: float) -> Candidate:
    finite_scores = {name: score for name, score in scores.items() if math.isfinite(score)}
    is_ruled_out = log_weight == -math.inf
    if len(finite_scores) < len(scores):  # One with a missing score comes last.
        log_weight = -math.inf
    return Candidate(text.ids, text.ended, finite_scores, log_weight, is_ruled_out, text.stop_token)


@dataclass(frozen=True)
class Resampler:
    """Writes `candidates` texts for each of a prompt's `samples`, and keeps one of them.

    Attributes:
        batch_size: The most rows that are written at once.
        takes_best: Keep the candidate with the highest score, and do not draw.
        min_dist: A candidate with a lower mean Dist-1/2/3 comes last.
        first_row: The number of the first prompt, which keys its draws.
    """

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
        for rows in self._groups(prompts):
            yield from self._winners_of_group([prompts[row] for row in rows], rows, advance)

    def _groups(self, prompts: Sequence[Prompt]) -> Iterator[range]:
        """Runs of prompts whose candidates fit in one batch. A prompt with more candidates is a run by itself."""
        most_prompts = max(self.batch_size // (self.samples * self.candidates), 1)
        most_tokens = self.batch_size * _CONTEXT_TOKENS_PER_ROW
        start = 0
        longest = 0
        for row, prompt in enumerate(prompts):
            count = row + 1 - start
            longest = max(longest, len(prompt.ids))
            if count > 1 and (count > most_prompts or count * longest > most_tokens):
                yield range(start, row)
                start = row
                longest = len(prompt.ids)
        if prompts:
            yield range(start, len(prompts))

    @property
    def _rows_that_stay_together(self) -> int:
        """Particles meet while they are written, so their pool is never split."""
        return 1 if self.method == "whole" else self.candidates

    def _chunks(self) -> Iterator[list[_Place]]:
        """All of one prompt's rows, in chunks that fit in a batch."""
        together = self._rows_that_stay_together
        chunk_size = max(self.batch_size // together, 1) * together
        total = self.samples * self.candidates
        for start in range(0, total, chunk_size):
            end = min(start + chunk_size, total)
            yield [_Place(*divmod(index, self.candidates)) for index in range(start, end)]

    def _keys(self, prompt: Prompt, row: int, places: Sequence[_Place]) -> list[Key]:
        """The key of each place's draws. It does not depend on the batch, so neither does the text."""
        of_prompt = (self.seed, "generate", self.first_row + row)
        if prompt.params:
            of_prompt = (prompt.params.seed, "generate", prompt.params.row)
        return [(*of_prompt, place.sample, place.candidate) for place in places]

    def _rank(self, candidate: Candidate, key: Key) -> _Rank:
        gumbel = 0.0
        if not self.takes_best:
            uniform = uniforms((*key, "pick"), 1)[0]
            gumbel = -math.log(-math.log(uniform))
        return _Rank(not candidate.is_ruled_out, is_varied(candidate.ids, self.min_dist), candidate.log_weight + gumbel)

    def _winners_of_group(
        self, prompts: list[Prompt], rows: range, advance: Callable[[int], None]
    ) -> Iterator[Candidate]:
        """The samples of prompts that share a batch. `rows` are their numbers in the call."""
        contexts = [prompt.context(self.lm.tokens) for prompt in prompts]
        batch = Batch(self.lm, contexts, [], self.new_tokens, prompts)
        leaders: dict[tuple[int, int], _Leader] = {}  # By a prompt's row, and its sample
        for places in self._chunks():
            keys = [self._keys(prompt, row, places) for prompt, row in zip(prompts, rows, strict=True)]
            chunk = batch.with_keys(keys)
            if self.server:
                pools = self._write(chunk)
            else:
                pools = by_rows(chunk, self._write, self._rows_that_stay_together)

            for row, row_keys, pool in zip(rows, keys, pools, strict=True):
                for place, key, candidate in zip(places, row_keys, pool, strict=True):
                    rank = self._rank(candidate, key)
                    leader = leaders.get((row, place.sample))
                    if leader is None or rank > leader.rank:
                        leaders[row, place.sample] = _Leader(rank, candidate)
            advance(len(rows) * len(places))

            # Prompts share a chunk only where it holds all of their candidates, so the samples come out in order.
            finished = [place.sample for place in places if place.candidate == self.candidates - 1]
            for row in rows:
                for sample in finished:
                    yield leaders.pop((row, sample)).candidate

    def _particles(self, batch: Batch) -> Particles | None:
        """What resamples the rows while they are written, unless only whole texts are compared."""
        if self.method == "whole":
            return None
        pools = []
        for prompt, keys in zip(batch.prompts, batch.keys, strict=True):
            for first_key in keys[:: self.candidates]:
                pools.append(ParticlePool(prompt, first_key, self.candidates, self.scorers, self.lm))
        return Particles(pools, self.candidates, self.method, self.block_tokens, self.takes_best)

    def _stopping(self, batch: Batch) -> StoppingCriteria | None:
        """What ends each row by its own prompt's settings, if any prompt has some."""
        if not any(prompt.params for prompt in batch.prompts):
            return None
        owners = []
        for prompt, keys in zip(batch.prompts, batch.keys, strict=True):
            for key in keys:
                sample = int(key[-2])  # A key ends with its place.
                is_the_sample = self.candidates == 1
                owners.append(RowOwner(prompt, sample if is_the_sample else None))
        return StoppingCriteria(self.lm, owners)

    def _write(self, batch: Batch) -> list[list[Candidate]]:
        """Each prompt's candidates, written and scored."""
        particles = self._particles(batch)
        if self.server:
            written = self.server.decode(batch, self.sampling)
        else:
            is_done = self._stopping(batch)
            tokens = decode(batch, self.sampling, self.start, for_users=True, ancestors=particles, is_done=is_done)
            written = tokens.tolist()

        texts = []  # Row after row
        shown = []  # [prompts][copies]
        for prompt, copies in zip(batch.prompts, written, strict=True):
            pool = [stopped_text(prompt, ids, self.lm) for ids in copies]
            texts += pool
            shown.append([text.shown for text in pool])

        prompts = [prompt.for_scorers for prompt in batch.prompts]
        scored = [(scorer, scorer.scores(self.lm.tokens, prompts, shown).flatten()) for scorer in self.scorers]
        weights = log_weights(texts, scored)
        if particles:
            weights = weights - particles.spent
        by_name = {scorer.name: scores.tolist() for scorer, scores in scored}

        candidates = []
        for row, (text, weight) in enumerate(zip(texts, weights.tolist(), strict=True)):
            scores = {name: of_rows[row] for name, of_rows in by_name.items()}
            candidates.append(_candidate(text, scores, weight))
        return [candidates[row : row + batch.copies] for row in range(0, batch.rows, batch.copies)]
