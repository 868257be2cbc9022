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
from steerlet.lm.paths import Branches, Prefill
from steerlet.lm.tokens import Ids
from steerlet.lm.tuned import TunedPrefill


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
        if self.copies_cache and not self.lm.is_tuned:
            raise UserError(
                f"this steering needs a GPT-2 or Llama-style LM, and {self.lm.name} is neither. On any LM, word lists "
                "work with --method weighted, and any guide can rank with --strength 0 --candidates 10."
            )

    @property
    def copies_cache(self) -> bool:
        return self.method == "pplm" or bool(self.targets.members)

    def __call__(self, contexts: list[Ids], added: Tensor | None = None) -> "SteeredTrunk":
        return SteeredTrunk(self, contexts, self.lm.prefill(contexts, added))


@dataclass(frozen=True)
class SteeredTrunk:
    steerer: Steerer
    contexts: list[Ids]
    prefill: Prefill

    def branch(self, copies: int, new_tokens: int) -> Branches:
        s, rows = self.steerer, (len(self.contexts) * copies, self.steerer.lm.device)
        is_fixed = s.settings.stepsize is not None
        appetite, budget = Appetite(s.bags, None if is_fixed else s.strength, *rows), Budget(s.strength, *rows)
        if not s.copies_cache:
            return WeightedWords(self.prefill.branch(copies, new_tokens), appetite, budget)
        assert isinstance(self.prefill, TunedPrefill)
        plain = PlainRows(self.prefill, copies, new_tokens)
        if s.method == "weighted":
            return WeightedHeads(plain, appetite, s.targets, budget)
        embeddings = s.lm.expected_embedding if s.targets.members and not s.settings.tries_tokens else None
        return PplmBranches(plain, embeddings, appetite, s.targets, budget, s.settings, s.temperature)
