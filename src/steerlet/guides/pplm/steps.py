"""How far each row's cache moves along its gradient. Both rules give the factor of g, as [layers, rows]."""

from typing import NamedTuple

import torch
from torch import Tensor

from steerlet.guides.pplm.budget import kl

_TINY = 1e-15  # Added to what may be 0 before dividing by it


class FixedSteps:
    """The rule of Dathathri et al. (2020): Δ ← Δ − stepsize · g / ‖g‖^gamma, with a norm for each layer.

    With word lists alone, the norm is the largest that the sample has seen, as in their program.
    """

    def __init__(self, stepsize: float, gamma: float, keeps_largest_norm: bool) -> None:
        self.stepsize = stepsize
        self.gamma = gamma
        self.keeps_largest_norm = keeps_largest_norm
        self.largest_norms: Tensor | None = None  # [layers, rows]

    def select(self, rows: Tensor) -> None:
        if self.largest_norms is not None:
            self.largest_norms = self.largest_norms[:, rows]

    def sizes(self, norms: Tensor, log_p: Tensor, need: Tensor) -> Tensor:
        if self.keeps_largest_norm:
            if self.largest_norms is not None:
                norms = torch.maximum(norms, self.largest_norms)
            self.largest_norms = norms
        return self.stepsize / (norms + _TINY) ** self.gamma


class _Step(NamedTuple):
    """A step whose effect has not been seen yet: the distribution before it, and its `length` [rows]."""

    log_p_before: Tensor
    length: Tensor


def _selected(value: Tensor | float, rows: Tensor) -> Tensor | float:
    """Those rows of a value, which is one number for all rows until the first step."""
    return value[rows] if isinstance(value, Tensor) else value


class CalibratedSteps:
    """Steps that are measured by the KL that they cause, so that their length need not be known for any LM or head.

    A step of length η causes a KL of about c · η². Each row estimates its c as Σ KL / Σ η², from the passes that it
    makes anyway, over all its tokens so far. It takes steps that would together spend a token's budget. `need`
    shortens them, once the heads are more likely satisfied than not, or while the word lists rest.
    """

    _FIRST_LENGTH = 0.02  # The authors' default stepsize
    _MOST_GROWTH = 3.0  # From one step to the next, since c · η² holds only near the lengths that were tried

    def __init__(self, nats: float, iterations: int) -> None:
        # The lengths of n steps add up, so together they cause n² times the KL of one.
        self.kl_per_step = nats / max(iterations, 1) ** 2
        self.length: Tensor | float = self._FIRST_LENGTH
        self.total_kl: Tensor | float = 0.0
        self.total_squared_length: Tensor | float = 0.0
        self.pending: _Step | None = None

    def select(self, rows: Tensor) -> None:
        self.length = _selected(self.length, rows)
        self.total_kl = _selected(self.total_kl, rows)
        self.total_squared_length = _selected(self.total_squared_length, rows)

    def observe(self, log_p: Tensor) -> None:
        """Learn from `log_p`, the distribution after the latest step, how long the next is to be."""
        step = self.pending
        if step is None:
            return
        self.pending = None
        self.total_kl = self.total_kl + kl(log_p, step.log_p_before).clamp(min=0)
        self.total_squared_length = self.total_squared_length + step.length**2
        # η = √(kl_per_step / c)
        length = (self.kl_per_step * self.total_squared_length / (self.total_kl + _TINY)).sqrt()
        length = length.clamp(max=self._MOST_GROWTH * self.length)
        self.length = torch.where(step.length > 0, length, self.length)

    def sizes(self, norms: Tensor, log_p: Tensor, need: Tensor) -> Tensor:
        self.observe(log_p)
        has_gradient = norms.sum(0) > 0
        length = torch.where(has_gradient, self.length * need, 0.0)  # [rows]
        self.pending = _Step(log_p, length)
        return length / (norms + _TINY)
