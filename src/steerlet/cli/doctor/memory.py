"""What a run's models allow, and what it needs in memory and on disk. All is worked out from their configs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import nn
from transformers import AutoConfig, AutoModel

from steerlet.errors import UserError
from steerlet.lightning_modules.sharding import transformer_layers
from steerlet.lm.forward import Forward
from steerlet.lm.memory import Footprint, size_in
from steerlet.models.adapters import base_of
from steerlet.models.devices import usual_precision
from steerlet.models.names import local_file, portable_name
from steerlet.models.pretrained import BUILDING, pretrained
from steerlet.models.wrappers import lm_class_for
from steerlet.storage import is_export

_TRAIN_AN_LM = ("language_model", "residual_lm", "bridge_decoder")
_HAVE_NO_FROZEN_LM = ("language_model", "bridge_decoder")
# The bytes of one value
_FP32 = 4
_BF16 = 2
# A parameter that learns has a gradient and AdamW's two moments, all in fp32.
_OPTIMISER_BYTES = 3 * _FP32
# Guesses at lengths that no setting gives: a policy's request with its history, its reply, and an uncut text
_POLICY_REQUEST_TOKENS = 200
_POLICY_REPLY_TOKENS = 64
_TEXT_TOKENS = 128
_UNKNOWN = "{} is no folder and has not been downloaded. Check its spelling, and fetch it by `steerlet prepare`."


class Unknown(str):
    """The text of a check that could not be made, which the report marks as skipped."""


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"


def _parameters_in(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _backbone_config(export: str) -> str:
    """The path of the config of the transformer in an energy's export, or in its run's folder."""
    paths = [local_file(export, f"{place}backbone/config.json") for place in ("", "export/")]
    return next(str(path) for path in paths if path)


@dataclass(frozen=True)
class Shapes:
    """A model with no weights, which gives its sizes. Indexing it gives a size from its config."""

    model: Any

    def __getitem__(self, name: str) -> int:
        return size_in(self.model.config, name)

    @property
    def parameters(self) -> int:
        return _parameters_in(self.model)

    @property
    def embeddings(self) -> int:
        """The parameters of the table of tokens."""
        return self.model.get_input_embeddings().weight.numel()

    @property
    def gathered(self) -> int:
        """The parameters that FSDP holds whole at once: all outside the layers, and two layers."""
        layers = [_parameters_in(layer) for layer in transformer_layers(self.model)]
        return self.parameters - sum(layers) + 2 * max(layers, default=0)

    @property
    def cached_per_token(self) -> int:
        """The values that the cache holds of each token, over all layers."""
        return Footprint.of(self.model.config, 1).cached_per_token

    def lora_parameters(self, rank: int) -> int:
        """The parameters of a LoRA on every matrix but the tables of tokens."""
        count = 0
        for parameter in self.model.parameters():
            if parameter.ndim == 2 and parameter.numel() != self.embeddings:
                rows, columns = parameter.shape
                count += rank * (rows + columns)
        return count

    def activations(self, tokens: int, value_bytes: int, is_checkpointed: bool = False, has_lora: bool = False) -> int:
        """The bytes kept for the backward pass: each layer's norms in fp32, and attention and MLP at `value_bytes`."""
        width = self["hidden_size"]
        layers = self["num_hidden_layers"]
        of_a_layer = Footprint.of(self.model.config, value_bytes).working_per_token
        if has_lora:  # Each of a layer's seven adapters keeps its input. That of the MLP's last map is wider.
            of_a_layer += _FP32 * (6 * width + self["intermediate_size"])
        if is_checkpointed:  # One layer is computed again at a time, and each keeps only its input.
            return tokens * (of_a_layer + _FP32 * width * layers)
        return tokens * of_a_layer * layers

    def logits(self, tokens: int, copies: int) -> int:
        """The bytes of so many tensors [tokens, vocabulary], such as logits, log-probabilities and their gradients."""
        return copies * _FP32 * tokens * self["vocab_size"]


@dataclass(frozen=True)
class Estimate:
    """What a run needs on each rank. `values` are its settings, by their flags' names."""

    values: dict[str, Any]
    device: torch.device
    ranks: int

    def _shapes(self, role: Literal["lm", "encoder"]) -> Shapes | None:
        """The shapes of the run's LM or encoder. None if it has none, or names one that has not been downloaded."""
        name = self.values.get(f"model.{role}")
        if not name:
            return None
        name = portable_name(base_of(portable_name(name)) or name)  # An adapter has the shapes of its base.
        if not local_file(name, "config.json"):
            if is_export(name):  # An energy to start from
                name = _backbone_config(name)
            elif not name.startswith((".", "/", "~")):
                return None
        is_trusted = self.values.get("model.trust_remote_code", False)
        changes = self.values.get(f"model.{role}_config") or {}
        config = pretrained(AutoConfig, name, is_trusted, local_files_only=True, **changes)
        auto_class = lm_class_for(config) if role == "lm" else AutoModel
        with BUILDING, torch.device("meta"):
            return Shapes(auto_class.from_config(config, trust_remote_code=is_trusted))

    @cached_property
    def lm(self) -> Shapes | None:
        return self._shapes("lm")

    @cached_property
    def network(self) -> Shapes | None:
        """The transformer that is trained, if there is one."""
        kind = self.values.get("model.network")
        if kind == "bidirectional":
            return self._shapes("encoder")
        if self.lm and kind == "causal":
            return Shapes(self.lm.model.base_model)
        return self.lm if self.values["recipe"] in _TRAIN_AN_LM else None

    @property
    def unknown(self) -> str | None:
        """Why there is no estimate, if a model's config is not on this machine."""
        if not self.lm:
            return _UNKNOWN.format(self.values.get("model.lm", "The LM"))
        if self.values.get("model.network") == "bidirectional" and not self.network:
            return _UNKNOWN.format(self.values.get("model.encoder", "The LM"))
        return None

    @property
    def has_lora(self) -> bool:
        return bool(self.values.get("model.lora_rank"))

    @property
    def shares_weights(self) -> bool:
        """Whether the network is an adapter on the frozen LM's own weights."""
        copies_the_lm = self.values["recipe"] == "residual_lm" or self.values.get("model.network") == "causal"
        return self.has_lora and copies_the_lm

    @property
    def trained(self) -> int:
        """How many parameters learn. Heads and small MLPs are too few to count."""
        if not self.network:
            return 0
        if self.has_lora:
            return self.network.lora_parameters(self.values["model.lora_rank"])
        if self.values.get("model.freeze_embeddings") and self.values["model.pretrained"]:
            return self.network.parameters - self.network.embeddings
        return self.network.parameters

    def methods(self) -> str:
        """The text of the LM's check: what the LM is, and which methods apply to it."""
        if not self.lm:
            return Unknown(self.unknown)
        model = self.lm.model
        pplm = "So does PPLM." if Forward(model).has_keys_and_values else "PPLM does not: it has no keys and values."
        about = f"{self.values['model.lm']}: {type(model).__name__}, {self.lm.parameters:,} parameters."
        return f"{about}\nEnergies, plans, ranking and weighted decoding apply. {pplm}"

    def _sampling_bytes(self, lm: Shapes, value_bytes: int) -> int:
        """The bytes of drawing an energy's negatives: the cache, one layer's work on the prefixes, a step's logits."""
        rows = self.values["data.batch_size"]
        samples = rows * self.values["negatives.count"]
        prefix_tokens = rows * self.values["data.prefix_tokens"]
        cached_tokens = prefix_tokens + samples * self.values["data.continuation_tokens"]
        cache = value_bytes * cached_tokens * lm.cached_per_token
        prefill = lm.activations(prefix_tokens, value_bytes) // lm["num_hidden_layers"]
        return cache + prefill + lm.logits(samples, copies=3)

    def _work_of_frozen_lm(self, lm: Shapes, value_bytes: int) -> dict[str, float]:
        """The bytes that the frozen LM's passes take beside its weights, under their name in the report."""
        values = self.values
        recipe = values["recipe"]
        rows = values["data.batch_size"]
        if recipe == "energy":
            return {"sampling": self._sampling_bytes(lm, value_bytes)}
        if recipe in ("value", "distil"):
            samples = rows * values["rollouts.count"] if recipe == "value" else rows
            tokens = samples * (values["data.prompt_tokens"] + values["rollouts.tokens"])
            # The distributions that it learns from are held beside the student's.
            logits = lm.logits(samples * values["rollouts.tokens"], copies=5)
            name = "activations, but not the reward's or teacher's guides"
            return {name: lm.activations(tokens, value_bytes) + logits}
        if recipe == "voice":
            tokens = rows * (values["data.max_tokens"] + values["negatives.tokens"])
            return {"activations": lm.activations(tokens, value_bytes) + lm.logits(tokens, copies=3)}
        if recipe == "policy":
            tokens = rows * (_POLICY_REQUEST_TOKENS + _POLICY_REPLY_TOKENS)
            logits = lm.logits(rows * _POLICY_REPLY_TOKENS, copies=5)
            return {"activations, but not a local writer": lm.activations(tokens, value_bytes) + logits}
        if recipe == "vector":  # Each reply is read under both signs.
            tokens = 2 * rows * values["data.max_tokens"]
            return {"activations": lm.activations(2 * tokens, value_bytes) + lm.logits(tokens, copies=4)}
        return {}

    def _frozen_parts(self, lm: Shapes) -> dict[str, float]:
        is_bf16 = (self.values.get("negatives.precision") or usual_precision(self.device)) == "bf16"
        value_bytes = _BF16 if is_bf16 else _FP32
        weights = value_bytes * lm.parameters
        if self.device.type == "cpu" and not is_bf16 and self.values["recipe"] != "residual_lm":
            weights *= 2  # Decoding on a CPU packs a second copy of them.
        if not self.values.get("negatives.server"):
            return {"frozen LM": weights, **self._work_of_frozen_lm(lm, value_bytes)}
        # With a server, the LM is loaded only if what is trained reads its states.
        if self.shares_weights or not self.network:
            return {"frozen LM": weights}
        return {}

    def _activations_of_network(self, network: Shapes, value_bytes: int) -> int:
        values = self.values
        rows = values["data.batch_size"]
        if values["recipe"] == "energy":
            context = values["data.prefix_tokens"]
            if values["model.context_tokens"] is not None:
                context = min(context, values["model.context_tokens"])
            length = context + values["data.continuation_tokens"] + 2  # An encoder adds a token at each end.
            tokens = rows * (1 + values["negatives.count"]) * length
            logits = 0
        else:
            tokens = rows * (values["data.max_tokens"] or _TEXT_TOKENS)
            logits = network.logits(tokens, copies=3)
        return network.activations(tokens, value_bytes, values["model.gradient_checkpointing"], self.has_lora) + logits

    def _unshared_parameters(self, network: Shapes) -> int:
        """The network's parameters that are not the frozen LM's, nor its LoRA's."""
        if not self.shares_weights:
            return network.parameters
        if self.values["recipe"] == "residual_lm":  # It has an output layer of its own.
            return network.embeddings
        return 0

    def _trained_parts(self, network: Shapes) -> dict[str, float]:
        is_mixed = self.values["trainer.precision"] == "bf16-mixed"
        is_sharded = self.values["trainer.strategy"] == "fsdp"
        is_on_frozen_lm = self.shares_weights or (self.has_lora and self.values["recipe"] == "language_model")
        is_bf16 = is_on_frozen_lm and usual_precision(self.device) == "bf16"
        weight_bytes = _BF16 if is_bf16 else _FP32
        shards = self.ranks if is_sharded else 1

        weights = weight_bytes * self._unshared_parameters(network)
        if self.has_lora:
            weights += _FP32 * self.trained
        parts = {"trained network": weights / shards}
        if is_mixed and not is_bf16:  # Autocast keeps a copy of fp32 weights, but FSDP gathers the layers in bf16.
            copied = network.embeddings if is_sharded else network.parameters
            parts["trained network"] += _BF16 * copied

        per_parameter = _OPTIMISER_BYTES
        if self.ranks > 1 and not is_sharded:  # DDP's buckets hold the gradients a second time.
            per_parameter += _FP32
        parts["gradients and optimiser"] = per_parameter * self.trained / shards

        if is_sharded and not self.shares_weights:
            copies = 2 if self.has_lora else 3  # The weights, a buffer, and their gradients if they learn
            parts["gathered layers"] = copies * weight_bytes * network.gathered
        parts["activations"] = self._activations_of_network(network, _BF16 if is_mixed or is_bf16 else _FP32)
        return parts

    def parts(self) -> dict[str, float]:
        """The bytes on each rank's device, by what takes them."""
        parts = {}
        if self.lm and self.values["recipe"] not in _HAVE_NO_FROZEN_LM:
            parts.update(self._frozen_parts(self.lm))
        if self.network:
            parts.update(self._trained_parts(self.network))
        return parts

    def memory(self, capacity: int) -> str:
        """The text of the memory's check. It refuses a run that needs more than `capacity` bytes on a rank."""
        if self.values["model.class"] or self.values["data.class"]:
            return Unknown("There is no estimate for a class of your own.")
        if self.unknown:
            return Unknown(self.unknown)
        parts = self.parts()
        total = sum(parts.values())
        by_part = ", ".join(f"{name} {gigabytes(count)}" for name, count in parts.items())
        estimate = f"an estimate from shapes: {gigabytes(total)} for each rank, of {gigabytes(capacity)}\n({by_part})"
        if total - parts.get("sampling", 0) > capacity:  # Sampling splits its batch until it fits.
            raise UserError(
                f"too little, by {estimate}\nLower --data.batch_size, or add --trainer.precision bf16-mixed, "
                "--model.gradient_checkpointing true, --model.lora_rank 16, --config fsdp or --negatives.server."
            )
        if total > capacity:
            return f"Enough if it samples in parts, by {estimate}"
        return f"Enough, by {estimate}"

    def disk_bytes(self) -> int | None:
        """The bytes of the run's folder while it saves, or None where they are not known."""
        try:
            network = self.network
        except UserError:  # The check of the LM has told it.
            return None
        if not network or self.values["model.class"]:
            return None
        checkpoint = 3 * _FP32 * self.trained  # The weights, and AdamW's two moments
        exported = self.trained if self.shares_weights else network.parameters
        return 4 * checkpoint + _FP32 * exported  # Three checkpoints are kept, and one is being written.
