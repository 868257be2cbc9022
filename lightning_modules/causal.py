"""What the modules that train a whole causal LM share: its loss, and the perplexity of held-out text."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningDataModule
from torch import Tensor

from steerlet.callbacks.shards import local_part
from steerlet.errors import UserError
from steerlet.evaluation.held_out import HeldOut
from steerlet.lightning_modules.base import GuideModule, parts_of_lm
from steerlet.lm.frozen import FrozenLM, context_limit
from steerlet.lm.linear import fuse_elementwise
from steerlet.models.quantised import is_quantised, quantised_maps
from steerlet.networks.backbones import enable_gradient_checkpointing
from steerlet.networks.lora import adapt_stored_experts, has_lora

_STAND_IN_TOKENS = 1024  # What a batch's nats are divided by until the step's tokens are known


class TokenNats(NamedTuple):
    """The loss at each position of a batch, [pieces, T] each.

    Attributes:
        nats: The next token's negative log-probability, or 0 where that is not learned.
        learned: Whether it is. Padding and prompts are not.
    """

    nats: Tensor
    learned: Tensor


def _perplexity(values: Tensor) -> dict[str, Tensor]:
    """The held-out metrics, from [pieces, 2]: each piece's nats and its number of learned tokens."""
    nats, tokens = values.double().sum(0)
    return {"loss": nats / tokens, "perplexity": (nats / tokens).exp()}


class CausalModule(GuideModule):
    """Trains on next-token prediction. The loss is the mean over a step's tokens, on all ranks and in all batches."""

    default_lr = 5e-5
    usage = 'generate --lm {} --prompt "Some text"'
    can_be_sharded = True
    is_pretrained = True
    #: The name and the fingerprint of the LM that it started from
    origin: dict[str, Any]
    learns_from_chats = False
    #: The learned tokens in this rank's batches of the current step so far
    _step_tokens: Tensor | None = None

    def train_from(self, start: FrozenLM, gradient_checkpointing: bool, network: Any = None) -> None:
        """Make the LM `start` this module's network, and unfreeze it. `network` is what learns, if not all of it."""
        self.tokens = start.tokens
        self.origin = {"lm": start.name, "fingerprint": start.fingerprint}
        if network is None:
            network = fuse_elementwise(start.model)
            for parameter in network.parameters():
                parameter.requires_grad_(not is_quantised(parameter))
        self.network: Any = network.train()
        self.limit = context_limit(self.network.config)
        self.held_out = HeldOut(_perplexity)
        if gradient_checkpointing:
            enable_gradient_checkpointing(self.network, start.name)

    def fingerprint(self) -> dict[str, str]:
        """The run's fingerprint, with that of the LM that it started from, which its export names."""
        fingerprint = super().fingerprint()
        if self.is_pretrained:
            fingerprint.update(parts_of_lm(self.origin["fingerprint"]))
        return fingerprint

    def task_of(self, data: LightningDataModule, callbacks: Sequence[Callback]) -> dict[str, Any]:
        self.check_room(getattr(data, "max_tokens", None) or 0)
        return {}

    def connect(self, data: LightningDataModule, callbacks: Sequence[Callback] = ()) -> None:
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
        """Refuse pieces of text that do not fit in the LM's context."""
        needed = max_tokens
        if self.tokens.bos is not None:
            needed += 1
        if self.limit and needed > self.limit:
            raise UserError(
                f"the context of {self.origin['lm']} holds {self.limit} tokens with BOS. Lower --data.max_tokens."
            )

    def logits(self, inputs: Tensor, present: Tensor, batch: dict[str, Any]) -> Tensor:
        """The logits [pieces, T, vocabulary] after `inputs` [pieces, T]. `present` is False at padding."""
        return self.network(input_ids=inputs, attention_mask=present.long(), use_cache=False).logits

    def token_nats(self, batch: dict[str, Any]) -> TokenNats:
        """The loss at each position of a batch, whose `tokens` are padded on the right."""
        inputs = batch["tokens"][:, :-1]  # [pieces, T]
        targets = batch["tokens"][:, 1:]
        positions = torch.arange(inputs.shape[1], device=inputs.device)
        present = positions < batch["lengths"][:, None] - 1
        learned = present
        if "unlearned" in batch:  # How many positions of each piece predict its prompt
            learned = present & (positions >= batch["unlearned"][:, None])
        logits = self.logits(inputs, present, batch).float()
        nats = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return TokenNats(nats.view_as(learned) * learned, learned)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        """Each piece's nats and its number of learned tokens, [pieces, 2]."""
        nats, learned = self.token_nats(batch)
        return torch.stack([nats.sum(1), learned.sum(1)], dim=1)

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Tensor]:
        nats, tokens = self(batch).sum(0)
        if self._batches_in_a_step == 1:
            return {"loss": nats / tokens, "tokens": tokens.detach()}
        if self._step_tokens is None:
            self._step_tokens = tokens.detach().clone()  # Reducing it over ranks changes it in place.
        else:
            self._step_tokens = self._step_tokens + tokens.detach()
        return {"loss": nats / _STAND_IN_TOKENS, "nats": nats.detach(), "tokens": tokens.detach()}

    @property
    def _batches_in_a_step(self) -> int:
        return self.trainer.world_size * self.trainer.accumulate_grad_batches

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        """Rescale the gradients to a mean over the step's tokens, which are known only now.

        Lightning and DDP have divided by the step's batches, and `training_step` by a stand-in.
        """
        if self._step_tokens is None:
            return
        total_tokens: Any = self.trainer.strategy.reduce(self._step_tokens, reduce_op="sum")
        gradients = [local_part(parameter.grad) for parameter in self.parameters() if parameter.grad is not None]
        torch._foreach_mul_(gradients, _STAND_IN_TOKENS * self._batches_in_a_step / total_tokens)
        self._step_tokens = None

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self.held_out.update(batch.get("rows"), self(batch))
