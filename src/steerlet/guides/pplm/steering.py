"""Heads and word lists as guides: together they steer as one, and each group then ranks the candidates."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from steerlet.console import notice
from steerlet.data.words import WordList
from steerlet.errors import UserError
from steerlet.generation.contract import Batch, Preferences, Start, Weighted
from steerlet.guides.pplm.budget import KlBudget
from steerlet.guides.pplm.cache import SteerableCache, steered
from steerlet.guides.pplm.damping import Damping
from steerlet.guides.pplm.descent import PplmState
from steerlet.guides.pplm.goals import Bag, Bags, Target, Targets
from steerlet.guides.pplm.plain import PlainRows
from steerlet.guides.pplm.settings import Pplm, SteeringOptions
from steerlet.guides.pplm.weighted import WeightedHeads, WeightedWords
from steerlet.lm.decoding import DecodeState
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.identity import difference

# Each row has caches of its own, so long texts get smaller batches.
_TOKENS_PER_ROW = 96


@dataclass(frozen=True)
class Steering:
    """The one guide that steers by all of a call's heads and word lists."""

    lm: FrozenLM
    bags: Bags
    targets: Targets
    method: Literal["pplm", "weighted"]
    settings: Pplm
    strength: float
    temperature: float
    name = "steering"

    def __post_init__(self) -> None:
        if self.method == "pplm" and not self.lm.has_keys_and_values:
            raise UserError(
                f"PPLM steers through a cache of keys and values, and {self.lm.name} has none. Add --method weighted, "
                "which steers any LM by word lists and heads."
            )

    @property
    def copies_cache(self) -> bool:
        """Whether each row needs a cache of its own. Only weighted decoding by word lists alone does not."""
        return self.method == "pplm" or bool(self.targets.members)

    @property
    def preferences(self) -> Preferences:
        if not self.copies_cache:
            return Preferences()
        lookahead = self.settings.horizon_length - 1 if self.targets.members else 0
        return Preferences(lookahead=lookahead, row_tokens=_TOKENS_PER_ROW)

    def _damping(self, rows: int) -> Damping:
        strength = self.strength if self.settings.stepsize is None else None
        return Damping(self.bags, strength, rows, self.lm.device)

    def _budget(self, rows: int) -> KlBudget:
        return KlBudget(self.strength, rows, self.lm.device)

    def _state_on(self, cache: SteerableCache, batch: Batch) -> DecodeState:
        """The state of those of the batch's rows that the cache holds."""
        heads = [target.attribute for target in self.targets.members]
        is_chat = any(prompt.is_chat for prompt in batch.prompts)
        reply_alone = is_chat or any(head.context for head in heads)
        thinker = batch.lm.tokens if heads and is_chat else None
        plain = PlainRows(cache, reply_alone, thinker)
        damping = self._damping(len(cache.lengths))
        budget = self._budget(len(cache.lengths))
        if self.method == "weighted":
            return WeightedHeads(plain, damping, self.targets, budget)
        embeddings = None
        if heads and not self.settings.tries_tokens:
            embeddings = batch.lm.expected_embedding
        return PplmState(plain, embeddings, damping, self.targets, budget, self.settings, self.temperature)

    def steer(self, batch: Batch, start: Start) -> DecodeState:
        if self.copies_cache:
            return steered(batch.prefill(), batch.copies, lambda cache: self._state_on(cache, batch))
        return WeightedWords(start(batch), self._damping(batch.rows), self._budget(batch.rows))


class SteeringGuides(NamedTuple):
    """The guide that steers, unless nothing can, and those that rank."""

    steering: list[Weighted]
    ranking: list[Weighted]


def _targets_that_steer(targets: list[Target], lm: FrozenLM, can_rank: bool) -> list[Target]:
    """The targets whose heads read this LM's states. Another head can still rank candidates, through their text."""
    steering = []
    for target in targets:
        if can_rank and difference(target.attribute.spec.fingerprint, lm.fingerprint):
            notice(f"A head reads the states of {target.attribute.spec.lm}, not {lm.name}. It ranks, but cannot steer.")
        else:
            target.attribute.serve(lm)  # It refuses another LM.
            steering.append(target)
    return steering


def _scorers(targets: list[Target], bags: list[Bag], preferences: Preferences) -> list[Weighted]:
    """One scorer for the heads and one for the word lists, where there are any."""
    scorers = []
    if targets:
        scorers.append(Weighted(Targets(targets, preferences)))
    if bags:
        scorers.append(Weighted(Bags(bags, preferences)))
    return scorers


def steering_guides(
    lm: FrozenLM,
    targets: list[Target],
    lists: list[tuple[WordList, float]],
    options: SteeringOptions,
    settings: Pplm | None = None,
    temperature: float = 1.0,
    can_rank: bool = False,
) -> SteeringGuides:
    """A call's heads and word lists as guides. `can_rank` says that the call has several candidates to choose from."""
    if settings is None:
        settings = Pplm()
    targets = [target for target in targets if target.weight]
    steering_targets = Targets(_targets_that_steer(targets, lm, can_rank))
    single_tokens = settings.stepsize is not None  # As in the authors' program
    if options.long_words:
        single_tokens = options.long_words == "rank"
    bags = [Bag.of(listed, weight, lm, can_rank, single_tokens) for listed, weight in lists if weight]
    steering_bags = Bags(bags).steering

    learned_from_chats = any(target.attribute.context == "template" for target in targets)
    ranking = _scorers(targets, bags, Preferences(min_dist=options.min_dist, chat=learned_from_chats))
    if options.strength == 0 or not (steering_targets.members or steering_bags.members):
        return SteeringGuides([], ranking)
    strength = 1.0 if options.strength is None else options.strength
    if not temperature:  # Greedy decoding divides by nothing.
        temperature = 1.0
    steering = Steering(lm, steering_bags, steering_targets, options.method, settings, strength, temperature)
    return SteeringGuides([Weighted(steering)], ranking)


def ranking_guides(targets: list[Target], lists: list[tuple[WordList, float]]) -> list[Weighted]:
    """Heads and word lists as scorers alone, of any LM's text."""
    bags = [Bag(listed, weight) for listed, weight in lists]
    return _scorers(targets, bags, Preferences(scores_prefixes=True))
