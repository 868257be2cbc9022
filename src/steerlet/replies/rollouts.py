"""Replies to prompts, as a reward is given them, and what scorers make of their prefixes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from steerlet.generation.contract import Batch, Weighted, has
from steerlet.generation.pool import Text
from steerlet.generation.prompts import Prompt
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply
from steerlet.tokenization.tokens import Ids


@dataclass(frozen=True)
class Rollouts:
    """Each tensor starts with [prompts, copies].

    Attributes:
        texts: Each continuation up to its end, as a scorer is given it.
        tokens: [T]. A text's last token fills the rest of its row.
        known: What scorers have worked out and may share, by a name of their choice.
    """

    batch: Batch
    texts: list[list[Ids]]
    tokens: Tensor
    known: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, lm: FrozenLM, prompts: Sequence[Prompt], groups: Sequence[Sequence[Reply]]) -> Self:
        """From equally many replies to each prompt."""
        longest = max(len(reply.ids) for group in groups for reply in group)
        texts = []
        rows = []
        for group in groups:
            texts.append([Text.of(reply.ids, lm).shown for reply in group])
            rows.append([reply.ids + reply.ids[-1:] * (longest - len(reply.ids)) for reply in group])
        contexts = [group[0].context for group in groups]
        no_keys = [[()] * len(group) for group in groups]
        return cls(Batch(lm, contexts, no_keys, longest, prompts), texts, torch.tensor(rows, device=lm.device))

    @cached_property
    def states(self) -> Tensor:
        """[T + 1, width]: the plain LM's last hidden state before each token, and the one after the last."""
        batch = self.batch
        rows = {}
        with batch.lm.running():
            of_contexts = batch.prefill().states()
            for row, states, _ in batch.prefill().teacher_force(self.tokens):
                context = row // batch.copies
                first = of_contexts[context, len(batch.contexts[context]) - 1]
                rows[row] = torch.cat([first[None], states]).float()
        return torch.stack([rows[row] for row in range(batch.rows)]).unflatten(0, self.tokens.shape[:2])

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
