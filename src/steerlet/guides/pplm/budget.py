"""The one knob. A strength is a budget of KL from the plain LM, in nats for each token.

KL has the same meaning for every LM and every guide. What a token does not spend is kept for the next few, so steering
can wait out the inside of a word and then spend where there is a real choice.
"""

from typing import NamedTuple

import torch
from torch import Tensor

NATS_PER_STRENGTH = 0.75
_MOST_TOKENS_SAVED = 6
_BISECTIONS = 8


def _dot(left: Tensor, right: Tensor) -> Tensor:
    """The dot product of each row, as [rows]. `vecdot` would write out every product first."""
    return left[:, None].bmm(right[:, None].mT)[:, 0, 0]


def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p ‖ q) = Σ p · (log p − log q) for each row, from [rows, vocabulary]."""
    return _dot(log_p.exp(), log_p - log_q)


class Tilted(NamedTuple):
    """A distribution q ∝ p₀ · exp(λ · direction): its `log_probs` [rows, vocabulary], and λ as `scale` [rows]."""

    log_probs: Tensor
    scale: Tensor


class KlBudget:
    """Each row's account of KL: it gains `nats` at every token, and holds what is `saved` [rows]."""

    def __init__(self, strength: float, rows: int, device: torch.device) -> None:
        self.nats = strength * NATS_PER_STRENGTH
        self.saved = torch.zeros(rows, device=device)

    def select(self, rows: Tensor) -> None:
        self.saved = self.saved[rows]

    def spend(self, plain: Tensor, direction: Tensor, max_scale: Tensor | float) -> Tilted:
        """Tilt `plain`, which is log p₀, by the largest λ up to `max_scale` whose KL(q ‖ p₀) each row can pay for."""
        allowed = (self.saved + self.nats).clamp(max=_MOST_TOKENS_SAVED * self.nats)
        # Each trial is a pass over the whole vocabulary, so all of them work in this one buffer.
        weights = torch.empty_like(plain)  # [rows, vocabulary]

        def kl_at(scale: Tensor) -> Tensor:
            """KL(q ‖ p₀) = λ · E_q[direction] − log Z, where Z = Σ p₀ · exp(λ · direction)."""
            torch.addcmul(plain, scale[:, None], direction, out=weights)
            peak = weights.amax(-1, keepdim=True)  # Taken out, so that exp cannot overflow
            total = weights.sub_(peak).exp_().sum(-1)
            return scale * _dot(weights, direction) / total - total.log() - peak[:, 0]

        # KL grows with λ, so bisection finds it. The first trial is `max_scale`, which a row that can afford it keeps.
        low = torch.zeros_like(allowed)
        high = torch.ones_like(allowed) * max_scale
        trial = high
        paid = low  # The KL at `low`, which is 0 as λ is
        for _ in range(_BISECTIONS):
            price = kl_at(trial)
            is_affordable = price <= allowed
            low = torch.where(is_affordable, trial, low)
            high = torch.where(is_affordable, high, trial)
            paid = torch.where(is_affordable, price, paid)
            trial = (low + high) / 2
        self.saved = allowed - paid
        torch.addcmul(plain, low[:, None], direction, out=weights)
        return Tilted(weights.log_softmax(-1), low)
