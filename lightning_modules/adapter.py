"""The LightningModule that trains every adapter. Its loss is an objective's, and the anchor's KL:

    loss = what to learn, on the requests where it should act  +  λ · KL(p ‖ q), on those where it should not

p is the plain LM, and q the LM under the adapter. The DataModule brings examples, and the `Sampler` callback the
replies that the objective asks for. A recipe's subclass only names its settings and builds its objective.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule
from torch import Tensor

from steerlet.calibration.anchor import adapted_penalty, anchor_kl
from steerlet.callbacks.sampler import ScoredReply
from steerlet.console import notice, progress
from steerlet.data.settings import Split
from steerlet.datamodules.loaders import ExampleBatch
from steerlet.errors import UserError, require_at_least
from steerlet.evaluation.held_out import HeldOut
from steerlet.generation.prompts import Prompt
from steerlet.guides.adapter import Adapter, AdapterSpec
from steerlet.lightning_modules.anchored import AnchoredModule
from steerlet.lightning_modules.objectives.base import Objective
from steerlet.lm.low_rank import changed, residual_maps, shape_of, stores_transposed
from steerlet.lm.replies import reply_log_probs
from steerlet.lm.residual import decoder_layers
from steerlet.models.adapters import has_adapter
from steerlet.networks.lora import Lora

#: A batch has one request of the anchor for so many examples.
_EXAMPLES_FOR_AN_ANCHOR = 2
#: Training sees the anchor's requests, and the budget is for others. So it aims at this share of the budget.
_SHARE_OF_THE_BUDGET = 0.5
#: The bounds of a KL's weight in the loss
_LEAST_PENALTY = 0.25
_MOST_PENALTY = 64.0
#: A strength below this is worth a notice.
_MUCH_WEAKER = 0.8


class AdapterModule(AnchoredModule):
    """Trains a LoRA on a frozen LM, by the objective that a subclass builds."""

    default_lr = 1e-3
    can_be_sharded = True
    guide_type: type[Adapter] = Adapter
    #: The name of its recipe
    recipe: str
    #: The share of the LM's layers, from the top, that get the adapter. The backward pass ends below them.
    share_of_layers = 0.5
    #: The most KL, in nats a token, at which the objective's own KL is held. With None that KL has a weight of 1.
    kl_budget: float | None = None
    #: What the adapter is multiplied by at weight 1
    strength: Tensor
    #: λ: the weight of the anchor's KL in the loss, which follows that KL toward its budget
    anchor_penalty: Tensor
    #: The same for the objective's own KL, where there is a `kl_budget`
    kl_penalty: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if has_adapter(self.lm.model):
            raise UserError(f"{self.lm.name} is an adapter itself. Merge it into its base first, and give that.")
        self.held_out = HeldOut(self._metrics)
        for name in ("strength", "anchor_penalty", "kl_penalty"):
            self.register_buffer(name, torch.tensor(1.0))

    def add_adapter(self, rank: int, teachers: Sequence[str] = (), system: str | None = None) -> None:
        """Build the LoRA and its spec. `teachers` and `system` only say, for its card, what it learns from.

        It goes on the last linear map of attention and of the MLP, which no engine's converter reorders.
        """
        require_at_least(1, "model", rank=rank)
        model = self.lm.model
        depth = len(decoder_layers(model))
        first_layer = depth - math.ceil(self.share_of_layers * depth)
        modules = {}
        for layer in range(first_layer, depth):
            for name in residual_maps(model, layer):
                modules[name] = list(shape_of(model.get_submodule(name)))
        self.network = Lora(modules, rank)
        self.spec: AdapterSpec = self.guide_type.spec_type(
            lm=self.lm.name,
            fingerprint=self.lm.fingerprint,
            modules=modules,
            rank=rank,
            is_transposed=stores_transposed(model),
            teachers=list(teachers),
            system=system,
            recipe=self.recipe,
        )

    def build_objective(self) -> Objective:
        """What this recipe's adapter learns from."""
        raise NotImplementedError

    @cached_property
    def objective(self) -> Objective:
        """The objective, which is built when first needed, so a checkpoint opens without its teacher or reward."""
        return self.build_objective()

    @property
    def batches_in_a_round(self) -> int:  # type: ignore[override]
        return self.objective.batches_in_a_round

    def task_of(self, data: LightningDataModule, callbacks: Sequence[Callback]) -> dict[str, Any]:
        return {"chat": self.uses_template(data)}

    def build(self, chat: bool = False, **_: Any) -> None:
        self.spec = replace(self.spec, chat=chat)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if "network.of_states" in checkpoint["state_dict"]:
            raise UserError(
                "this checkpoint holds a change to the output layer, and no adapter. For its guide, run: "
                "steerlet train --config RUN/config.yaml"
            )
        super().on_load_checkpoint(checkpoint)

    def current_adapter(self, weight: float) -> Adapter:
        """The adapter as trained so far, times `weight`. It is a copy, as under FSDP it is whole only for a moment."""
        with self.unsharded():
            return self.guide_type(self.network, self.spec).times(weight)

    def guide(self) -> Adapter:
        """The adapter at its chosen strength, as it is exported."""
        return self.current_adapter(float(self.strength))

    def adapted(self, weight: float) -> AbstractContextManager[None]:
        """A context in which the LM runs under the adapter at that weight, and autograd reaches the adapter."""
        return changed(self.running_lm.model, self.network.times(weight))

    def shown_prompts(self, count: int) -> list[Prompt]:
        examples = self.data.held_out["validation"][:count]
        return self.data.collate(examples)["prompts"]

    @property
    def _sign(self) -> int:
        """The adapter's weight in this step: the objective's signs take turns."""
        signs = self.objective.signs
        return signs[self.global_step % len(signs)]

    def samples_for(self, examples: ExampleBatch, is_held_out: bool) -> list[list[ScoredReply]]:
        """The replies that the objective wants for each example. The sampler calls it before each batch."""
        if is_held_out:
            return self.objective.held_out_samples(examples, float(self.strength))
        return self.objective.training_samples(examples, self._sign)

    def _penalised(self, kl: Tensor, penalty: Tensor, budget: float) -> Tensor:
        """The term penalty · kl. The penalty then steps, in place, toward one that holds the KL at its budget."""
        term = penalty.clone() * kl  # The backward pass needs the penalty as it was.
        next_penalty = adapted_penalty(penalty, self.rank_mean(kl), budget)
        penalty.copy_(next_penalty.clamp(_LEAST_PENALTY, _MOST_PENALTY))
        return term

    def _anchor_kl(self, batch_size: int, batch_idx: int) -> Tensor:
        """KL(p ‖ q) in nats a token, along the plain LM's replies to this batch's requests of the anchor."""
        rows = self.anchor_replies(batch_idx, math.ceil(batch_size / _EXAMPLES_FOR_AN_ANCHOR))
        with self.adapted(self._sign):
            log_q = reply_log_probs(self.reading_lm, [row.reply for row in rows])
        return self.objective.per_token(anchor_kl(rows, log_q))

    def training_step(self, batch: ExampleBatch, batch_idx: int) -> dict[str, Tensor]:
        # The LM runs in the precision of `model.precision`, whatever the trainer's is.
        with torch.autocast(self.device.type, enabled=False):
            losses = self.objective.losses(batch, self._sign)
            loss = losses.loss
            metrics = dict(losses.metrics or {})
            metrics["tokens"] = loss.new_tensor(losses.tokens)

            if losses.kl is not None:
                metrics["kl"] = losses.kl.detach()
                if self.kl_budget is None:
                    loss = loss + losses.kl
                else:
                    loss = loss + self._penalised(losses.kl, self.kl_penalty, self.kl_budget)

            if self.keep_kl is not None:
                kl = self._anchor_kl(len(batch["samples"]), batch_idx)
                metrics["keep_kl"] = kl.detach()
                loss = loss + self._penalised(kl, self.anchor_penalty, _SHARE_OF_THE_BUDGET * self.keep_kl)
        return {"loss": loss, **metrics}

    def strongest_within_recipe_budget(self, adapter: Adapter, most: float) -> float:
        """The largest strength up to `most` that a recipe's further limits allow, beside the anchor's."""
        return most

    def choose_strength(self) -> None:
        """Make weight 1 the adapter as it was trained, or else as much of it as keeps to its budgets."""
        adapter = self.current_adapter(1.0)
        strength = 1.0
        with progress("Choosing the strength", len(self.objective.signs) + 1) as advance:
            for sign in self.objective.signs:
                if self.keep_kl is not None:
                    signed_adapter = adapter.times(sign)
                    strength = self.anchor().strongest(signed_adapter.times, self.keep_kl, most=strength)
                advance(1)
            strength = self.strongest_within_recipe_budget(adapter, strength)
        self.strength.fill_(self.trainer.strategy.broadcast(strength))  # The ranks' rounding may differ.
        if self.strength < _MUCH_WEAKER:
            notice(f"To keep to its budget, weight 1 is {self.strength:.0%} of what the adapter has learned.")

    def validation_step(self, batch: ExampleBatch, batch_idx: int) -> None:
        with torch.autocast(self.device.type, enabled=False):
            values = self.objective.held_out_values(batch, float(self.strength))
            self.held_out.update(batch.get("rows"), values)

    def _metrics(self, values: Tensor) -> dict[str, Tensor]:
        """The objective's metrics of a split, with the anchor's KL and the strength."""
        metrics = self.objective.metrics(values)
        if self.keep_kl is not None:
            split: Split = "test" if self.trainer.testing else "validation"
            drift = self.anchor().drift(self.guide(), split)
            metrics["keep_kl"] = values.new_tensor(drift.mean)
        metrics["strength"] = self.strength
        return metrics

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        if not self.trainer.sanity_checking:
            self.objective.check(self.held_out.gathered)
