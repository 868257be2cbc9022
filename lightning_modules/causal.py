"""What the modules that train a whole causal LM share: its loss, and the perplexity of held-out text."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor

from steerlet.callbacks.shards import local_part
from steerlet.errors import UserError
from steerlet.evaluation.held_out import HeldOut
from steerlet.lightning_modules.base import GuideModule, parts_of_lm
from steerlet.lm.frozen import FrozenLM, context_limit
from steerlet.lm.linear import fuse_activations
from steerlet.models.quantised import is_quantised, quantised_maps
from steerlet.networks.backbones import save_activations
from steerlet.networks.lora import adapt_stored_experts, has_lora

_STAND_IN_TOKENS = 1024  # What a batch's nats are divided by until the step's tokens are known


def _perplexity(values: Tensor) -> dict[str, Tensor]:
    nats, tokens = values.double().sum(0)
    return {"loss": nats / tokens, "perplexity": (nats / tokens).exp()}


class CausalModule(GuideModule):
    """Its loss is the mean over all the tokens of a step, on every rank and in every accumulated batch."""

    default_lr = 5e-5
    usage = 'generate --lm {} --prompt "Some text"'
    is_pretrained = can_be_sharded = True
    origin: dict[str, Any]
    learns_from_chats = False
    _step_tokens: Tensor | None = None

    def train_from(self, start: FrozenLM, gradient_checkpointing: bool, network: Any = None) -> None:
        """`network` is what learns, if not all of `start`."""
        self.tokens, self.origin = start.tokens, {"lm": start.name, "fingerprint": start.fingerprint}
        if network is None:
            network = fuse_activations(start.model)
            for parameter in network.parameters():
                parameter.requires_grad_(not is_quantised(parameter))
        self.network: Any = network.train()
        self.limit = context_limit(self.network.config)
        self.held_out = HeldOut(_perplexity)
        if gradient_checkpointing:
            save_activations(self.network, start.name)

    def fingerprint(self) -> dict[str, str]:
        """Its export names the LM that it started from."""
        return {
            **super().fingerprint(),
            **(parts_of_lm(self.origin["fingerprint"]) if self.is_pretrained else {}),
        }

    def task_of(self, data: Any, callbacks: Sequence[Callback]) -> dict[str, Any]:
        self.check_room(getattr(data, "max_tokens", None) or 0)
        return {}

    def connect(self, data: Any, callbacks: Sequence[Callback] = ()) -> None:
        super().connect(data, callbacks)
        if quantised_maps(self.network) and not has_lora(self.network):  # A subclass may add its adapter in `build`.
            raise UserError(
                f"{self.origin['lm']} is quantised, so its own weights cannot be trained. "
                "Add --model.lora_rank 16 to train an adapter on it (QLoRA), or give the full-precision model."
            )
        self.learns_from_chats = self.uses_template(data)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["chat"] = self.learns_from_chats

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        adapt_stored_experts(self, checkpoint["state_dict"])
        self.learns_from_chats = checkpoint.get("chat", self.learns_from_chats)

    def check_room(self, max_tokens: int) -> None:
        if self.limit and (self.tokens.bos is not None) + max_tokens > self.limit:
            raise UserError(
                f"the context of {self.origin['lm']} holds {self.limit} tokens with BOS. Lower --data.max_tokens."
            )

    def logits(self, inputs: Tensor, present: Tensor, batch: dict[str, Any]) -> Tensor:
        return self.network(input_ids=inputs, attention_mask=present.long(), use_cache=False).logits

    def token_nats(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Each position's nats, which are 0 where it is not learned, and which positions are."""
        tokens = batch["tokens"]
        places = torch.arange(tokens.shape[1] - 1, device=tokens.device)
        present = places < batch["lengths"][:, None] - 1
        learned = present & (places >= batch["unlearned"][:, None]) if "unlearned" in batch else present
        logits = self.logits(tokens[:, :-1], present, batch).float()
        nats = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        return nats.view_as(learned) * learned, learned

    def forward(self, batch: dict[str, Any]) -> Tensor:
        """Each piece's nats and its number of learned tokens."""
        return torch.stack([part.sum(1) for part in self.token_nats(batch)], dim=1)

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Tensor]:
        nats, tokens = self(batch).sum(0)
        if self._batches_in_a_step == 1:
            return {"loss": nats / tokens, "tokens": tokens.detach()}
        self._step_tokens = tokens.detach() + (0 if self._step_tokens is None else self._step_tokens)
        return {"loss": nats / _STAND_IN_TOKENS, "nats": nats.detach(), "tokens": tokens.detach()}

    @property
    def _batches_in_a_step(self) -> int:
        return self.trainer.world_size * self.trainer.accumulate_grad_batches

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        """Only now are the step's tokens known. Lightning and DDP have divided by its batches."""
        if self._step_tokens is not None:
            total: Any = self.trainer.strategy.reduce(self._step_tokens, reduce_op="sum")
            gradients = [local_part(parameter.grad) for parameter in self.parameters() if parameter.grad is not None]
            torch._foreach_mul_(gradients, _STAND_IN_TOKENS * self._batches_in_a_step / total)
            self._step_tokens = None

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self.held_out.update(batch.get("rows"), self(batch))
