"""RALM: a second causal LM, trained so that its logits and the frozen LM's together predict the corpus."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from steerlet.errors import require_at_least
from steerlet.guides.energy.residual_lm import ResidualSpec, adapted_residual, write_residual_lm, zero_output_layer
from steerlet.lightning_modules.base import FrozenLmModule
from steerlet.lightning_modules.causal import CausalModule
from steerlet.lm.loading import Model, trainable_lm
from steerlet.models.settings import DEFAULT_LM
from steerlet.networks.lora import LORA_LR


class ResidualLanguageModel(CausalModule, FrozenLmModule):
    """Trains the residual LM that Deng et al. (ICLR 2020, arXiv 2004.11714) compare their energies with.

    The second LM is a copy of the first with an output layer of zeros, so training starts from the frozen LM.
    """

    usage = 'generate --residual {} --prompt "Some text"'

    default_lr = 1e-4

    def __init__(
        self,
        lm: Model = DEFAULT_LM,
        gradient_checkpointing: bool = False,
        trust_remote_code: bool = False,
        lora_rank: int = 0,
        **kwargs: Any,
    ) -> None:
        """The frozen LM and its residual.

        Args:
            lm: The frozen causal LM: a Hugging Face id or a folder.
            gradient_checkpointing: Save memory by computing activations twice.
            trust_remote_code: Let code that comes with the model run.
            lora_rank: Train an adapter of this rank, on the frozen LM's own weights and on the output layer of zeros.
        """
        super().__init__(**kwargs)
        require_at_least(0, "model", lora_rank=lora_rank)
        self.hold(lm, trust_remote_code)
        self.spec = ResidualSpec(self.lm.name, self.lm.fingerprint, lora_rank)
        if lora_rank:
            self.train_from(self.lm, gradient_checkpointing, adapted_residual(self.lm, lora_rank))
            self.default_lr = LORA_LR
        else:
            self.train_from(trainable_lm(lm, self.load_on, trust_remote_code), gradient_checkpointing)
            zero_output_layer(self.network)

    def logits(self, inputs: Tensor, present: Tensor, batch: dict[str, Any]) -> Tensor:
        """The two LMs' logits added, as [rows, T, vocabulary].

        Their softmax is P(x_t | x_<t) · Q(x_t | x_<t), renormalised at each token, and its cross-entropy is the loss.
        """
        with self.lm.running():
            frozen = self.lm.model(input_ids=inputs, attention_mask=present.long(), use_cache=False).logits
        return frozen.float() + self._second_logits(inputs, present, batch)

    def _second_logits(self, inputs: Tensor, present: Tensor, batch: dict[str, Any]) -> Tensor:
        """The logits of the LM that learns. It reads each text after a BOS, as it does in generation."""
        bos = self.tokens.bos
        if bos is None:
            return super().logits(inputs, present, batch)
        # A row that has its BOS already is padded at its end in place of that, so all rows grow by one token.
        lacks_bos = inputs[:, :1] != bos  # [rows, 1]
        bos_last = nn.functional.pad(inputs, (0, 1), value=bos)  # [rows, T + 1]
        bos_first = bos_last.roll(1, 1)
        lengthened = torch.where(lacks_bos, bos_first, bos_last)
        logits = super().logits(lengthened, torch.ones_like(lengthened), batch)
        return torch.where(lacks_bos[..., None], logits[:, 1:], logits[:, :-1])

    def export(self, folder: str | os.PathLike[str], training: dict[str, Any] | None = None) -> None:
        spec = replace(self.spec, chat=self.learns_from_chats)
        write_residual_lm(Path(folder), self.network, self.tokens, spec, training or {})
