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


def _padded(ids: Ids, length: int) -> Ids:
    """The ids, with their last one repeated up to that length."""
    return ids + ids[-1:] * (length - len(ids))


@dataclass(frozen=True)
class Rollouts:
    """Equally many replies to each of some prompts, which are to be scored. T is the length of the longest.

    Attributes:
        texts: [prompts][copies]: each continuation up to its end, as a scorer is given it.
        tokens: [prompts, copies, T]. A text's last token fills the rest of its row.
        known: What scorers have worked out and may share, by a name of their choice.
    """

    batch: Batch
    texts: list[list[Ids]]
    tokens: Tensor
    known: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, lm: FrozenLM, prompts: Sequence[Prompt], groups: Sequence[Sequence[Reply]]) -> Self:
        """The rollouts of a group of replies for each prompt."""
        longest = 0
        for group in groups:
            longest = max(longest, *(len(reply.ids) for reply in group))
        texts = []
        rows = []
        for group in groups:
            texts.append([Text.of(reply.ids, lm).shown for reply in group])
            rows.append([_padded(reply.ids, longest) for reply in group])
        contexts = [group[0].context for group in groups]
        no_keys = [[()] * len(group) for group in groups]  # Nothing is drawn, but a batch counts its copies by them.
        batch = Batch(lm, contexts, no_keys, longest, prompts)
        return cls(batch, texts, torch.tensor(rows, device=lm.device))

    @cached_property
    def states(self) -> Tensor:
        """The plain LM's last hidden state before each token and after the last, [prompts, copies, T + 1, width]."""
        batch = self.batch
        by_row = {}
        with batch.lm.running():
            context_states = batch.prefill().states()  # [prompts, longest context, width]
            for row, reply_states, _ in batch.prefill().teacher_force(self.tokens):
                prompt = row // batch.copies
                first_state = context_states[prompt, len(batch.contexts[prompt]) - 1]
                by_row[row] = torch.cat([first_state[None], reply_states]).float()
        states = torch.stack([by_row[row] for row in range(batch.rows)])
        return states.unflatten(0, self.tokens.shape[:2])

    @property
    def prompts(self) -> list[Ids]:
        """The prompts' ids, as a scorer is given them."""
        return [prompt.for_scorers for prompt in self.batch.prompts]

    @property
    def is_written(self) -> Tensor:
        """Whether each token is part of its text and no padding, [prompts, copies, T]. A stop token is part of it."""
        device = self.tokens.device
        lengths = torch.tensor([list(map(len, group)) for group in self.texts], device=device)  # [prompts, copies]
        return torch.arange(self.tokens.shape[2], device=device) < lengths[..., None]

    def final_scores(self, scorer: Weighted) -> Tensor:
        """The score of each whole text, [prompts, copies], in fp64 on the CPU."""
        return scorer.scores(self.batch.lm.tokens, self.prompts, self.texts)

    def prefix_scores(self, scorer: Weighted) -> Tensor:
        """The score after each token, [prompts, copies, T], in fp64 on the CPU. It stays as it is past a text's end."""
        if has(scorer.guide, "weigh_prefixes"):
            scores = scorer.guide.weigh_prefixes(self)
            if scores is not None:
                return scores.double().cpu()

        # The scorer has no quicker way, so it is given each prefix as a text.
        ends = range(1, self.tokens.shape[2] + 1)
        groups = []
        for group in self.texts:
            prefixes = []
            for ids in group:
                prefixes += [ids[:end] for end in ends]
            groups.append(prefixes)
        return scorer.scores(self.batch.lm.tokens, self.prompts, groups).view(self.tokens.shape)
