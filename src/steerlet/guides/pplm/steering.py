"""Heads and word lists as guides: together they steer as one, and each group then ranks the candidates."""

from dataclasses import dataclass
from typing import Literal

from steerlet.console import notice
from steerlet.data.words import WordList
from steerlet.errors import UserError
from steerlet.generation.contract import Batch, Preferences, Start, Weighted
from steerlet.guides.pplm.budget import Budget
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
        return self.method == "pplm" or bool(self.targets.members)

    @property
    def preferences(self) -> Preferences:
        lookahead = self.settings.horizon_length - 1 if self.targets.members else 0
        return Preferences(lookahead=lookahead, row_tokens=_TOKENS_PER_ROW) if self.copies_cache else Preferences()

    def _per_row(self, rows: int) -> tuple[Damping, Budget]:
        strength = self.strength if self.settings.stepsize is None else None
        return Damping(self.bags, strength, rows, self.lm.device), Budget(self.strength, rows, self.lm.device)

    def steer(self, batch: Batch, start: Start) -> DecodeState:
        reply_alone = any(x.is_chat for x in batch.prompts) or any(
            x.attribute.spec.context for x in self.targets.members
        )

        thinker = batch.lm.tokens if self.targets.members and any(x.is_chat for x in batch.prompts) else None

        def on_cache(cache: SteerableCache) -> DecodeState:
            plain, (damping, budget) = PlainRows(cache, reply_alone, thinker), self._per_row(len(cache.lengths))
            if self.method == "weighted":
                return WeightedHeads(plain, damping, self.targets, budget)
            embeds = self.targets.members and not self.settings.tries_tokens
            embeddings = batch.lm.expected_embedding if embeds else None
            return PplmState(plain, embeddings, damping, self.targets, budget, self.settings, self.temperature)

        if self.copies_cache:
            return steered(batch.prefill(), batch.copies, on_cache)
        return WeightedWords(start(batch), *self._per_row(batch.rows))


def _own_heads(targets: list[Target], lm: FrozenLM, can_rank: bool) -> list[Target]:
    """A head reads one LM's states. It can still rank another's candidates, through their text."""
    own = []
    for target in targets:
        if not difference(target.attribute.spec.fingerprint, lm.fingerprint) or not can_rank:
            target.attribute.serve(lm)
            own.append(target)
        else:
            notice(f"A head reads the states of {target.attribute.spec.lm}, not {lm.name}. It ranks, but cannot steer.")
    return own


def steering_guides(
    lm: FrozenLM,
    targets: list[Target],
    lists: list[tuple[WordList, float]],
    options: SteeringOptions,
    settings: Pplm | None = None,
    temperature: float = 1.0,
    can_rank: bool = False,
) -> tuple[list[Weighted], list[Weighted]]:
    """The guide that steers, unless nothing can, and those that rank."""
    targets = [target for target in targets if target.weight]
    chat = any(target.attribute.spec.context == "template" for target in targets)
    preferences = Preferences(min_dist=options.min_dist, chat=chat)
    heads = Targets(_own_heads(targets, lm, can_rank))
    single_tokens = (
        options.long_words == "rank" if options.long_words else bool(settings and settings.stepsize is not None)
    )
    bags = Bags(
        [Bag.of(listed, weight, lm, can_rank, single_tokens) for listed, weight in lists if weight], preferences
    )
    ranking = [Weighted(group) for group in (Targets(targets, preferences), bags) if group.members]
    if options.strength == 0 or not (heads.members or bags.steering.members):
        return [], ranking
    knobs = (options.method, settings or Pplm(), options.strength or 1.0, temperature or 1.0)
    return [Weighted(Steering(lm, bags.steering, heads, *knobs))], ranking


def ranking_guides(targets: list[Target], lists: list[tuple[WordList, float]]) -> list[Weighted]:
    """Heads and word lists as scorers alone, of any LM's text."""
    preferences = Preferences(scores_prefixes=True)
    bags = [Bag(listed, weight) for listed, weight in lists]
    return [Weighted(group) for group in (Targets(targets, preferences), Bags(bags, preferences)) if group.members]
