"""RALM: a second causal LM, trained so that its logits and the frozen LM's together predict the corpus."""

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
    """The second LM is a copy of the first with an output layer of zeros, so training starts from the frozen LM."""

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
        with self.lm.running():
            frozen = self.lm.model(input_ids=inputs, attention_mask=present.long(), use_cache=False).logits
        if self.tokens.bos is None:
            return frozen.float() + super().logits(inputs, present, batch)
        # The second LM reads each text after a BOS. A row that has one already is padded at its end in place of that.
        lacks, padded = inputs[:, :1] != self.tokens.bos, nn.functional.pad(inputs, (0, 1), value=self.tokens.bos)
        after_bos = torch.where(lacks, padded.roll(1, 1), padded)
        own = super().logits(after_bos, torch.ones_like(after_bos), batch)
        return frozen.float() + torch.where(lacks[..., None], own[:, 1:], own[:, :-1])

    def export(self, folder: Any, training: dict[str, Any] | None = None) -> None:
        spec = replace(self.spec, chat=self.learns_from_chats)
        write_residual_lm(Path(folder), self.network, self.tokens, spec, training or {})
