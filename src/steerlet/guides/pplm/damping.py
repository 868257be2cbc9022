"""The word lists' loss, damped for each row against repetition.

A list's loss is never satisfied: left alone, it spends every token's budget, and the text becomes a chant of its
easiest word. So a word that a row has written leaves that row's list, and the list rests for some tokens after each of
its words. Lists that are steered away from never rest.
"""

import torch
from torch import Tensor

from steerlet.guides.pplm.goals import Bag, Bags

# At strength 1 a list is silent for this many tokens after one of its words, and takes as many again to recover.
_RESTING_TOKENS = 4


class Damping:
    """With no strength it is the authors' loss, which is never damped."""

    def __init__(self, bags: Bags, strength: float | None, rows: int, device: torch.device) -> None:
        self.members, self.recovery = bags.members, (strength or 0) / _RESTING_TOKENS
        self.used = [torch.zeros(rows, len(bag.ids), dtype=torch.bool, device=device) for bag in self.members]
        self.credits = [torch.ones(rows, device=device) for _ in self.members]

    def step(self, tokens: Tensor) -> None:
        for bag, used, credit in zip(self.members, self.used, self.credits, strict=True):
            if bag.weight > 0 and self.recovery:
                written = tokens[:, None] == bag.ids
                used |= written
                used &= ~used.all(1, keepdim=True)  # A list that has run out starts again.
                credit.add_(self.recovery * bag.weight).clamp_(max=1).masked_fill_(written.any(1), -1)

    def select(self, rows: Tensor) -> None:
        self.used, self.credits = [used[rows] for used in self.used], [credit[rows] for credit in self.credits]

    def _wants(self) -> list[tuple[Bag, Tensor, Tensor]]:
        return list(zip(self.members, self.used, (credit.clamp(min=0) for credit in self.credits), strict=True))

    @property
    def need(self) -> Tensor | float:
        """From 0 to 1, for each row: the weight that is left to its least damped list."""
        return torch.stack(self.credits).amax(0).clamp(min=0) if self.members else 0.0

    def loss(self, log_p: Tensor) -> Tensor:
        """−log Σ p(w) over a list's words, or for a negative weight over all the others."""
        losses = [
            -bag.weight * want * log_p.index_select(1, bag.ids).masked_fill(used, -torch.inf).logsumexp(-1)
            if bag.weight > 0
            else bag.weight * log_p.index_fill(1, bag.ids, -torch.inf).logsumexp(-1)
            for bag, used, want in self._wants()
        ]
        return torch.stack(losses).sum(0)

    def raised(self, plain: Tensor) -> Tensor:
        """Weighted decoding's reward for each token."""
        reward = torch.zeros_like(plain)
        for bag, used, want in self._wants():
            reward[:, bag.ids] += bag.weight * want[:, None] * ~used
        return reward
