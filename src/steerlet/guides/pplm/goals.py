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
from steerlet.guides.pplm.head import PAIR_LABELS, Attribute, reward_of
from steerlet.guides.pplm.pooling import pooled_prefixes, pooled_texts
from steerlet.lm.frozen import FrozenLM
from steerlet.replies.rollouts import Rollouts
from steerlet.tokenization.tokens import Ids, Tokens

_MOST_TOKENS_OF_A_WORD = 24
_WORDS_SHOWN = 8


def _tell_unsteerable(listed: WordList, words: list[str], requirement: str) -> None:
    shown = ", ".join(words[:_WORDS_SHOWN])
    ending = ", …" if len(words) > _WORDS_SHOWN else "."
    notice(
        f"A word is steered only if it is {requirement}. That leaves {len(words)} of the {len(listed.words)} words "
        f"of the list {listed.name!r} to ranking alone: {shown}{ending}"
    )


@dataclass(frozen=True)
class Bag:
    """A word list with its weight: PPLM's "bag of words".

    Attributes:
        ids: [words, longest]: the words that can be steered, each filled up with its last token.
        lengths: [words]: how many tokens each of them has.
    """

    listed: WordList
    weight: float
    ids: Tensor = field(default_factory=lambda: torch.zeros(0, 1, dtype=torch.long))
    lengths: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))

    @classmethod
    def of(cls, listed: WordList, weight: float, lm: FrozenLM, can_rank: bool, single_tokens: bool) -> "Bag":
        """The list in the LM's tokens. One with no word to steer by is refused, unless it `can_rank` candidates."""
        if single_tokens:
            max_tokens = 1
            requirement = "a single token"
        else:
            max_tokens = _MOST_TOKENS_OF_A_WORD
            requirement = f"spelled in {max_tokens} tokens or fewer"
        unknown_token = lm.tokens.tokenizer.unk_token_id
        steerable = {}
        for word in listed.composed:
            ids = tuple(lm.tokens.word(word))
            if 0 < len(ids) <= max_tokens and unknown_token not in ids:
                steerable[word] = ids

        if not steerable and not can_rank:
            other_fix = ", or --long_words steer" if single_tokens else ""
            raise UserError(
                f"no word of the list {listed.name!r} is {requirement} of {lm.name}, so it cannot steer. Add short, "
                f"common words{other_fix}, or rank by it with --candidates 10."
            )
        unsteerable = [word for word in listed.composed if word not in steerable]
        if unsteerable:
            _tell_unsteerable(listed, unsteerable, requirement)
        if not steerable:
            return cls(listed, weight)

        spellings = sorted(set(steerable.values()))
        lengths = [len(ids) for ids in spellings]
        longest = max(lengths)
        filled = [ids + ids[-1:] * (longest - len(ids)) for ids in spellings]
        return cls(listed, weight, torch.tensor(filled, device=lm.device), torch.tensor(lengths, device=lm.device))

    def score(self, text: str) -> float:
        """weight · log(1 + the number of different words used), so that repeating one earns nothing."""
        used = set(self.listed.pattern.findall(text.lower()))
        return self.weight * math.log1p(len(used))


@dataclass(frozen=True)
class Bags:
    """All the word lists of a call, as one scorer."""

    members: Sequence[Bag]
    preferences: Preferences = field(default_factory=Preferences)
    name = "words"

    @property
    def fingerprint(self) -> list[tuple[str, ...]]:
        return [bag.listed.words for bag in self.members]

    @property
    def steering(self) -> "Bags":
        """The lists that hold a word that can be steered. The others only rank."""
        return Bags([bag for bag in self.members if len(bag.ids)])

    def _score(self, text: str) -> float:
        return sum(bag.score(text) for bag in self.members)

    def weigh(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        """[prompts, continuations]: the sum of the lists' scores."""
        scores = []
        for prompt, group in zip(prompts, continuations, strict=True):
            scores.append([self._score(tokens.decode(ids, prompt)) for ids in group])
        return torch.tensor(scores)


@dataclass(frozen=True)
class Target:
    """One class of a head, by its index as `label`, with a weight."""

    attribute: Attribute
    label: int
    weight: float

    def log_likelihood(self, features: Tensor) -> Tensor:
        """log p(class | features), or for a negative weight log p(any other class | features)."""
        log_p = self.attribute.head(features).log_softmax(-1)  # [..., labels]
        if self.weight >= 0:
            return log_p[..., self.label]
        log_p_of_others = torch.cat([log_p[..., : self.label], log_p[..., self.label + 1 :]], dim=-1)
        return log_p_of_others.logsumexp(-1)

    def score(self, features: Tensor) -> Tensor:
        """The weighted log-likelihood, or the weighted reward of a head that learned from pairs. It is on the CPU."""
        if not self.attribute.spec.pairs:
            return abs(self.weight) * self.log_likelihood(features).cpu()
        reward = reward_of(self.attribute.head(features)).cpu()
        if self.label == PAIR_LABELS.index("rejected"):
            return -self.weight * reward
        return self.weight * reward


@dataclass(frozen=True)
class Targets:
    """All the heads' targets of a call, as one loss and one scorer."""

    members: Sequence[Target]
    preferences: Preferences = field(default_factory=Preferences)
    name = "attribute"

    @property
    def fingerprint(self) -> list[Any]:
        """The fingerprint of each head, with that of its LM."""
        return [[target.attribute.fingerprint, target.attribute.spec.fingerprint] for target in self.members]

    def loss(self, features: Tensor) -> Tensor:
        """−Σ |weight| · log p(class | features): PPLM's loss for discriminators (Dathathri et al., 2020)."""
        weighted = [abs(target.weight) * target.log_likelihood(features) for target in self.members]
        return -torch.stack(weighted).sum(0)

    def weigh(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        """[prompts, continuations]: the sum of the targets' scores. pooling.py says what each head reads."""
        total = torch.zeros(())
        features = {}  # Heads that read the same LM in the same way share its pass.
        for target in self.members:
            head = target.attribute
            key = (head.spec.fingerprint["weights"], head.spec.context)
            if key not in features:
                features[key] = pooled_texts(head, tokens, prompts, continuations)
            total = total + target.score(features[key])
        return total.view(len(prompts), -1)

    def weigh_prefixes(self, rollouts: Rollouts) -> Tensor:
        """[prompts, copies, T]: that sum after each token."""
        scores = [target.score(pooled_prefixes(rollouts, target.attribute)) for target in self.members]
        return torch.stack(scores).sum(0)
