"""Generation with a residual LM: two LMs read the same tokens, and their logits add."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from steerlet.lm.frozen import FrozenLM
from steerlet.lm.paths import Branches, Trunk
from steerlet.lm.tokens import Ids


@dataclass(frozen=True)
class _Summed:
    first: Branches
    second: Branches

    def logits(self) -> Tensor:
        return self.first.logits().add_(self.second.logits())

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.first.step(tokens, added)
        self.second.step(tokens)

    def select(self, rows: Tensor) -> None:
        self.first.select(rows)
        self.second.select(rows)


@dataclass(frozen=True)
class _SummedTrunk:
    first: Trunk
    second: Trunk

    def branch(self, copies: int, new_tokens: int) -> Branches:
        return _Summed(self.first.branch(copies, new_tokens), self.second.branch(copies, new_tokens))


@dataclass(frozen=True)
class WithResidual:
    start: Callable[[list[Ids], Tensor | None], Trunk]
    second: FrozenLM

    def __call__(self, contexts: list[Ids], added: Tensor | None = None) -> Trunk:
        return _SummedTrunk(self.start(contexts, added), self.second.prefill(contexts))
