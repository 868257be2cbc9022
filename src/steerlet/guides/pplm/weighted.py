"""Weighted decoding: the attribute's tokens are raised in the output distribution, with no gradient.

A word list raises its words, at no cost and on any LM. A head scores the text as each of the likeliest tokens would
leave it, which takes one more pass.
"""

from torch import Tensor

from steerlet.generation.contract import Wrapper
from steerlet.guides.pplm.budget import KlBudget
from steerlet.guides.pplm.damping import Damping
from steerlet.guides.pplm.goals import Targets
from steerlet.guides.pplm.plain import PlainRows
from steerlet.lm.decoding import DecodeState

# The most nats by which a listed word is raised, and the most that a head's gains are multiplied by.
_MOST_TILT = 12.0


class WeightedWords(Wrapper):
    """The `DecodeState` for word lists alone: q ∝ p₀ · exp(λ · reward), with as large a λ as the budget allows."""

    def __init__(self, inner: DecodeState, damping: Damping, budget: KlBudget) -> None:
        super().__init__(inner)
        self.damping = damping
        self.budget = budget

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.inner.step(tokens, added)
        self.damping.step(tokens)

    def select(self, rows: Tensor) -> None:
        for part in (self.inner, self.damping, self.budget):
            part.select(rows)

    def logits(self) -> Tensor:
        plain = self.inner.logits().log_softmax(-1)
        return self.budget.spend(plain, self.damping.raised(plain), _MOST_TILT).log_probs


class WeightedHeads:
    """The `DecodeState` for heads, with any word lists. It needs a cache of its own, on which to try tokens."""

    def __init__(self, rows: PlainRows, damping: Damping, targets: Targets, budget: KlBudget) -> None:
        self.rows = rows
        self.damping = damping
        self.targets = targets
        self.budget = budget

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.rows.step(tokens, added)
        self.damping.step(tokens)

    def select(self, rows: Tensor) -> None:
        for part in (self.rows, self.damping, self.budget):
            part.select(rows)

    def logits(self) -> Tensor:
        plain = self.rows.advance()
        reward = self.damping.raised(plain) + self.rows.gains(plain, self.targets.loss)
        return self.budget.spend(plain, reward, _MOST_TILT).log_probs

    def hidden(self) -> Tensor:
        return self.rows.last_state[:, 0]
