"""The one knob. A strength is a budget of KL from the plain LM, in nats for each token.

KL has the same meaning for every LM and every guide. What a token does not spend is kept for the next few, so steering
can wait out the inside of a word and then spend where there is a real choice.
"""

import torch
from torch import Tensor

NATS_PER_STRENGTH = 0.75
_MOST_TOKENS_SAVED = 6
_BISECTIONS = 8


def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


class Budget:
    def __init__(self, strength: float, rows: int, device: torch.device) -> None:
        self.nats = strength * NATS_PER_STRENGTH
        self.saved = torch.zeros(rows, device=device)

    def spend(self, plain: Tensor, direction: Tensor, most: float) -> tuple[Tensor, Tensor]:
        """log q ∝ plain + λ · direction, and λ: the largest up to `most` that each row can pay KL(q ‖ plain) for."""
        allowed = (self.saved + self.nats).clamp(max=_MOST_TOKENS_SAVED * self.nats)

        def tilted(scale: Tensor) -> Tensor:
            return torch.addcmul(plain, scale[:, None], direction).log_softmax(-1)

        # KL grows with λ. The first trial is `most` itself, which a row that can afford it keeps.
        low, high = torch.zeros_like(allowed), torch.full_like(allowed, most)
        trial = high
        for _ in range(_BISECTIONS):
            fits = kl(tilted(trial), plain) <= allowed
            low, high = torch.where(fits, trial, low), torch.where(fits, high, trial)
            trial = (low + high) / 2
        log_q = tilted(low)
        self.saved = allowed - kl(log_q, plain)
        return log_q, low
