"""Weighted decoding: the attribute's tokens are raised in the output distribution, with no gradient.

A word list raises its words, at no cost and on any LM. A head scores the text as each of the likeliest tokens would
leave it, which takes one more pass.
"""

from torch import Tensor

from steerlet.generation.steering.appetite import Appetite
from steerlet.generation.steering.budget import Budget
from steerlet.generation.steering.goals import Targets
from steerlet.generation.steering.plain import PlainRows
from steerlet.lm.paths import Branches

# The most nats by which a listed word is raised, and the most that a head's gains are multiplied by.
_MOST_TILT = 12.0


class WeightedWords:
    def __init__(self, branches: Branches, appetite: Appetite, budget: Budget) -> None:
        self.branches, self.appetite, self.budget = branches, appetite, budget

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.branches.step(tokens, added)
        self.appetite.step(tokens)

    def select(self, rows: Tensor) -> None:
        for part in (self.branches, self.appetite, self.budget):
            part.select(rows)

    def logits(self) -> Tensor:
        plain = self.branches.logits().log_softmax(-1)
        return self.budget.spend(plain, self.appetite.raised(plain), _MOST_TILT)[0]


class WeightedHeads:
    def __init__(self, rows: PlainRows, appetite: Appetite, targets: Targets, budget: Budget) -> None:
        self.rows, self.appetite, self.targets, self.budget = rows, appetite, targets, budget

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.rows.step(tokens, added)
        self.appetite.step(tokens)

    def select(self, rows: Tensor) -> None:
        for part in (self.rows, self.appetite, self.budget):
            part.select(rows)

    def logits(self) -> Tensor:
        plain = self.rows.advance()
        reward = self.appetite.raised(plain) + self.rows.gains(plain, self.targets.loss)
        return self.budget.spend(plain, reward, _MOST_TILT)[0]
