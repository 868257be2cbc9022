"""The word lists' loss, damped for each row against repetition.

A list's loss is never satisfied: left alone, it spends every token's budget, and the text becomes a chant of its
easiest word. So a word that a row has written leaves that row's list, and the list rests for some tokens after each of
its words. Lists that are steered away from never rest.

A word of several tokens stands for its first token until a row has begun it, and then for its next one. Where it is
steered away from, only the token that would complete it counts.
"""

import torch
from torch import Tensor

from steerlet.guides.pplm.goals import Bag, Bags

# At strength 1 a list is silent for this many tokens after one of its words, and takes as many again to recover.
_RESTING_TOKENS = 4


class _Progress:
    """Each row's way through one list. `matched` [rows, words] counts the tokens of each word that a row ends with."""

    def __init__(self, bag: Bag, recovery: float, rows: int, device: torch.device) -> None:
        self.bag, self.recovery = bag, recovery * bag.weight if bag.weight > 0 else 0
        self.used = torch.zeros(rows, len(bag.ids), dtype=torch.bool, device=device)
        self.matched, self.credit = self.used.long(), torch.ones(rows, device=device)

    @property
    def next_tokens(self) -> Tensor:
        return self.bag.ids.T.gather(0, self.matched)

    @property
    def is_within_a_word(self) -> Tensor:
        return self.matched.any(1) & (self.bag.weight > 0)

    @property
    def counts(self) -> Tensor:
        """[rows, words]: whose next token the loss holds."""
        if self.bag.weight < 0:
            return self.matched == self.bag.lengths - 1
        return torch.where(self.is_within_a_word[:, None], self.matched > 0, ~self.used)

    @property
    def want(self) -> Tensor:
        return self.credit.clamp(min=0).masked_fill(self.is_within_a_word, 1)

    def step(self, tokens: Tensor) -> None:
        goes_on, begins = (
            (tokens[:, None] == self.next_tokens) & (self.matched > 0),
            tokens[:, None] == self.bag.ids[:, 0],
        )
        may_begin = ~self.used & (self.credit > 0)[:, None]
        matched = torch.where(goes_on, self.matched + 1, (begins & (may_begin | (self.bag.lengths == 1))).long())
        written = matched == self.bag.lengths
        self.matched = matched.masked_fill(written, 0)
        if self.recovery:
            self.matched *= ~(written & ~self.used).any(1, keepdim=True)
            self.used |= written
            self.used &= ~self.used.all(1, keepdim=True)  # A list that has run out starts again.
            self.credit.add_(self.recovery).clamp_(max=1).masked_fill_(written.any(1), -1)

    def select(self, rows: Tensor) -> None:
        self.used, self.matched, self.credit = self.used[rows], self.matched[rows], self.credit[rows]

    def on_tokens(self, like: Tensor) -> Tensor:
        """[rows, vocabulary]: 1 for each token that counts."""
        return torch.zeros_like(like).scatter_reduce_(1, self.next_tokens, self.counts.to(like.dtype), "amax")

    def loss(self, log_p: Tensor) -> Tensor:
        """−log Σ p(w) over the list's words, or for a negative weight over all the others."""
        if self.bag.weight < 0:
            return self.bag.weight * log_p.masked_fill(self.on_tokens(log_p) > 0, -torch.inf).logsumexp(-1)
        own = log_p.gather(1, self.next_tokens).masked_fill(~self.counts, -torch.inf)
        return -self.bag.weight * self.want * own.logsumexp(-1)


class Damping:
    """With no strength it is the authors' loss, which is never damped."""

    def __init__(self, bags: Bags, strength: float | None, rows: int, device: torch.device) -> None:
        self.members = [_Progress(bag, (strength or 0) / _RESTING_TOKENS, rows, device) for bag in bags.members]

    def step(self, tokens: Tensor) -> None:
        for member in self.members:
            member.step(tokens)

    def select(self, rows: Tensor) -> None:
        for member in self.members:
            member.select(rows)

    @property
    def need(self) -> Tensor | float:
        """From 0 to 1, for each row: the weight that is left to its least damped list."""
        return torch.stack([member.want for member in self.members]).amax(0) if self.members else 0.0

    def loss(self, log_p: Tensor) -> Tensor:
        return torch.stack([member.loss(log_p) for member in self.members]).sum(0)

    def raised(self, plain: Tensor) -> Tensor:
        """Weighted decoding's reward for each token."""
        return sum((x.bag.weight * x.want[:, None] * x.on_tokens(plain) for x in self.members), torch.zeros_like(plain))

    def finishing(self, plain: Tensor) -> Tensor | int:
        """1 for each token that goes on with a word that its row has begun."""
        longer = (member for member in self.members if member.bag.ids.shape[1] > 1)
        return sum(member.is_within_a_word[:, None] * member.on_tokens(plain) for member in longer)
