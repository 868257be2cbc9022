"""Plain training of a causal LM: the baseline that every guide has to answer to."""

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
from steerlet.models.settings import DEFAULT_LM
from steerlet.networks.backbones import fresh_lm
from steerlet.networks.lora import LORA_LR, expert_changes, has_lora, lora_changes, with_lora


class LanguageModel(CausalModule):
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
            precision = usual_precision(pick_device(self.load_on)) if lora_rank else "fp32"
            start = trainable_lm(lm, self.load_on, trust_remote_code, precision)
        else:
            start, self.default_lr = fresh_lm(lm, lm_config or {}, trust_remote_code), 6e-4
        self.is_pretrained = pretrained
        self.note_commit(lm)
        self.train_from(start, gradient_checkpointing)
        if lora_rank:
            with_lora(self.network, lora_rank)
            self.default_lr = LORA_LR

    def place(self, device: torch.device) -> None:
        """The weights beneath an adapter are frozen, so on a GPU they are in bf16."""
        dtype = dtype_of(usual_precision(device))
        if dtype == torch.float32:
            return
        for parameter in self.network.parameters():
            if not parameter.requires_grad and not is_quantised(parameter):
                parameter.data = parameter.data.to(dtype)

    def export(self, folder: Any, training: dict[str, Any] | None = None) -> None:
        spec = {**self.origin, "chat": self.learns_from_chats}
        manifest = {"kind": "language_model", "language_model": spec, "training": training or {}}
        about, uses = "A causal LM, trained on the data below.", [generating("--lm THIS_FOLDER")]
        if has_lora(self.network) and not expert_changes(self.network):
            uses.append(generating("--guide THIS_FOLDER:0.5"))
        text = card(manifest, "A language model", about, {}, uses)
        if not has_lora(self.network):
            return write_lm_export(Path(folder), self.network, self.tokens.tokenizer, manifest, text)
        changes = lora_changes(self.network)
        base = private.withheld(self.origin["lm"], Path(folder))
        write_adapter(Path(folder), changes, base, stores_transposed(self.network), expert_changes(self.network))
        write_export(Path(folder), manifest, {}, text, {})
