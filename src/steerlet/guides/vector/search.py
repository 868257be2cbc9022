"""Choosing a vector's layer and strength, by steering prompts and judging what the LM writes.

How well a layer separates texts is a poor guide: late layers separate well, and only change words. The probe
rewards those words too, so late layers are not tried.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from steerlet.calibration.strength import StrengthBudget
from steerlet.guide_base.added_vectors import AddedVectors
from steerlet.guides.probe import mean_states, position

#: The two ends of a direction, in the order of their vectors
SIGNS = (1, -1)
#: Of the layers that are tried, as shares of the LM's depth
_DEPTHS = (0.35, 0.42, 0.48, 0.54)
_PROMPTS_FOR_A_LAYER = 16
#: To compare layers, a vector's scale need only be this near to that of the budget's KL, as a difference of logs.
_ROUGH_TOLERANCE = 0.3
#: A text that lies farther out than this, such as a loop of one word, gains nothing by it.
_FARTHEST = 2.0
#: An empty reply counts as a typical text of the wrong end.
_EFFECT_OF_NO_TEXT = -1


def candidate_layers(count: int) -> list[int]:
    """The layers to try, for an LM that has `count`."""
    return sorted({int(depth * count) for depth in _DEPTHS})


def scaled(layer: int, vector: Tensor, scale: float) -> AddedVectors:
    """The guide that adds `scale` times the vector after that layer."""
    return AddedVectors({layer: scale * vector})


class LayerChoice(NamedTuple):
    """The best `layer`, its `pair` of vectors [2, width], and the `effects` of all the layers that were tried."""

    layer: int
    pair: Tensor
    effects: list[float]


@dataclass(frozen=True)
class Search:
    """Trials of vectors for one direction, which its probe judges.

    Attributes:
        budgets: One for each end. They have the same prompts, and may allow different KLs.
        tokens: The length of a reply that is judged.
    """

    budgets: Sequence[StrengthBudget]
    probe: Tensor
    probe_layer: int
    tokens: int

    @property
    def budget(self) -> StrengthBudget:
        """That of the first end."""
        return self.budgets[0]

    def effects(self, layer: int, pairs: Sequence[Tensor], prompts: range | None = None) -> Tensor:
        """[pairs, 2, prompts]: how far each steered reply lies toward its end, where the end's own texts lie at 1.

        Each pair is the two ends' vectors, [2, width]. All share a batch, as each row has a vector of its own.
        """
        if prompts is None:
            prompts = range(len(self.budget.prompts))
        vectors = torch.cat(list(pairs))  # [2 · pairs, width]
        guide = AddedVectors({layer: vectors.repeat_interleave(len(prompts), 0)})
        replies = self.budget.replies([guide], list(prompts) * len(vectors), self.tokens)

        shape = (len(pairs), len(SIGNS), len(prompts))
        features = mean_states(self.budget.lm, replies, [self.probe_layer])[:, 0]
        positions = position(self.probe, features).view(shape)
        toward_own_end = positions * positions.new_tensor(SIGNS)[:, None]
        has_text = torch.tensor([bool(reply.ids) for reply in replies], device=positions.device).view(shape)
        return torch.where(has_text, toward_own_end.clamp(-_FARTHEST, _FARTHEST), _EFFECT_OF_NO_TEXT)

    def _at_budget_kl(self, layer: int, vector: Tensor) -> Tensor:
        """The vector, scaled to about the most KL that the first end allows."""
        return vector * self.budget.scale_at_kl(partial(scaled, layer, vector), [1], _ROUGH_TOLERANCE)

    def best_layer(self, layers: Sequence[int], differences: Tensor, advance: Callable[[int], None]) -> LayerChoice:
        """The layer whose difference of means, of `differences` [layers, width], steers farthest at equal KL."""
        # KL grows as the square of a vector's scale, so this brings the negated vector to the second end's budget.
        second_scale = -((self.budgets[1].kl / self.budget.kl) ** 0.5)
        prompts = range(min(len(self.budget.prompts), _PROMPTS_FOR_A_LAYER))
        pairs = []
        effects = []
        for layer, difference in zip(layers, differences, strict=True):
            vector = self._at_budget_kl(layer, difference)
            pair = torch.stack([vector, second_scale * vector])
            pairs.append(pair)
            effects.append(float(self.effects(layer, [pair], prompts).mean()))
            advance(1)
        best = effects.index(max(effects))
        return LayerChoice(layers[best], pairs[best], effects)
