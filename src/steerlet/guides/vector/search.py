"""Choosing a vector's layer and strength, by steering prompts and judging what the LM writes.

How well a layer separates texts is a poor guide: late layers separate well, and only change words. The probe
rewards those words too, so late layers are not tried.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from steerlet.calibration.strength import Budget
from steerlet.guides.probe import mean_states, position
from steerlet.lm.residual import Vectors, adding

SIGNS = (1, -1)
_DEPTHS = (0.35, 0.42, 0.48, 0.54)
_PROMPTS_FOR_A_LAYER = 16
_ROUGHLY = 0.3
_FARTHEST = 2.0  # A text that lies farther out than this, such as a loop of one word, gains nothing by it.


def candidate_layers(count: int) -> list[int]:
    return sorted({int(depth * count) for depth in _DEPTHS})


@dataclass(frozen=True)
class _Added:
    added: Vectors

    def hook(self, model: Any) -> Any:
        return adding(model, self.added)

    def vectors(self, batch: Any) -> Vectors:
        return self.added


def scaled(layer: int, vector: Tensor, scale: float) -> _Added:
    return _Added({layer: scale * vector})


@dataclass(frozen=True)
class Search:
    """For one direction. Each end has a budget, and `tokens` is the length of a reply that is judged."""

    budgets: Sequence[Budget]
    probe: Tensor
    probe_layer: int
    tokens: int

    @property
    def budget(self) -> Budget:
        return self.budgets[0]

    def effects(self, trials: Sequence[tuple[int, Tensor]], rows: range | None = None) -> Tensor:
        """[trials, 2, prompts]: how far each steered reply lies toward its end, where the end's own texts lie at 1.

        A trial is a layer and its two vectors [2, width]. They share a batch, as each row has a vector of its own.
        """
        rows = range(len(self.budget.prompts)) if rows is None else rows
        added = {
            layer: torch.cat([pair * (own == layer) for own, pair in trials]).repeat_interleave(len(rows), 0)
            for layer, _ in trials
        }
        replies = self.budget.replies([_Added(added)], [*rows] * 2 * len(trials), self.tokens)
        places = position(self.probe, mean_states(self.budget.lm, replies, [self.probe_layer])[:, 0])
        has_text = torch.tensor([bool(reply.ids) for reply in replies], device=places.device).view(-1, 2, len(rows))
        toward = places.view_as(has_text) * places.new_tensor(SIGNS)[:, None]
        return toward.clamp(-_FARTHEST, _FARTHEST).where(has_text, -1)

    def at_kl(self, layer: int, vector: Tensor) -> Tensor:
        return vector * self.budget.scale_at_kl(partial(scaled, layer, vector), [1], _ROUGHLY)

    def best_layer(
        self, layers: Sequence[int], differences: Tensor, advance: Callable[[int], None]
    ) -> tuple[int, Tensor, list[float]]:
        """The layer whose difference of means steers farthest at equal KL, its two vectors, and each layer's effect."""
        away = -((self.budgets[1].kl / self.budget.kl) ** 0.5)
        rows = range(len(self.budget.prompts))[:_PROMPTS_FOR_A_LAYER]
        pairs = []
        effects = []
        for layer, difference in zip(layers, differences, strict=True):
            vector = self.at_kl(layer, difference)
            pairs.append(torch.stack([vector, away * vector]))
            effects.append(float(self.effects([(layer, pairs[-1])], rows).mean()))
            advance(1)
        best = effects.index(max(effects))
        return layers[best], pairs[best], effects
