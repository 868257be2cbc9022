"""A new trainable guide in one file: a bias on each token, learned so that the frozen LM fits a corpus better.

    python train.py --model examples/word_bias.py:WordBiasModule --data.source news/ --run_dir runs/bias
    steerlet generate --guide runs/bias --energy runs/news --prompt "The senator said" --trust_remote_code

The training has DDP, exact resume, W&B and an export, as every recipe does. --trust_remote_code lets the export import
this file. A program that has imported it needs no such flag.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import steerlet
from steerlet.lightning_modules.base import FrozenLmModule, HeldOut


@dataclass(frozen=True)
class WordBiasSpec(steerlet.Spec):
    """With the LM's name and fingerprint, it goes into the export's steerlet.json."""

    vocabulary: int


class WordBias(steerlet.Guide):
    """It adds a learned number to each token's logit."""

    kind = "word_bias"
    spec_type = WordBiasSpec

    @classmethod
    def build(cls, spec: WordBiasSpec) -> nn.Module:
        return nn.ParameterDict({"bias": torch.zeros(spec.vocabulary)})

    def adjust(self, logits: Tensor, tokens: Tensor, hidden: Tensor) -> Tensor:
        return logits + self.network["bias"]


def _metrics(values: Tensor) -> dict[str, Tensor]:
    """Nats a token, from the rows that `forward` gives."""
    guided, plain, tokens = values.sum(0)
    return {"loss": guided / tokens, "plain_loss": plain / tokens}


class WordBiasModule(FrozenLmModule):
    default_lr = 0.02

    def __init__(self, lm: str = "distilbert/distilgpt2", penalty: float = 1e-5, **kwargs: Any) -> None:
        """The LM and its bias. These arguments become the flags --model.lm and --model.penalty.

        Args:
            lm: The frozen causal LM.
            penalty: The weight of the bias's squared norm in the loss.
        """
        super().__init__(**kwargs)
        self.hold(lm)
        self.penalty = penalty
        vocabulary = len(self.lm.model.get_output_embeddings().weight)
        self.spec = WordBiasSpec(self.lm.name, self.lm.fingerprint, vocabulary)
        self.network = WordBias.build(self.spec)
        self.held_out = HeldOut(_metrics)

    def guide(self) -> WordBias:
        return WordBias(self.network, self.spec)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        """[texts, 3]: each text's nats with the bias, its nats without, and its tokens, for a padded batch."""
        inputs = batch["tokens"][:, :-1]  # [texts, T]
        targets = batch["tokens"][:, 1:]
        positions = torch.arange(targets.shape[1], device=self.device)
        is_real = positions < batch["lengths"][:, None] - 1  # The rest is padding.
        with self.lm.running():
            logits = self.lm.model(input_ids=inputs, use_cache=False).logits.float()  # [texts, T, vocabulary]

        def nats(logits: Tensor) -> Tensor:
            by_token = F.cross_entropy(logits.mT, targets, reduction="none")
            return (by_token * is_real).sum(1)

        guided = nats(logits + self.network["bias"])
        return torch.stack([guided, nats(logits), is_real.sum(1).float()], dim=1)

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Tensor]:
        loss = _metrics(self(batch))["loss"]
        return {"loss": loss + self.penalty * self.network["bias"].square().sum()}

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self.held_out.update(batch.get("rows"), self(batch))
