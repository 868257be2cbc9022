"""The frozen LM's continuations of prompts, with the states behind each token, and what scorers make of them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steerlet.generation.contract import Batch, Start, Weighted, Wrapper, has, unguided
from steerlet.generation.loop import decode
from steerlet.generation.pool import Text
from steerlet.keys import uniforms
from steerlet.lm.decoding import DecodeState
from steerlet.lm.sampling import spread_draws
from steerlet.models.settings import Sampling
from steerlet.tokenization.tokens import Ids

_ALTERNATIVES = 32


@dataclass(frozen=True)
class Rollouts:
    """Each tensor starts with [prompts, copies].

    Attributes:
        texts: Each continuation up to its end, as a scorer is given it.
        tokens: [T]. Rows go on past their end.
        states: [T + 1, width]: the last hidden state that each token was drawn from, and the one after the last.
        alternatives: [T, count]: other draws from the LM in each token's place.
        surprisals: [T, count]: their −log p.
        known: What scorers have worked out and may share, by a name of their choice.
    """

    batch: Batch
    texts: list[list[Ids]]
    tokens: Tensor
    states: Tensor
    alternatives: Tensor
    surprisals: Tensor
    known: dict[Any, Any] = field(default_factory=dict)

    @property
    def prompts(self) -> list[Ids]:
        """As a scorer is given them."""
        return [prompt.for_scorers for prompt in self.batch.prompts]

    @property
    def is_written(self) -> Tensor:
        """[T]: whether a token is part of its text. The one that ends it is."""
        lengths = torch.tensor([[len(ids) for ids in group] for group in self.texts], device=self.tokens.device)
        return torch.arange(self.tokens.shape[2], device=lengths.device) < lengths[..., None]

    def final_scores(self, scorer: Weighted) -> Tensor:
        return scorer.scores(self.batch.lm.tokens, self.prompts, self.texts)

    def prefix_scores(self, scorer: Weighted) -> Tensor:
        """[T]: the score after each token, in fp64 on the CPU. It stays as it is past a text's end."""
        if has(scorer.guide, "weigh_prefixes") and (scores := scorer.guide.weigh_prefixes(self)) is not None:
            return scores.double().cpu()
        ends = range(1, self.tokens.shape[2] + 1)
        cut = [[ids[:end] for ids in group for end in ends] for group in self.texts]
        return scorer.scores(self.batch.lm.tokens, self.prompts, cut).view(self.tokens.shape)


def _alternatives(logits: Tensor, randomness: Tensor) -> tuple[Tensor, Tensor]:
    p = logits.softmax(-1)
    drawn = spread_draws(p, randomness, _ALTERNATIVES)
    return drawn, -p.gather(1, drawn).log()


class _RecordingState(Wrapper):
    def __init__(self, inner: DecodeState, untokenizable_ids: Tensor, randomness: Tensor) -> None:
        super().__init__(inner)
        self.untokenizable_ids, self.randomness = untokenizable_ids, randomness
        self.states: list[Tensor] = []
        self.alternatives: list[Tensor] = []
        self.surprisals: list[Tensor] = []

    def logits(self) -> Tensor:
        logits = self.inner.logits().index_fill_(1, self.untokenizable_ids, -torch.inf)
        drawn, surprisals = _alternatives(logits, self.randomness[:, len(self.states)])
        self.alternatives.append(drawn)
        self.surprisals.append(surprisals)
        self.states.append(self.inner.hidden().to(torch.float32, copy=True))
        return logits


def _randomness(batch: Batch) -> Tensor:
    found = [uniforms((*key, "alternatives"), batch.new_tokens) for row in batch.keys for key in row]
    return torch.from_numpy(np.stack(found)).to(batch.lm.device)


def _rollouts(batch: Batch, tokens: Tensor, *parts: Tensor) -> Rollouts:
    texts = [[Text.of(ids, batch.lm).shown for ids in group] for group in tokens.tolist()]
    return Rollouts(batch, texts, tokens, *(part.unflatten(0, tokens.shape[:2]) for part in parts))


def roll_out(batch: Batch, start: Start = unguided) -> Rollouts:
    """Sample from the whole of the distribution, as p · exp r is defined by it."""
    with batch.lm.running():
        noting = _RecordingState(start(batch), batch.lm.untokenizable_ids, _randomness(batch))
        tokens = decode(batch, Sampling(), lambda _: noting)
        noting.step(tokens[..., -1].flatten())
        steps = ([*noting.states, noting.hidden().float()], noting.alternatives, noting.surprisals)
    return _rollouts(batch, tokens, *(torch.stack(part, 1) for part in steps))


def read_rollouts(batch: Batch, texts: list[list[Ids]]) -> Rollouts:
    """Those that a server sampled. The LM reads each in one pass, for its states."""
    lm, randomness, rows = batch.lm, _randomness(batch), {}
    tokens = torch.tensor(texts, device=lm.device)
    with lm.running():
        firsts = torch.stack(
            [row[len(ids) - 1] for row, ids in zip(batch.prefill().states(), batch.contexts, strict=True)]
        )
        for row, states, logits in batch.prefill().teacher_force(tokens):
            others = _alternatives(logits.index_fill_(1, lm.untokenizable_ids, -torch.inf), randomness[row])
            rows[row] = (torch.cat([firsts[row // batch.copies, None], states]).float(), *others)
    return _rollouts(batch, tokens, *map(torch.stack, zip(*(rows[row] for row in range(batch.rows)), strict=True)))
