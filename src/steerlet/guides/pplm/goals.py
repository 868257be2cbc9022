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
from steerlet.guides.pplm.head import Attribute
from steerlet.guides.pplm.pooling import pooled_prefixes, pooled_texts
from steerlet.lm.frozen import FrozenLM
from steerlet.replies.rollouts import Rollouts
from steerlet.tokenization.tokens import Ids, Tokens

_MOST_TOKENS_OF_A_WORD = 24


@dataclass(frozen=True)
class Bag:
    """`ids` [words, longest] are the words that can be steered, each filled up with its last token."""

    listed: WordList
    weight: float
    ids: Tensor = field(default_factory=lambda: torch.zeros(0, 1, dtype=torch.long))
    lengths: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))

    @classmethod
    def of(cls, listed: WordList, weight: float, lm: FrozenLM, can_rank: bool, single_tokens: bool) -> "Bag":
        unknown, most = lm.tokens.tokenizer.unk_token_id, 1 if single_tokens else _MOST_TOKENS_OF_A_WORD
        encoded = ((word, tuple(lm.tokens.word(word))) for word in listed.composed)
        usable = {word: ids for word, ids in encoded if 0 < len(ids) <= most and unknown not in ids}
        kind = "a single token" if single_tokens else f"spelled in {most} tokens or fewer"
        if not usable and not can_rank:
            raise UserError(
                f"no word of the list {listed.name!r} is {kind} of {lm.name}, so it cannot steer. Add short, "
                f"common words{', or --long_words steer' * single_tokens}, or rank by it with --candidates 10."
            )
        if others := [word for word in listed.composed if word not in usable]:
            notice(
                f"A word is steered only if it is {kind}. That leaves {len(others)} of the {len(listed.words)} words "
                f"of the list {listed.name!r} to ranking alone: {', '.join(others[:8])}{', …' if others[8:] else '.'}"
            )
        if not (spellings := sorted(set(usable.values()))):
            return cls(listed, weight)
        lengths = list(map(len, spellings))
        filled = [ids + ids[-1:] * (max(lengths) - len(ids)) for ids in spellings]
        return cls(listed, weight, torch.tensor(filled, device=lm.device), torch.tensor(lengths, device=lm.device))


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
        """The others hold no word that can be steered, and so only rank."""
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
