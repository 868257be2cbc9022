"""Plain fine-tuning of a causal LM: the baseline that every guide has to answer to."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steerlet.errors import UserError
from steerlet.evaluation.held_out import HeldOut
from steerlet.lightning_modules.base import GuideModule
from steerlet.lm.frozen import context_limit, load_lm
from steerlet.lm.settings import DEFAULT_LM
from steerlet.models import export
from steerlet.models.backbones import save_activations
from steerlet.models.cards import language_model_card
from steerlet.storage import write_json


def _perplexity(values: Tensor) -> dict[str, Tensor]:
    nats, tokens = values.double().sum(0)
    return {"loss": nats / tokens, "perplexity": (nats / tokens).exp()}


class LanguageModel(GuideModule):
    default_lr = 5e-5

    def __init__(
        self, lm: str = DEFAULT_LM, gradient_checkpointing: bool = False, trust_remote_code: bool = False, **kwargs: Any
    ) -> None:
        """The LM that is fine-tuned.

        Args:
            lm: A causal LM to start from: a Hugging Face id or a folder.
            gradient_checkpointing: Save memory by computing activations twice.
            trust_remote_code: Let code that comes with the model run.
        """
        super().__init__(**kwargs)
        start = load_lm(lm, device="cpu", trust_remote_code=trust_remote_code)
        self.tokens, self.origin = start.tokens, {"lm": start.name, "fingerprint": start.fingerprint}
        self.network = start.model.train().requires_grad_(True)
        self.held_out = HeldOut(_perplexity)
        if gradient_checkpointing:
            save_activations(self.network, start.name)

    def set_task(self, max_tokens: int) -> None:
        limit = context_limit(self.network.config)
        if limit and len(self.tokens.start) + max_tokens > limit:
            raise UserError(
                f"the context of {self.origin['lm']} holds {limit} tokens with BOS. Lower --data.max_tokens."
            )

    def export(self, folder: Path, training: dict[str, Any]) -> None:
        """It is also a folder that `transformers` loads."""
        # The config's own save_pretrained would drop the name of the weights.
        write_json(
            folder / "config.json",
            {**json.loads(self.network.config.to_json_string()), "transformers_weights": export.WEIGHTS},
        )
        tied = dict(self.network.named_parameters(remove_duplicate=False)).keys() - dict(
            self.network.named_parameters()
        )
        weights = {name: tensor for name, tensor in self.network.state_dict().items() if name not in tied}
        manifest = {"kind": "language_model", "language_model": self.origin, "training": training}
        parts = {".": [self.network.generation_config, self.tokens.tokenizer]}
        export.write_export(folder, manifest, weights, language_model_card(manifest), parts)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        """Each piece's nats and its number of predicted tokens."""
        tokens = batch["tokens"]
        present = torch.arange(tokens.shape[1] - 1, device=tokens.device) < batch["lengths"][:, None] - 1
        logits = self.network(input_ids=tokens[:, :-1], attention_mask=present.long(), use_cache=False).logits
        nats = torch.nn.functional.cross_entropy(
            logits.float().flatten(0, 1), tokens[:, 1:].flatten(), reduction="none"
        )
        return torch.stack([(nats.view_as(present) * present).sum(1), present.sum(1)], dim=1)

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Tensor]:
        nats, tokens = self(batch).sum(0)
        return {"loss": nats / tokens, "tokens": tokens.detach()}

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self.held_out.update(batch["rows"], self(batch))
