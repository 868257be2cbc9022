"""OpenAI's `logit_bias`, `presence_penalty` and `frequency_penalty`. The penalties count a reply's own tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from steerlet.generation.contract import Batch, Start, Wrapper
from steerlet.lm.decoding import DecodeState


@dataclass(frozen=True)
class Penalties:
    """A `Start` that changes the logits after all the guides in `start`, so a token that they ruled out stays so."""

    start: Start
    bias: dict[int, float]
    presence: float
    frequency: float

    def __call__(self, batch: Batch) -> DecodeState:
        return _Penalised(self, batch)


class _Penalised(Wrapper):
    """logit + bias − frequency · count − presence · [count > 0], as OpenAI's spec has it."""

    def __init__(self, penalties: Penalties, batch: Batch) -> None:
        super().__init__(penalties.start(batch))
        self.penalties = penalties
        vocabulary = len(batch.lm.model.get_output_embeddings().weight)
        self.counts = torch.zeros(batch.rows, vocabulary, device=batch.lm.device)
        self.bias = torch.zeros(1, vocabulary, device=batch.lm.device)
        self.bias[0, list(penalties.bias)] = self.bias.new_tensor(list(penalties.bias.values()))

    def logits(self) -> Tensor:
        logits = self.inner.logits().add_(self.bias)
        logits.sub_(self.counts, alpha=self.penalties.frequency)
        return logits.sub_(self.counts.sign(), alpha=self.penalties.presence)

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.counts.scatter_add_(1, tokens[:, None], torch.ones_like(self.counts[:, :1]))
        self.inner.step(tokens, added)

    def select(self, rows: Tensor) -> None:
        self.inner.select(rows)
        self.counts = self.counts[rows]
