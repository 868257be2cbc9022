"""How far each row's cache moves along its gradient. Both rules give the factor of g, as [layers, rows]."""

import torch
from torch import Tensor

from steerlet.guides.pplm.budget import kl

_TINY = 1e-15


class FixedSteps:
    """The authors' rule: stepsize / ‖g‖^gamma. With bags alone, the norm is the largest that the sample has seen."""

    def __init__(self, stepsize: float, gamma: float, keeps_largest_norm: bool) -> None:
        self.stepsize, self.gamma, self.keeps_largest_norm = stepsize, gamma, keeps_largest_norm
        self.largest: Tensor | None = None

    def select(self, rows: Tensor) -> None:
        self.largest = None if self.largest is None else self.largest[:, rows]

    def sizes(self, norms: Tensor, log_p: Tensor, need: Tensor) -> Tensor:
        if self.keeps_largest_norm:
            norms = self.largest = norms if self.largest is None else torch.maximum(norms, self.largest)
        return self.stepsize / (norms + _TINY) ** self.gamma


class CalibratedSteps:
    """Steps that are measured by the KL that they cause, so that their length need not be known for any LM or head.

    A step of length η moves the distribution by about c · η². Each row estimates its c from the passes that it makes
    anyway, over all its tokens so far, and takes steps that would together spend a token's budget. `need`
    shortens them, once the heads are more likely satisfied than not, or while the word lists rest.
    """

    _FIRST_LENGTH = 0.02
    _MOST_GROWTH = 3.0

    def __init__(self, nats: float, iterations: int) -> None:
        self.goal = nats / max(iterations, 1) ** 2
        self.length: Tensor | float = self._FIRST_LENGTH
        self.moved: Tensor | float = 0.0
        self.squares: Tensor | float = 0.0
        self.pending: tuple[Tensor, Tensor] | None = None

    def select(self, rows: Tensor) -> None:
        self.length, self.moved, self.squares = (
            value[rows] if isinstance(value, Tensor) else value for value in (self.length, self.moved, self.squares)
        )

    def observe(self, log_p: Tensor) -> None:
        """`log_p` is the distribution after the latest step."""
        if self.pending is None:
            return
        (before, taken), self.pending = self.pending, None
        self.moved, self.squares = self.moved + kl(log_p, before).clamp(min=0), self.squares + taken**2
        fitting = (self.goal * self.squares / (self.moved + _TINY)).sqrt()
        self.length = torch.where(taken > 0, fitting.clamp(max=self._MOST_GROWTH * self.length), self.length)

    def sizes(self, norms: Tensor, log_p: Tensor, need: Tensor) -> Tensor:
        self.observe(log_p)
        taken = self.length * need * (norms.sum(0) > 0)
        self.pending = (log_p, taken)
        return taken / (norms + _TINY)
