"""The repetition penalty of CTRL (Keskar et al., 2019), as `transformers` applies it."""

import torch
from torch import Tensor

from steerlet.generation.options import Options
from steerlet.lm.frozen import FrozenLM


class RepetitionPenalty:
    name = "repetition penalty"

    def __init__(self, penalty: float) -> None:
        self.penalty = self.fingerprint = penalty

    def attach(self, lm: FrozenLM, options: Options) -> None:
        """The penalty depends on a logit's sign, and below fp32 the fused back end moves all of them alike."""
        table = lm.model.get_output_embeddings().weight
        self.mean_row = table.mean(0, dtype=torch.float32) if lm.is_fused and table.dtype != torch.float32 else None

    def adjust(self, logits: Tensor, tokens: Tensor, hidden: Tensor) -> Tensor:
        offset = 0 if self.mean_row is None else (hidden @ self.mean_row)[:, None]
        seen = logits.gather(1, tokens) + offset
        return logits.scatter(1, tokens, torch.where(seen < 0, seen * self.penalty, seen / self.penalty) - offset)
