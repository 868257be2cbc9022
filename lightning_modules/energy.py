"""A residual energy, trained by NCE (Deng et al., ICLR 2020, arXiv 2004.11714).

The module only scores. The DataModule supplies prefixes with their real continuations, and the `Negatives` callback
adds the LM's samples for the same prefixes.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from typing import Any, Literal, NamedTuple, Protocol

import torch
from lightning.pytorch import Callback
from torch import Tensor

from steerlet.callbacks.negatives import Negatives
from steerlet.errors import UserError, require_at_least
from steerlet.evaluation.held_out import HeldOut
from steerlet.generation.pool import Text
from steerlet.guide_base.saved import load_as
from steerlet.guides.energy.formatting import unformatted
from steerlet.guides.energy.guide import Energy
from steerlet.guides.energy.lexical import LexicalEnergy
from steerlet.guides.energy.nce import nce_loss, nce_metrics, ranking_loss, ranking_metrics
from steerlet.guides.energy.networks import BidirectionalEnergy, CausalEnergy, EnergyNetwork, LightEnergy
from steerlet.guides.energy.settings import EnergySpec
from steerlet.guides.energy.windows import SEPARATOR
from steerlet.keys import integer
from steerlet.lightning_modules.base import FrozenLmModule
from steerlet.lm.loading import Model, is_name
from steerlet.models.devices import multiplies_in_bf16
from steerlet.models.names import portable_name
from steerlet.models.settings import DEFAULT_LM, Sampling
from steerlet.networks.backbones import (
    enable_gradient_checkpointing,
    fresh_encoder,
    pretrained_backbone,
    set_dropout,
    standardise_states,
)
from steerlet.networks.lora import LORA_LR, adapt_stored_experts, with_lora
from steerlet.storage import is_export
from steerlet.tokenization.tokens import Ids, Tokens

_ON_THE_LM = ("light", "lexical")  # The networks that hold the frozen LM, and have no transformer of their own
_LARGE_NETWORK = 10**7  # Parameters

# Default learning rates
_LIGHT_LR = 5e-4
_LEXICAL_LR = 2e-3
_PRETRAINED_LR = 5e-5
_FROM_SCRATCH_LR = 2e-4

_ENCODER_MARKS = 2  # An encoder's input opens and closes with a special token.


class _WindowData(Protocol):
    """What an energy needs to know of its DataModule."""

    prefix_tokens: int
    continuation_tokens: int


class _Start(NamedTuple):
    """The transformer that a network starts from, its tokenizer, and the trained energy that it came from, if any."""

    backbone: Any
    tokens: Tokens
    energy: Energy | None = None


def _pretrained_start(name: Model, network: str, trust_remote_code: bool, device: str) -> _Start:
    """A pretrained transformer. An encoder may also be the one inside an earlier energy."""
    if network == "causal" or not is_export(name):
        return _Start(*pretrained_backbone(name, trust_remote_code, device))
    energy = load_as(name, Energy, device="cpu", trust_remote_code=trust_remote_code)
    if not isinstance(energy.network, BidirectionalEnergy):
        raise UserError(f"{name} is a {energy.spec.network} energy. Only a bidirectional one can be started from.")
    return _Start(energy.network.backbone.train(), energy.network.input.target, energy)


class ResidualEnergy(FrozenLmModule):
    """Trains a network's score s = −E to tell real continuations from the frozen LM's samples."""

    usage = 'generate --energy {} --prompt "Some text"'
    default_callback = Negatives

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
        is_from_scratch = network == "bidirectional" and not pretrained
        if lora_rank and (network in _ON_THE_LM or is_from_scratch):
            raise UserError("model.lora_rank needs a pretrained network, causal or bidirectional. Leave it out.")
        if encoder_config and pretrained:
            raise UserError("model.encoder_config builds a new encoder, so it needs --model.pretrained false.")
        if every_prefix and (for_writing or network == "lexical"):
            raise UserError(
                "an energy for writing, or a lexical one, scores whole texts. Leave out model.every_prefix."
            )

        self.kind = network
        self.every_prefix = every_prefix
        self.for_writing = for_writing
        self.context_tokens = None if network in _ON_THE_LM else context_tokens
        self.can_be_sharded = network not in _ON_THE_LM
        #: The rank of a causal network that is an adapter on the frozen LM's own weights, or else 0.
        self.shared_rank = lora_rank if network == "causal" else 0
        needs_lm_weights = network in _ON_THE_LM or self.shared_rank > 0
        self.hold(lm, trust_remote_code, only_samples=not needs_lm_weights)

        self.loss = ranking_loss if for_writing else nce_loss
        self.metrics = ranking_metrics if for_writing else nce_metrics
        self.held_out = HeldOut(self.metrics)
        self.spec: EnergySpec

        self.network: EnergyNetwork
        if network == "light":
            self.network = LightEnergy(self.lm)
            self.default_lr = _LIGHT_LR
            return
        if network == "lexical":
            self.network = LexicalEnergy(self.lm)
            self.default_lr = _LEXICAL_LR
            return

        # The other networks are transformers.
        name = lm if network == "causal" else encoder
        if is_name(name):
            name = portable_name(name)
        if self.shared_rank:
            self.network = CausalEnergy.on_lm(self.lm, lora_rank, context_tokens, every_prefix)
            start = _Start(self.network.backbone, self.tokens)
        elif is_from_scratch:
            start = _Start(*fresh_encoder(name, encoder_config or {}, self.tokens, trust_remote_code))
        else:
            start = _pretrained_start(name, network, trust_remote_code, self.load_on)
            start.backbone.get_input_embeddings().requires_grad_(not freeze_embeddings)
        self.note_commit(name)
        if dropout is not None:
            set_dropout(start.backbone, dropout)
        if gradient_checkpointing:
            enable_gradient_checkpointing(start.backbone, name)

        if network == "bidirectional":
            self.network = self._bidirectional_network(start, lora_rank)
        elif not self.shared_rank:
            standardise_states(start.backbone, self.tokens)
            self.network = CausalEnergy(start.backbone, self.tokens, context_tokens, every_prefix)

        if lora_rank:
            self.default_lr = LORA_LR
        elif is_from_scratch:
            self.default_lr = _FROM_SCRATCH_LR
        else:
            self.default_lr = _PRETRAINED_LR

    def _bidirectional_network(self, start: _Start, lora_rank: int) -> BidirectionalEnergy:
        network = BidirectionalEnergy(start.backbone, self.tokens, self.context_tokens, start.tokens, self.every_prefix)
        if start.energy:
            network.score_like(start.energy.network, start.energy.spec.continuation_tokens)
        if lora_rank:
            with_lora(start.backbone, lora_rank)
        return network

    def configure_callbacks(self) -> list[Callback]:
        """Unless the Trainer has one, a `Negatives` that samples as the stored task says."""
        if self.generation_callback:
            return []
        sampling = self.task.get("negatives", {}) if self.task else {}
        return [Negatives(**sampling)]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        adapt_stored_experts(self, checkpoint["state_dict"])

    def configure_model(self) -> None:
        if self.device_mesh and isinstance(self.network, CausalEnergy):  # All ranks must make the same passes.
            self.network.least_sharing = math.inf
        super().configure_model()

    def task_of(self, data: _WindowData, callbacks: Sequence[Callback]) -> dict[str, Any]:  # type: ignore[override]
        """The windows' lengths and form, and how the negatives are sampled."""
        task: dict[str, Any] = {"prefix_tokens": data.prefix_tokens, "continuation_tokens": data.continuation_tokens}
        if self.uses_template(data):
            task["chat"] = True
        samplings = [callback.sampling for callback in callbacks if isinstance(callback, Negatives)]
        task["negatives"] = asdict(samplings[0] if samplings else Sampling())
        task["is_conditional"] = getattr(data, "is_conditional", False)
        return task

    def _check_room(self, prefix_tokens: int, continuation_tokens: int) -> None:
        """Refuse windows that the LM or the encoder cannot hold."""
        bos_tokens = 0 if self.tokens.bos is None else 1
        fix = "Lower --data.prefix_tokens or --data.continuation_tokens."
        self.lm.check_room(bos_tokens + prefix_tokens, continuation_tokens, "a window's prefix", fix)
        if not isinstance(self.network, BidirectionalEnergy):
            return
        context_tokens = prefix_tokens
        if self.context_tokens is not None:
            context_tokens = min(self.context_tokens, prefix_tokens)
        room = self.network.input.limit - _ENCODER_MARKS
        if context_tokens + continuation_tokens > room:
            raise UserError(
                f"the encoder reads {room} tokens, but would be given {context_tokens} + "
                f"{continuation_tokens}. Lower --model.context_tokens or --data.continuation_tokens."
            )

    def build(  # type: ignore[override]
        self,
        prefix_tokens: int,
        continuation_tokens: int,
        negatives: dict[str, float],
        is_conditional: bool = False,
        chat: bool = False,
    ) -> None:
        """Record the task in the spec, which the export holds."""
        self._check_room(prefix_tokens, continuation_tokens)
        if isinstance(self.network, LexicalEnergy):
            self.network.window = continuation_tokens
        if chat:
            self.usage += " --chat"
        self.spec = EnergySpec(
            network=self.kind,
            lm=self.lm.name,
            fingerprint=self.lm.fingerprint,
            prefix_tokens=prefix_tokens,
            continuation_tokens=continuation_tokens,
            context_tokens=self.context_tokens,
            negatives=negatives,
            every_prefix=self.every_prefix,
            separator=SEPARATOR if is_conditional else "",
            chat=chat,
            for_writing=self.for_writing,
            lora_rank=self.shared_rank,
        )

    @property
    def takes_readings(self) -> bool:
        """Whether the network scores from the LM's states of the very ids that were sampled.

        The sampler can then hand those states over, which saves a pass.
        """
        if self.kind != "light" or self.spec.chat or self.for_writing:
            return False
        bos = [] if self.tokens.bos is None else [self.tokens.bos]
        return self.tokens.start == bos  # The sampler's context opens with `start`, and the network's with BOS.

    def guide(self) -> Energy:
        if self.kind in _ON_THE_LM:
            self.network.to(self.lm.device)
        return Energy(self.network, self.spec)

    def _groups(self, batch: dict[str, Any]) -> list[list[Ids]]:
        """For each prefix, its real continuation and then its negatives."""
        groups = []
        for real, negatives in zip(batch["real"], batch["negatives"], strict=True):
            if self.spec.chat:
                # A reply ends with EOS, whichever token ended its turn: that is how scorers are given it.
                negatives = [Text.of(ids, self.lm.for_chat).shown for ids in negatives]
            groups.append([real, *negatives])
        return groups

    def _reading(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The keyword that gives the network the sampler's states, where the batch has them."""
        return {"reading": batch["reading"]} if "reading" in batch else {}

    def _texts(self, batch: dict[str, Any]) -> tuple[list[Ids], list[list[Ids]]]:
        """The prefixes and their groups of continuations, as the network is to read them."""
        groups = self._groups(batch)
        if self.for_writing:
            return unformatted(self.tokens, batch["prefixes"], groups)
        return batch["prefixes"], groups

    def forward(self, batch: dict[str, Any]) -> Tensor:
        """The scores s of whole continuations, as [prefixes, 1 + negatives]."""
        prefixes, groups = self._texts(batch)
        return self.network(prefixes, groups, **self._reading(batch))

    def _training_scores(self, batch: dict[str, Any]) -> Tensor:
        """The scores that the loss is taken of, as [rows, 1 + negatives]. A window may give several rows."""
        if isinstance(self.network, LexicalEnergy):
            prefixes, groups = self._texts(batch)
            return self.network.experts(prefixes, groups).flatten(0, 1)  # Each expert learns alone, in its own rows.
        if self.every_prefix:
            return self._partial_scores(batch)
        return self(batch)

    def _partial_scores(self, batch: dict[str, Any]) -> Tensor:
        """The scores of continuations that are cut short, with a row for each window and length.

        NCE on these has the optimum s(y_≤t) = log p_data(y_≤t) − log P(y_≤t), which is the ideal twist for sequential
        Monte Carlo (Zhao et al., 2024, arXiv 2404.17546).
        """
        assert not isinstance(self.network, LexicalEnergy)
        longest = self.spec.continuation_tokens
        groups = self._groups(batch)
        if isinstance(self.network, BidirectionalEnergy):
            # An encoder needs a pass for each length, so one length is drawn for each window.
            shortened = []
            for group, window_id, epoch in zip(groups, batch["ids"], batch["epochs"], strict=True):
                length = 1 + integer("prefix", window_id, epoch) % longest
                shortened.append([ids[:length] for ids in group])
            return self.network(batch["prefixes"], shortened)
        running = self.network.running(batch["prefixes"], groups, **self._reading(batch))  # [prefixes, group, T]
        positions = torch.arange(longest).clamp(max=running.shape[2] - 1)  # Past the end, a score stays as it is.
        return running[..., positions].mT.flatten(0, 1)

    @property
    def _trains_in_bf16(self) -> bool:
        """Whether to autocast on a CPU. A small network would spend on casts what its products save."""
        if self.kind in _ON_THE_LM:
            return False
        is_large = sum(parameter.numel() for parameter in self.parameters()) >= _LARGE_NETWORK
        return self.picks_precision and is_large and multiplies_in_bf16(self.device)

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast("cpu", torch.bfloat16) if self._trains_in_bf16 else nullcontext()

    def on_fit_start(self) -> None:
        # On a CPU in bf16, torch's fused attention has a backward pass several times slower than plain products.
        if self._trains_in_bf16 and isinstance(self.network, BidirectionalEnergy):
            self.network.backbone.set_attn_implementation("eager")

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Tensor]:
        with self._autocast():
            scores = self._training_scores(batch)
        logged = self.metrics(scores)
        logged["loss"] = self.loss(scores)  # The metrics' own has no gradient.
        continuations = len(batch["real"]) * scores.shape[1]
        logged["tokens"] = torch.tensor(continuations * self.spec.continuation_tokens)
        return logged

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self.held_out.update(batch.get("rows"), self(batch))
