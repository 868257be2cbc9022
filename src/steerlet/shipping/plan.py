"""What a merge is to write: each guide's changes, worked out on the live LM, and what a file of them must do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar

from torch import Tensor

from steerlet.errors import UserError
from steerlet.generation.options import Options
from steerlet.guide_base.added_vectors import AddedVectors
from steerlet.guide_base.linear import LinearGuide, LowRankSteering
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.low_rank import Changes, summed
from steerlet.lm.replies import Reply
from steerlet.lm.residual import Vectors
from steerlet.shipping.fidelity import Effect, HeldOutReplies, KeptShare, SteersAModel
from steerlet.shipping.placement import Placement, placed
from steerlet.shipping.prompts import fitted_prompts, guided_replies, held_out_prompts, trials_on

Item = TypeVar("Item")
#: A share kept that is this high has lost nothing.
_ALL_BUT_ROUNDING = 0.995


@dataclass(frozen=True)
class FidelityCheck:
    """What a file keeps of all its guides together, and of each by its place among them."""

    whole: KeptShare
    each: list[KeptShare]


@dataclass(frozen=True)
class Effects:
    """What a file must do.

    Attributes:
        whole: The effect of all the guides.
        each: Each guide's effect beside the others' changes, so that their errors are not counted against it.
    """

    whole: Effect
    each: list[Effect]

    def check(self, log_probs: Tensor) -> FidelityCheck:
        """The check of a file that gives those log-probabilities along the held-out replies."""
        return FidelityCheck(self.whole.kept_by(log_probs), [effect.kept_by(log_probs) for effect in self.each])


@dataclass(frozen=True)
class Plan:
    """What goes into a file. It holds no LM, so that the copy which checks the file has the device to itself.

    Attributes:
        unrounded: The check of `changes` or `vectors` as they are, before any file.
        changes: The sum of the guides' changes. No rank is dropped, so none of them can be lost in it.
        vectors: The sum of the guides' vectors. A control vector has these, and no changes.
        notes: What the file cannot hold of the guides, for its card.
    """

    effects: Effects
    unrounded: FidelityCheck
    damage: dict[str, float]
    changes: Changes = field(default_factory=dict)
    vectors: Vectors = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def check(self, model: Any) -> FidelityCheck:
        """The check of a file, which was loaded as that plain `transformers` or `peft` model."""
        return self.effects.check(self.effects.whole.held_out.stock_log_probs(model))


def _all_but(items: Sequence[Item], index: int) -> list[Item]:
    return [*items[:index], *items[index + 1 :]]


def _summed_vectors(guides: Sequence[LinearGuide]) -> dict[int, Tensor]:
    """What guides that have `vectors` add after each layer, in all."""
    total: dict[int, Tensor] = {}
    for guide in guides:
        assert hasattr(guide, "vectors")
        for layer, vector in guide.vectors().items():
            total[layer] = total.get(layer, 0) + vector.detach()
    return total


class MergePlanner:
    """Works out a `Plan` on the live LM, for guides that have their weights folded in."""

    def __init__(self, lm: FrozenLM, guides: Sequence[LinearGuide]) -> None:
        for guide in guides:
            guide.attach(lm, Options())
        self.lm = lm
        self.guides = guides
        self.is_chat = any(guide.spec.chat for guide in guides)
        self.prompts = held_out_prompts(lm, self.is_chat)
        self.held_out = HeldOutReplies(guided_replies(lm, self.prompts, guides))
        self.whole = Effect.of(lm, self.held_out, guides)
        if not self.whole.is_measurable:
            raise UserError("at these weights the guides change nothing, so there is nothing to merge.")

    @cached_property
    def _fitted_replies(self) -> list[Reply]:
        """The guided replies that changes are fitted on. Many guides never need them."""
        by_kind = guided_replies(self.lm, fitted_prompts(self.lm, self.is_chat), self.guides)
        return list(chain.from_iterable(by_kind.values()))

    def _effect_beside(self, index: int, others: Sequence[SteersAModel]) -> Effect:
        """What one guide adds to the effect of whatever stands for the others."""
        if not others:
            return self.whole
        return Effect.of(self.lm, self.held_out, [self.guides[index]], others)

    def _effect_beside_live_guides(self, index: int) -> Effect:
        effect = self._effect_beside(index, _all_but(self.guides, index))
        if not effect.is_measurable:
            raise UserError(f"guide {index + 1} changes nothing at its weight. Raise that, or leave the guide out.")
        return effect

    def _unrounded_check(self, effects: Effects, merged: SteersAModel) -> FidelityCheck:
        return effects.check(self.held_out.stock_log_probs_under(self.lm, [merged]))

    def _damage_of(self, merged: SteersAModel) -> dict[str, float]:
        everyday = trials_on(self.lm, self.prompts["requests"] + self.prompts["openings"])
        return everyday.damage_of(merged)

    def place(self, index: int, on_output: bool) -> Placement:
        """The changes for one guide. `on_output` lets them be to the output layer."""
        effect = self._effect_beside_live_guides(index)
        others = _all_but(self.guides, index)
        return placed(self.lm, self.guides[index], others, effect, lambda: self._fitted_replies, on_output)

    def plan_changes(self, placements: Sequence[Placement]) -> Plan:
        """The plan of a file that holds the changes of `placements`, of which each guide has one."""
        steerings = [LowRankSteering(placement.changes) for placement in placements]
        each = [self._effect_beside(index, _all_but(steerings, index)) for index in range(len(self.guides))]
        effects = Effects(self.whole, each)
        merged = LowRankSteering(summed(placement.changes for placement in placements))
        return Plan(effects, self._unrounded_check(effects, merged), self._damage_of(merged), changes=merged.changes)

    def plan_control_vector(self) -> Plan:
        """The plan of a file that holds the guides' vectors as they are. Each guide must have `vectors`."""
        each = [self._effect_beside_live_guides(index) for index in range(len(self.guides))]
        effects = Effects(self.whole, each)
        vectors = _summed_vectors(self.guides)
        merged = AddedVectors(vectors)
        unrounded = self._unrounded_check(effects, merged)
        notes = self._notes_on_a_negative_scale(vectors)
        return Plan(effects, unrounded, self._damage_of(merged), vectors=vectors, notes=notes)

    def _notes_on_a_negative_scale(self, vectors: Vectors) -> list[str]:
        """A note on how much of the opposite weights' effect the negated vectors keep, if they lose any.

        A trained vector has a second vector for negative weights, and a control vector has no room for it.
        """
        opposites = [guide.times(-1) for guide in self.guides]
        effect = Effect.of(self.lm, self.held_out, opposites)
        if not effect.is_measurable:
            return []
        negated = AddedVectors({layer: -vector for layer, vector in vectors.items()})
        kept = effect.kept_by(self.held_out.log_probs(self.lm, [negated]))
        if kept.overall > _ALL_BUT_ROUNDING:
            return []
        return [
            f"At the scale -1 this file keeps {max(kept.overall, 0):.0%} of what its guides do at the opposite "
            "weights, since a trained vector has another direction for those. Merge at those weights to get it."
        ]
