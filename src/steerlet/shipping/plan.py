"""What a merge is to write: each guide's changes, worked out on the live LM, and what a file of them must do."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from steerlet.errors import UserError
from steerlet.generation.options import Options
from steerlet.guide_base.added_vectors import AddedVectors
from steerlet.guide_base.linear import LinearGuide, LowRankSteering
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.low_rank import Changes, summed
from steerlet.lm.replies import Reply
from steerlet.lm.residual import Vectors
from steerlet.shipping.fidelity import Effect, HeldOut, Kept, Steering
from steerlet.shipping.placement import Placement, placed
from steerlet.shipping.prompts import fitted_prompts, guided_replies, held_out_prompts, trials_on

#: A share kept that is this high has lost nothing.
_ALL_BUT_ROUNDING = 0.995


@dataclass(frozen=True)
class Check:
    """What a file keeps of all its guides together, and of each by its place among them."""

    whole: Kept
    each: list[Kept]


@dataclass(frozen=True)
class Plan:
    """It holds no LM, so that the copy which checks the file has the device to itself.

    Attributes:
        changes: The sum of the guides'. No rank is dropped, so none of them can be lost in it.
        vectors: The sum of the guides' vectors. A control vector has these, and no changes.
        whole: The effect of all the guides.
        each: Each guide's effect beside the others' changes, so that their errors are not counted against it.
        unrounded: The check of `changes` as they are, before any file.
        notes: What the file cannot hold of the guides, for its card.
    """

    changes: Changes
    vectors: Vectors
    whole: Effect
    each: list[Effect]
    unrounded: Check
    damage: dict[str, float]
    notes: list[str]

    def check(self, log_probs: Tensor) -> Check:
        return _check(self.whole, self.each, log_probs)


def _check(whole: Effect, each: Sequence[Effect], log_probs: Tensor) -> Check:
    return Check(whole.kept_by(log_probs), [effect.kept_by(log_probs) for effect in each])


def _summed_vectors(guides: Sequence[LinearGuide]) -> dict[int, Tensor]:
    """What guides that have `vectors` add after each layer, in all."""
    total: dict[int, Tensor] = {}
    for guide in guides:
        assert hasattr(guide, "vectors")
        for layer, vector in guide.vectors().items():
            total[layer] = total.get(layer, 0) + vector.detach()
    return total


class Planner:
    """`guides` have their weights folded in."""

    def __init__(self, lm: FrozenLM, guides: Sequence[LinearGuide]) -> None:
        for guide in guides:
            guide.attach(lm, Options())
        self.lm = lm
        self.guides = guides
        self.is_chat = any(guide.spec.chat for guide in guides)
        self.prompts = held_out_prompts(lm, self.is_chat)
        self.held_out = HeldOut(guided_replies(lm, self.prompts, guides))
        self.whole = Effect.of(lm, self.held_out, guides)
        if not self.whole.is_measurable:
            raise UserError("at these weights the guides change nothing, so there is nothing to merge.")

    @cached_property
    def _fitted_replies(self) -> list[Reply]:
        by_kind = guided_replies(self.lm, fitted_prompts(self.lm, self.is_chat), self.guides)
        return [reply for replies in by_kind.values() for reply in replies]

    def _others(self, index: int) -> list[LinearGuide]:
        return [*self.guides[:index], *self.guides[index + 1 :]]

    def _effect_among_the_others(self, index: int) -> Effect:
        """What one guide adds to the effect of the other live guides."""
        if len(self.guides) == 1:
            return self.whole
        effect = Effect.of(self.lm, self.held_out, [self.guides[index]], self._others(index))
        if not effect.is_measurable:
            raise UserError(f"guide {index + 1} changes nothing at its weight. Raise that, or leave the guide out.")
        return effect

    def place(self, index: int, on_output: bool) -> Placement:
        """Of one guide. `on_output` lets it change the output layer."""
        guide = self.guides[index]
        others = self._others(index)
        effect = self._effect_among_the_others(index)
        return placed(self.lm, guide, others, effect, lambda: self._fitted_replies, on_output)

    def plan(self, placements: Sequence[Placement]) -> Plan:
        """From one for each guide."""
        each = []
        for index, guide in enumerate(self.guides):
            others = [LowRankSteering(other.changes) for other in (*placements[:index], *placements[index + 1 :])]
            each.append(Effect.of(self.lm, self.held_out, [guide], others) if others else self.whole)
        merged = LowRankSteering(summed(placement.changes for placement in placements))
        unrounded = _check(self.whole, each, self.held_out.stock_log_probs_under(self.lm, [merged]))
        return Plan(merged.changes, {}, self.whole, each, unrounded, self._damage_of(merged), [])

    def plan_control_vector(self) -> Plan:
        """The plan of a file that holds the guides' vectors as they are. Each guide must have `vectors`."""
        each = [self._effect_among_the_others(index) for index in range(len(self.guides))]
        merged = AddedVectors(_summed_vectors(self.guides))
        unrounded = _check(self.whole, each, self.held_out.stock_log_probs_under(self.lm, [merged]))
        notes = self._notes_on_a_negative_scale(merged.by_layer)
        return Plan({}, merged.by_layer, self.whole, each, unrounded, self._damage_of(merged), notes)

    def _notes_on_a_negative_scale(self, vectors: Vectors) -> list[str]:
        """A trained vector has a second vector for negative weights, and a control vector has no room for it."""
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

    def _damage_of(self, merged: Steering) -> dict[str, float]:
        everyday = trials_on(self.lm, self.prompts["requests"] + self.prompts["openings"])
        return everyday.damage_of(merged)
