"""Plain training of a causal LM: the baseline that every guide has to answer to."""

import os
from pathlib import Path
from typing import Any

import torch

from steerlet import private
from steerlet.errors import UserError, require_at_least
from steerlet.exports.cards import card, generating
from steerlet.exports.export import write_export, write_lm_export
from steerlet.exports.peft_folder import write_adapter
from steerlet.lightning_modules.causal import CausalModule
from steerlet.lm.loading import Model, is_name, trainable_lm
from steerlet.lm.low_rank import stores_transposed
from steerlet.models.adapters import base_of
from steerlet.models.devices import dtype_of, pick_device, usual_precision
from steerlet.models.names import portable_name
from steerlet.models.quantised import is_quantised
from steerlet.models.settings import DEFAULT_LM, Precision
from steerlet.networks.backbones import fresh_lm
from steerlet.networks.lora import LORA_LR, expert_changes, has_lora, lora_changes, with_lora

_LR_FROM_SCRATCH = 6e-4


class LanguageModel(CausalModule):
    """Trains a causal LM on next-token prediction: all of its weights, or a LoRA."""

    def __init__(
        self,
        lm: Model = DEFAULT_LM,
        gradient_checkpointing: bool = False,
        trust_remote_code: bool = False,
        pretrained: bool = True,
        lm_config: dict[str, Any] | None = None,
        lora_rank: int = 0,
        **kwargs: Any,
    ) -> None:
        """The LM that is trained.

        Args:
            lm: A causal LM to start from: a Hugging Face id or a folder.
            gradient_checkpointing: Save memory by computing activations twice.
            trust_remote_code: Let code that comes with the model run.
            pretrained: Start from its weights. Otherwise only its config and tokenizer are used.
            lm_config: Changes to that config, such as {n_layer: 12}.
            lora_rank: Train an adapter of this rank in place of the LM's weights. The run is then a guide too, which
                takes a weight.
        """
        super().__init__(**kwargs)
        if lm_config and pretrained:
            raise UserError("model.lm_config builds a new LM, so it needs --model.pretrained false.")
        require_at_least(0, "model", lora_rank=lora_rank)
        if lora_rank and not (pretrained and is_name(lm) and not base_of(portable_name(lm))):
            raise UserError("model.lora_rank needs a pretrained LM that is given by name, and is no adapter itself.")
        if pretrained:
            precision: Precision = "fp32"
            if lora_rank:  # The weights stay frozen, so they need no more bits than for sampling.
                precision = usual_precision(pick_device(self.load_on))
            start = trainable_lm(lm, self.load_on, trust_remote_code, precision)
        else:
            start = fresh_lm(lm, lm_config or {}, trust_remote_code)
            self.default_lr = _LR_FROM_SCRATCH
        self.is_pretrained = pretrained
        self.note_commit(lm)
        self.train_from(start, gradient_checkpointing)
        if lora_rank:
            with_lora(self.network, lora_rank)
            self.default_lr = LORA_LR

    def place(self, device: torch.device) -> None:
        """Cast the frozen weights beneath an adapter to bf16, on a GPU that has it."""
        dtype = dtype_of(usual_precision(device))
        if dtype == torch.float32:
            return
        for parameter in self.network.parameters():
            if not parameter.requires_grad and not is_quantised(parameter):
                parameter.data = parameter.data.to(dtype)

    def export(self, folder: str | os.PathLike[str], training: dict[str, Any] | None = None) -> None:
        """Write a folder that `transformers` loads: the whole LM, or its LoRA as a PEFT adapter."""
        folder = Path(folder)
        spec = {**self.origin, "chat": self.learns_from_chats}
        manifest = {"kind": "language_model", "language_model": spec, "training": training or {}}
        uses = [generating("--lm THIS_FOLDER")]
        if has_lora(self.network) and not expert_changes(self.network):
            uses.append(generating("--guide THIS_FOLDER:0.5"))
        readme = card(manifest, "A language model", "A causal LM, trained on the data below.", {}, uses)

        if not has_lora(self.network):
            write_lm_export(folder, self.network, self.tokens.tokenizer, manifest, readme)
            return
        base = private.withheld(self.origin["lm"], folder)
        is_transposed = stores_transposed(self.network)
        write_adapter(folder, lora_changes(self.network), base, is_transposed, expert_changes(self.network))
        write_export(folder, manifest, weights={}, card=readme, parts={})
