"""A residual energy, trained by NCE. It only scores: the DataModule brings real windows, and a callback negatives."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any, Literal

import torch
from lightning.pytorch import Callback
from torch import Tensor

from steerlet.callbacks.negatives import Negatives
from steerlet.errors import UserError, require_at_least
from steerlet.evaluation.held_out import HeldOut
from steerlet.generation.pool import Text
from steerlet.guide_base.saved import load_as
from steerlet.guides.energy.formatting import unformatted
from steerlet.guides.energy.guide import Energy, EnergySpec
from steerlet.guides.energy.lexical import LexicalEnergy
from steerlet.guides.energy.nce import nce_loss, nce_metrics, ranking_loss, ranking_metrics
from steerlet.guides.energy.networks import BidirectionalEnergy, CausalEnergy, EnergyNetwork, LightEnergy
from steerlet.guides.energy.windows import SEPARATOR
from steerlet.keys import integer
from steerlet.lightning_modules.base import FrozenLmModule
from steerlet.lm.loading import Model, is_name
from steerlet.models.devices import multiplies_in_bf16
from steerlet.models.names import portable_name
from steerlet.models.settings import DEFAULT_LM, Sampling
from steerlet.networks.backbones import (
    fresh_encoder,
    pretrained_backbone,
    save_activations,
    set_dropout,
    standardise_states,
)
from steerlet.networks.lora import LORA_LR, adapt_stored_experts, with_lora
from steerlet.storage import is_export
from steerlet.tokenization.tokens import Ids

# The networks that hold the frozen LM, and their learning rates.
_ON_THE_LM: dict[str, tuple[Any, float]] = {"light": (LightEnergy, 5e-4), "lexical": (LexicalEnergy, 2e-3)}
_LARGE_NETWORK = 10**7  # Parameters


def _earlier_energy(name: str, trust_remote_code: bool) -> Any:
    energy = load_as(name, Energy, device="cpu", trust_remote_code=trust_remote_code)
    if not isinstance(energy.network, BidirectionalEnergy):
        raise UserError(f"{name} is a {energy.spec.network} energy. Only a bidirectional one can be started from.")
    return energy


class ResidualEnergy(FrozenLmModule):
    usage = 'generate --energy {} --prompt "Some text"'
    brings = Negatives

    def __init__(
        self,
        lm: Model = DEFAULT_LM,
        network: Literal["bidirectional", "causal", "light", "lexical"] = "bidirectional",
        encoder: Model = "distilbert/distilroberta-base",
        pretrained: bool = True,
        encoder_config: dict[str, Any] | None = None,
        context_tokens: int | None = 24,
        freeze_embeddings: bool = True,
        dropout: float | None = 0.0,
        gradient_checkpointing: bool = False,
        trust_remote_code: bool = False,
        every_prefix: bool = False,
        for_writing: bool = False,
        lora_rank: int = 0,
        **kwargs: Any,
    ) -> None:
        """The LM and its energy.

        Args:
            lm: The frozen causal LM: a Hugging Face id or a folder.
            network: An encoder, a copy of the LM, a small head on the frozen LM's own states, or one on words and
                repeats.
            encoder: The bidirectional network: any Hugging Face encoder. With `pretrained` off, a config will do.
                Or the run of another bidirectional energy, to start from it.
            pretrained: Start the encoder from its weights. Otherwise it is built from its config.
            encoder_config: Changes to that config, such as {num_hidden_layers: 4}.
            context_tokens: How much of the prefix's end a transformer network reads; null is all of it. The LM and the
                light head always read all of it.
            freeze_embeddings: Leave a pretrained network's token embeddings as they are.
            dropout: A transformer network's dropout; null keeps its own. Within one epoch there is nothing to overfit.
            gradient_checkpointing: Save memory by computing activations twice.
            trust_remote_code: Let code that comes with a model run.
            every_prefix: Learn to score every prefix of a continuation, for resampling while writing.
            for_writing: Train it to choose text, and not for a perplexity: it is blind to formatting, learns by ranking
                NCE, and has `generate` sample as its negatives were.
            lora_rank: Train an adapter of this rank in place of a transformer network's weights. A causal network
                then shares the frozen LM's.
        """
        super().__init__(**kwargs)
        require_at_least(0, "model", context_tokens=context_tokens, lora_rank=lora_rank)
        if lora_rank and (network in _ON_THE_LM or (network == "bidirectional" and not pretrained)):
            raise UserError("model.lora_rank needs a pretrained network, causal or bidirectional. Leave it out.")
        if encoder_config and pretrained:
            raise UserError("model.encoder_config builds a new encoder, so it needs --model.pretrained false.")
        if every_prefix and (for_writing or network == "lexical"):
            raise UserError(
                "an energy for writing, or a lexical one, scores whole texts. Leave out model.every_prefix."
            )
        self.shared_rank = lora_rank if network == "causal" else 0
        self.hold(lm, trust_remote_code, only_samples=not (network in _ON_THE_LM or self.shared_rank))
        self.can_be_sharded = network not in _ON_THE_LM
        self.kind, self.context_tokens = network, None if network in _ON_THE_LM else context_tokens
        self.every_prefix, self.for_writing = every_prefix, for_writing
        self.loss, self.metrics = (ranking_loss, ranking_metrics) if for_writing else (nce_loss, nce_metrics)
        self.held_out = HeldOut(self.metrics)
        self.spec: EnergySpec

        self.network: EnergyNetwork
        if network in _ON_THE_LM:
            kind, self.default_lr = _ON_THE_LM[network]
            self.network = kind(self.lm)
            return
        is_fresh = network == "bidirectional" and not pretrained
        name = lm if network == "causal" else encoder
        name = portable_name(name) if is_name(name) else name
        start = (
            _earlier_energy(name, trust_remote_code) if network != "causal" and pretrained and is_export(name) else None
        )
        if self.shared_rank:
            self.network = CausalEnergy.on_lm(self.lm, lora_rank, context_tokens, every_prefix)
            backbone = self.network.backbone
        elif start:
            backbone, encoder_tokens = start.network.backbone.train(), start.network.input.target
            backbone.get_input_embeddings().requires_grad_(not freeze_embeddings)
        elif is_fresh:
            backbone, encoder_tokens = fresh_encoder(name, encoder_config or {}, self.tokens, trust_remote_code)
        else:
            backbone, encoder_tokens = pretrained_backbone(name, trust_remote_code, self.load_on)
            backbone.get_input_embeddings().requires_grad_(not freeze_embeddings)
        self.note_commit(name)
        if dropout is not None:
            set_dropout(backbone, dropout)
        if gradient_checkpointing:
            save_activations(backbone, name)
        self.default_lr = LORA_LR if lora_rank else 2e-4 if is_fresh else 5e-5
        if network == "bidirectional":
            self.network = BidirectionalEnergy(backbone, self.tokens, context_tokens, encoder_tokens, every_prefix)
            if start:
                self.network.score_like(start.network, start.spec.continuation_tokens)
            if lora_rank:
                with_lora(backbone, lora_rank)
        elif not lora_rank:
            standardise_states(backbone, self.tokens)
            self.network = CausalEnergy(backbone, self.tokens, context_tokens, every_prefix)

    def configure_callbacks(self) -> list[Callback]:
        return [] if self.generation_callback else [Negatives(**(self.task or {}).get("negatives", {}))]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        adapt_stored_experts(self, checkpoint["state_dict"])

    def configure_model(self) -> None:
        if self.device_mesh and isinstance(self.network, CausalEnergy):  # All ranks must make the same passes.
            self.network.least_sharing = math.inf
        super().configure_model()

    def task_of(self, data: Any, callbacks: Sequence[Callback]) -> dict[str, Any]:
        sampling = next((one.sampling for one in callbacks if isinstance(one, Negatives)), Sampling())
        window = {name: getattr(data, name) for name in ("prefix_tokens", "continuation_tokens")}
        window.update({"chat": True} if self.uses_template(data) else {})
        return {**window, "negatives": asdict(sampling), "is_conditional": getattr(data, "is_conditional", False)}

    def build(  # type: ignore[override]
        self,
        prefix_tokens: int,
        continuation_tokens: int,
        negatives: dict[str, float],
        is_conditional: bool = False,
        chat: bool = False,
    ) -> None:
        """The export records the task. Windows that cannot fit are refused."""
        fix = "Lower --data.prefix_tokens or --data.continuation_tokens."
        self.lm.check_room((self.tokens.bos is not None) + prefix_tokens, continuation_tokens, "a window's prefix", fix)
        if isinstance(self.network, BidirectionalEnergy):
            context = prefix_tokens if self.context_tokens is None else min(self.context_tokens, prefix_tokens)
            if context + continuation_tokens + 2 > self.network.input.limit:
                raise UserError(
                    f"the encoder reads {self.network.input.limit - 2} tokens, but would be given {context} + "
                    f"{continuation_tokens}. Lower --model.context_tokens or --data.continuation_tokens."
                )
        if isinstance(self.network, LexicalEnergy):
            self.network.window = continuation_tokens
        window = (prefix_tokens, continuation_tokens, self.context_tokens)
        task = (negatives, self.every_prefix, SEPARATOR if is_conditional else "")
        self.usage += " --chat" * chat
        kind = (chat, self.for_writing, self.shared_rank)
        self.spec = EnergySpec(self.kind, self.lm.name, self.lm.fingerprint, *window, *task, *kind)

    @property
    def takes_readings(self) -> bool:
        """Whether it scores from the LM's own states, which the sampler can hand over."""
        is_as_read = self.tokens.start == ([] if self.tokens.bos is None else [self.tokens.bos])
        return self.kind == "light" and is_as_read and not (self.spec.chat or self.for_writing)

    def guide(self) -> Energy:
        return Energy(self.network.to(self.lm.device) if self.kind in _ON_THE_LM else self.network, self.spec)

    def _groups(self, batch: dict[str, Any]) -> list[list[Ids]]:
        """A reply ends with EOS, whichever token ended its turn: that is how scorers are given it."""
        drawn = batch["negatives"]
        if self.spec.chat:
            drawn = [[Text.of(ids, self.lm.for_chat).shown for ids in group] for group in drawn]
        return [[real, *negatives] for real, negatives in zip(batch["real"], drawn, strict=True)]

    def _known(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {"reading": batch["reading"]} if "reading" in batch else {}

    def _texts(self, batch: dict[str, Any]) -> tuple[list[Ids], list[list[Ids]]]:
        texts = batch["prefixes"], self._groups(batch)
        return unformatted(self.tokens, *texts) if self.for_writing else texts

    def forward(self, batch: dict[str, Any]) -> Tensor:
        return self.network(*self._texts(batch), **self._known(batch))

    def _trained_scores(self, batch: dict[str, Any]) -> Tensor:
        if isinstance(self.network, LexicalEnergy):
            return self.network.experts(*self._texts(batch)).flatten(0, 1)
        return self._prefix_scores(batch) if self.every_prefix else self(batch)

    def _prefix_scores(self, batch: dict[str, Any]) -> Tensor:
        """A row of scores for each window and length. An encoder needs a pass for each length, so it draws one."""
        assert not isinstance(self.network, LexicalEnergy)
        size, groups = self.spec.continuation_tokens, self._groups(batch)
        if isinstance(self.network, BidirectionalEnergy):
            ends = [1 + integer("prefix", *key) % size for key in zip(batch["ids"], batch["refreshes"], strict=True)]
            cut = [[ids[:end] for ids in group] for group, end in zip(groups, ends, strict=True)]
            return self.network(batch["prefixes"], cut)
        running = self.network.running(batch["prefixes"], groups, **self._known(batch))
        return running[..., torch.arange(size).clamp(max=running.shape[2] - 1)].mT.flatten(0, 1)

    @property
    def _trains_in_bf16(self) -> bool:
        """A small network would spend on casts what its products save."""
        is_large = self.kind not in _ON_THE_LM and sum(p.numel() for p in self.parameters()) >= _LARGE_NETWORK
        return self.picks_precision and is_large and multiplies_in_bf16(self.device)

    def on_fit_start(self) -> None:
        """On a CPU in bf16, torch's fused attention has a backward pass several times slower than plain products."""
        if self._trains_in_bf16 and isinstance(self.network, BidirectionalEnergy):
            self.network.backbone.set_attn_implementation("eager")

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Tensor]:
        with torch.autocast("cpu", torch.bfloat16) if self._trains_in_bf16 else nullcontext():
            scores = self._trained_scores(batch)
        tokens = torch.tensor(len(batch["real"]) * scores.shape[1] * self.spec.continuation_tokens)
        return {**self.metrics(scores), "loss": self.loss(scores), "tokens": tokens}

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self.held_out.update(batch.get("rows"), self(batch))
