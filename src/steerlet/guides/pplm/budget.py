"""The one knob. A strength is a budget of KL from the plain LM, in nats for each token.

KL has the same meaning for every LM and every guide. What a token does not spend is kept for the next few, so steering
can wait out the inside of a word and then spend where there is a real choice.
"""

import torch
from torch import Tensor

NATS_PER_STRENGTH = 0.75
_MOST_TOKENS_SAVED = 6
_BISECTIONS = 8


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """For each row. `vecdot` would write out every product first."""
    return a[:, None].bmm(b[:, None].mT)[:, 0, 0]


def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return _dot(log_p.exp(), log_p - log_q)


class Budget:
    def __init__(self, strength: float, rows: int, device: torch.device) -> None:
        self.nats = strength * NATS_PER_STRENGTH
        self.saved = torch.zeros(rows, device=device)

    def select(self, rows: Tensor) -> None:
        self.saved = self.saved[rows]

    def spend(self, plain: Tensor, direction: Tensor, most: Tensor | float) -> tuple[Tensor, Tensor]:
        """log q ∝ plain + λ · direction, and λ: the largest up to `most` that each row can pay KL(q ‖ plain) for."""
        allowed = (self.saved + self.nats).clamp(max=_MOST_TOKENS_SAVED * self.nats)
        weights = torch.empty_like(plain)

        def spent(scale: Tensor) -> Tensor:
            """KL = λ · E_q[direction] − log Z. It works in one buffer, since each pass is over the whole vocabulary."""
            peak = torch.addcmul(plain, scale[:, None], direction, out=weights).amax(-1, keepdim=True)
            total = weights.sub_(peak).exp_().sum(-1)
            return scale * _dot(weights, direction) / total - total.log() - peak[:, 0]

        # KL grows with λ. The first trial is `most` itself, which a row that can afford it keeps.
        low, high = torch.zeros_like(allowed), torch.ones_like(allowed) * most
        trial, paid = high, low
        for _ in range(_BISECTIONS):
            price = spent(trial)
            fits = price <= allowed
            low, high, paid = trial.where(fits, low), high.where(fits, trial), price.where(fits, paid)
            trial = (low + high) / 2
        self.saved = allowed - paid
        return torch.addcmul(plain, low[:, None], direction, out=weights).log_softmax(-1), low
