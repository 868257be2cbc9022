"""From goals and settings to branches that the decoding loop takes for the LM's own."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from steerlet.errors import UserError
from steerlet.generation.steering.appetite import Appetite
from steerlet.generation.steering.budget import Budget
from steerlet.generation.steering.goals import Bags, Targets
from steerlet.generation.steering.plain import PlainRows
from steerlet.generation.steering.pplm import PplmBranches
from steerlet.generation.steering.settings import Pplm
from steerlet.generation.steering.weighted import WeightedHeads, WeightedWords
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.paths import Branches, Prefill, SteerableCache
from steerlet.lm.tokens import Ids


@dataclass(frozen=True)
class Steerer:
    lm: FrozenLM
    bags: Bags
    targets: Targets
    method: Literal["pplm", "weighted"]
    settings: Pplm
    strength: float
    temperature: float

    def __post_init__(self) -> None:
        if self.method == "pplm" and not self.lm.has_keys_and_values:
            raise UserError(
                f"PPLM steers through a cache of keys and values, and {self.lm.name} has none. Add --method weighted, "
                "which steers any LM by word lists and heads."
            )

    @property
    def copies_cache(self) -> bool:
        return self.method == "pplm" or bool(self.targets.members)

    def __call__(self, contexts: list[Ids], added: Tensor | None = None) -> "SteeredTrunk":
        return SteeredTrunk(self, contexts, self.lm.prefill(contexts, added))

    def wants(self, rows: int) -> tuple[Appetite, Budget]:
        strength = self.strength if self.settings.stepsize is None else None
        return Appetite(self.bags, strength, rows, self.lm.device), Budget(self.strength, rows, self.lm.device)

    def steer(self, cache: SteerableCache) -> Branches:
        plain, (appetite, budget) = PlainRows(cache), self.wants(len(cache.lengths))
        if self.method == "weighted":
            return WeightedHeads(plain, appetite, self.targets, budget)
        embeddings = self.lm.expected_embedding if self.targets.members and not self.settings.tries_tokens else None
        return PplmBranches(plain, embeddings, appetite, self.targets, budget, self.settings, self.temperature)


@dataclass(frozen=True)
class SteeredTrunk:
    steerer: Steerer
    contexts: list[Ids]
    prefill: Prefill

    def branch(self, copies: int, new_tokens: int) -> Branches:
        if self.steerer.copies_cache:
            return self.prefill.steered(copies, new_tokens, self.steerer.steer)
        return WeightedWords(self.prefill.branch(copies, new_tokens), *self.steerer.wants(len(self.contexts) * copies))
