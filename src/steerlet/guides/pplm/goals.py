"""What steering aims at: classes of heads, and word lists. A negative weight steers away.

Each scores finished candidates, for ranking. The loss of word lists is in damping.py.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from steerlet.console import notice
from steerlet.data.words import WordList
from steerlet.errors import UserError
from steerlet.generation.contract import Preferences
from steerlet.generation.rollouts import Rollouts
from steerlet.guides.pplm.head import Attribute
from steerlet.guides.pplm.pooling import pooled_prefixes, pooled_texts
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.tokens import Ids, Tokens


@dataclass(frozen=True)
class Bag:
    listed: WordList
    ids: Tensor
    weight: float

    @classmethod
    def of(cls, listed: WordList, weight: float, lm: FrozenLM, can_rank: bool) -> "Bag":
        """Each word is encoded as it is after another word, with its leading space."""
        lead, *encoded = lm.tokens.encode(["the", *(f"the {word}" for word in listed.words)])
        unknown = lm.tokens.tokenizer.unk_token_id
        usable = {
            word: ids[-1]
            for word, ids in zip(listed.words, encoded, strict=True)
            if ids[:-1] == lead and ids[-1] != unknown
        }
        if not usable and not can_rank:
            raise UserError(
                f"no word of the list {listed.name!r} is a single token of {lm.name}, so it cannot steer. Add short, "
                "common words, or rank by it with --candidates 10."
            )
        if longer := [word for word in listed.words if word not in usable]:
            notice(
                f"Only single tokens are steered. That leaves {len(longer)} of the {len(listed.words)} words of the "
                f"list {listed.name!r} to ranking alone: {', '.join(longer[:8])}{', …' if len(longer) > 8 else '.'}"
            )
        return cls(listed, torch.tensor(sorted(set(usable.values())), dtype=torch.long, device=lm.device), weight)


@dataclass(frozen=True)
class Bags:
    members: Sequence[Bag]
    preferences: Preferences = field(default_factory=Preferences)
    name = "words"

    @property
    def fingerprint(self) -> list[tuple[str, ...]]:
        return [bag.listed.words for bag in self.members]

    @property
    def steering(self) -> "Bags":
        """The others hold only phrases and long words, and so only rank."""
        return Bags([bag for bag in self.members if len(bag.ids)])

    def weigh(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        """log(1 + the number of different words used), so that repeating one earns nothing."""

        def score(text: str) -> float:
            return sum(b.weight * math.log1p(len(set(b.listed.pattern.findall(text.lower())))) for b in self.members)

        return torch.tensor(
            [
                [score(tokens.decode(ids, prompt)) for ids in group]
                for prompt, group in zip(prompts, continuations, strict=True)
            ]
        )


@dataclass(frozen=True)
class Target:
    attribute: Attribute
    label: int
    weight: float

    def log_likelihood(self, features: Tensor) -> Tensor:
        """Of the class, or for a negative weight of all the others."""
        log_p = self.attribute.head(features).log_softmax(-1)
        if self.weight >= 0:
            return log_p[..., self.label]
        return torch.cat([log_p[..., : self.label], log_p[..., self.label + 1 :]], dim=-1).logsumexp(-1)

    def score(self, features: Tensor) -> Tensor:
        """With its weight, on the CPU: that log-likelihood, or the reward of a head that learned from pairs."""
        if self.attribute.spec.pairs:
            return (self.weight if self.label else -self.weight) * self.attribute.head(features).diff()[..., 0].cpu()
        return abs(self.weight) * self.log_likelihood(features).cpu()


@dataclass(frozen=True)
class Targets:
    members: Sequence[Target]
    preferences: Preferences = field(default_factory=Preferences)
    name = "attribute"

    @property
    def fingerprint(self) -> list[Any]:
        """Each head's, and its LM's."""
        return [[target.attribute.fingerprint, target.attribute.spec.fingerprint] for target in self.members]

    def loss(self, features: Tensor) -> Tensor:
        """Cross-entropy to each target class, or to all the others."""
        return -torch.stack([abs(target.weight) * target.log_likelihood(features) for target in self.members]).sum(0)

    def weigh(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        """pooling.py says what each head reads."""
        total, features = torch.zeros(()), {}
        for target in self.members:
            head = target.attribute
            if (key := (head.spec.fingerprint["weights"], head.spec.context)) not in features:
                features[key] = pooled_texts(head, tokens, prompts, continuations)
            total = total + target.score(features[key])
        return total.view(len(prompts), -1)

    def weigh_prefixes(self, rollouts: Rollouts) -> Tensor:
        return torch.stack([x.score(pooled_prefixes(rollouts, x.attribute)) for x in self.members]).sum(0)
