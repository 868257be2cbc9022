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
    """Each row's way through one list.

    Attributes:
        used: [rows, words]: whether the row has written the word since the list last started again.
        matched: [rows, words]: how many of the word's tokens the row ends with.
        credit: [rows]: −1 after one of the list's words. It then gains `recovery` at each token, up to 1.
    """

    def __init__(self, bag: Bag, recovery: float, rows: int, device: torch.device) -> None:
        self.bag = bag
        self.recovery = recovery * bag.weight if bag.weight > 0 else 0
        self.used = torch.zeros(rows, len(bag.ids), dtype=torch.bool, device=device)
        self.matched = torch.zeros_like(self.used, dtype=torch.long)
        self.credit = torch.ones(rows, device=device)

    @property
    def next_tokens(self) -> Tensor:
        """[rows, words]: the token that would begin each word, or go on with it."""
        return self.bag.ids.T.gather(0, self.matched)

    @property
    def is_within_a_word(self) -> Tensor:
        """[rows]: whether the row has begun a word that it is steered toward."""
        return self.matched.any(1) & (self.bag.weight > 0)

    @property
    def is_active(self) -> Tensor:
        """[rows, words]: whether the loss holds the word's next token."""
        if self.bag.weight < 0:
            return self.matched == self.bag.lengths - 1
        return torch.where(self.is_within_a_word[:, None], self.matched > 0, ~self.used)

    @property
    def need(self) -> Tensor:
        """[rows]: the share of the list's weight that damping leaves. Within a word, that is all of it."""
        return self.credit.clamp(min=0).masked_fill(self.is_within_a_word, 1)

    def step(self, tokens: Tensor) -> None:
        """Follow each row's newest token. The masks are [rows, words]."""
        goes_on = (tokens[:, None] == self.next_tokens) & (self.matched > 0)
        is_first_token = tokens[:, None] == self.bag.ids[:, 0]
        is_wanted = ~self.used & (self.credit > 0)[:, None]
        # A longer word's first token also begins other words, so it is followed only while that word is wanted.
        begins = is_first_token & (is_wanted | (self.bag.lengths == 1))
        matched = torch.where(goes_on, self.matched + 1, begins.long())
        is_complete = matched == self.bag.lengths
        self.matched = matched.masked_fill(is_complete, 0)
        if self.recovery:
            self._rest_after(is_complete)

    def _rest_after(self, is_complete: Tensor) -> None:
        has_new_word = (is_complete & ~self.used).any(1, keepdim=True)
        self.matched.masked_fill_(has_new_word, 0)  # The row drops the longer words that begin with the new one.
        self.used |= is_complete
        has_run_out = self.used.all(1, keepdim=True)
        self.used.masked_fill_(has_run_out, False)  # Such a list starts again.
        self.credit.add_(self.recovery).clamp_(max=1)
        self.credit.masked_fill_(is_complete.any(1), -1)

    def select(self, rows: Tensor) -> None:
        self.used = self.used[rows]
        self.matched = self.matched[rows]
        self.credit = self.credit[rows]

    def active_tokens(self, like: Tensor) -> Tensor:
        """[rows, vocabulary]: 1 for each token that the loss holds, and 0 for the others."""
        return torch.zeros_like(like).scatter_reduce_(1, self.next_tokens, self.is_active.to(like.dtype), "amax")

    def loss(self, log_p: Tensor) -> Tensor:
        """[rows]: −|weight| · log Σ p(w), PPLM's loss for a bag of words (Dathathri et al., 2020).

        The sum is over the list's words, or for a negative weight over all the other tokens.
        """
        if self.bag.weight < 0:
            log_p_of_others = log_p.masked_fill(self.active_tokens(log_p) > 0, -torch.inf)
            return self.bag.weight * log_p_of_others.logsumexp(-1)
        log_p_of_words = log_p.gather(1, self.next_tokens).masked_fill(~self.is_active, -torch.inf)
        return -self.bag.weight * self.need * log_p_of_words.logsumexp(-1)


class Damping:
    """The loss of all the word lists. With no `strength` it is the authors' loss, which is never damped."""

    def __init__(self, bags: Bags, strength: float | None, rows: int, device: torch.device) -> None:
        recovery = 0.0 if strength is None else strength / _RESTING_TOKENS
        self.members = [_Progress(bag, recovery, rows, device) for bag in bags.members]

    def step(self, tokens: Tensor) -> None:
        for member in self.members:
            member.step(tokens)

    def select(self, rows: Tensor) -> None:
        for member in self.members:
            member.select(rows)

    @property
    def need(self) -> Tensor | float:
        """From 0 to 1, for each row: the weight that is left to its least damped list."""
        if not self.members:
            return 0.0
        return torch.stack([member.need for member in self.members]).amax(0)

    def loss(self, log_p: Tensor) -> Tensor:
        """[rows]: the sum of the lists' losses."""
        return torch.stack([member.loss(log_p) for member in self.members]).sum(0)

    def raised(self, plain: Tensor) -> Tensor:
        """[rows, vocabulary]: weighted decoding's reward for each token."""
        reward = torch.zeros_like(plain)
        for member in self.members:
            reward += member.bag.weight * member.need[:, None] * member.active_tokens(plain)
        return reward

    def finishing(self, plain: Tensor) -> Tensor | int:
        """[rows, vocabulary]: 1 for each token that goes on with a begun word. With no long words, it is just 0."""
        finishing: Tensor | int = 0
        for member in self.members:
            if member.bag.ids.shape[1] > 1:
                finishing = finishing + member.active_tokens(plain).masked_fill_(~member.is_within_a_word[:, None], 0)
        return finishing
