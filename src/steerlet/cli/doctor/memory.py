"""What a run's models allow, and what it needs in memory and on disk. All is worked out from their configs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from steerlet.errors import UserError
from steerlet.lightning_modules.sharding import transformer_layers
from steerlet.lm.forward import Forward
from steerlet.lm.memory import Footprint, size_in
from steerlet.models.adapters import base_of
from steerlet.models.devices import usual_precision
from steerlet.models.names import local_file, portable_name
from steerlet.models.pretrained import BUILDING, pretrained
from steerlet.storage import is_export

_TRAIN_AN_LM = ("language_model", "residual_lm", "bridge_decoder")
_UNKNOWN = "{} is no folder and has not been downloaded. Check its spelling, and fetch it by `steerlet prepare`."


class Unknown(str):
    """A check's line where it could not be made."""


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"


@dataclass(frozen=True)
class Shapes:
    """A model with no weights."""

    model: Any

    @classmethod
    def of(cls, name: str, auto_class: Any, changes: dict[str, Any] | None, is_trusted: bool) -> "Shapes | None":
        name = portable_name(base_of(portable_name(name)) or name)
        if is_export(name) and not local_file(name, "config.json"):  # An energy to start from
            name = next(
                str(path) for place in ("", "export/") if (path := local_file(name, f"{place}backbone/config.json"))
            )
        elif not local_file(name, "config.json") and not name.startswith((".", "/", "~")):
            return None
        config = pretrained(AutoConfig, name, is_trusted, local_files_only=True, **(changes or {}))
        with BUILDING, torch.device("meta"):
            return cls(auto_class.from_config(config, trust_remote_code=is_trusted))

    def __getitem__(self, name: str) -> int:
        return size_in(self.model.config, name)

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    @property
    def embeddings(self) -> int:
        return self.model.get_input_embeddings().weight.numel()

    @property
    def gathered(self) -> int:
        """The parameters that FSDP holds whole at once: all outside the layers, and two layers."""
        layers = [sum(x.numel() for x in layer.parameters()) for layer in transformer_layers(self.model)]
        return self.parameters - sum(layers) + 2 * max(layers, default=0)

    @property
    def cached_per_token(self) -> int:
        return Footprint.of(self.model.config, 1).cached_per_token

    def lora_parameters(self, rank: int) -> int:
        matrices = (p for p in self.model.parameters() if p.ndim == 2 and p.numel() != self.embeddings)
        return rank * sum(sum(matrix.shape) for matrix in matrices)

    def activations(self, tokens: int, size: int, is_checkpointed: bool, has_lora: bool = False) -> int:
        """Bytes kept for the way back: in each layer, its norms in fp32, and attention and the MLP at `size` bytes."""
        hidden, layers = self["hidden_size"], self["num_hidden_layers"]
        one_layer = Footprint.of(self.model.config, size).working_per_token
        one_layer += 4 * (6 * hidden + self["intermediate_size"]) * has_lora  # Each adapter keeps its input, in fp32.
        return tokens * (one_layer + 4 * hidden * layers if is_checkpointed else one_layer * layers)


@dataclass(frozen=True)
class Estimate:
    """`values` are a run's settings, by their flags' names."""

    values: dict[str, Any]
    device: torch.device
    ranks: int

    def _shapes(self, what: str, auto_class: Any) -> Shapes | None:
        v, name = self.values, self.values.get(f"model.{what}")
        return name and Shapes.of(
            name, auto_class, v.get(f"model.{what}_config"), v.get("model.trust_remote_code", False)
        )

    @cached_property
    def lm(self) -> Shapes | None:
        return self._shapes("lm", AutoModelForCausalLM)

    @cached_property
    def network(self) -> Shapes | None:
        """The transformer that is trained, if there is one."""
        kind = self.values.get("model.network")
        if kind == "bidirectional":
            return self._shapes("encoder", AutoModel)
        if self.lm and kind == "causal":
            return Shapes(self.lm.model.base_model)
        return self.lm if self.values["recipe"] in _TRAIN_AN_LM else None

    @property
    def unknown(self) -> str | None:
        if self.lm and (self.network or self.values.get("model.network") != "bidirectional"):
            return None
        return _UNKNOWN.format(self.values.get("model.encoder" if self.lm else "model.lm", "The LM"))

    @property
    def shares_weights(self) -> bool:
        """Whether the network is an adapter on the frozen LM's own weights."""
        v = self.values
        return bool(v.get("model.lora_rank")) and (v["recipe"] == "residual_lm" or v.get("model.network") == "causal")

    @property
    def trained(self) -> int:
        """How many parameters learn. Heads and small MLPs are too few to count."""
        v, network = self.values, self.network
        if network and v.get("model.lora_rank"):
            return network.lora_parameters(v["model.lora_rank"])
        is_partly_frozen = v.get("model.freeze_embeddings") and v["model.pretrained"]
        return network.parameters - (network.embeddings if is_partly_frozen else 0) if network else 0

    def methods(self) -> str:
        if not self.lm:
            return Unknown(self.unknown)
        model = self.lm.model
        pplm = "So does PPLM." if Forward(model).has_keys_and_values else "PPLM does not: it has no keys and values."
        about = f"{self.values['model.lm']}: {type(model).__name__}, {self.lm.parameters:,} parameters."
        return f"{about}\nEnergies, plans, ranking and weighted decoding apply. {pplm}"

    def _frozen_parts(self, lm: Shapes) -> dict[str, float]:
        v = self.values
        is_bf16 = (v.get("negatives.precision") or usual_precision(self.device)) == "bf16"
        size, rows = 2 if is_bf16 else 4, v["data.batch_size"]
        is_packed = self.device.type == "cpu" and not is_bf16 and v["recipe"] != "residual_lm"
        parts = {"frozen LM": size * lm.parameters * (1 + is_packed)}
        if v.get("negatives.server"):
            return dict(parts) if self.shares_weights or not self.network else {}
        if v["recipe"] == "energy":
            samples, prefix = rows * v["negatives.count"], v["data.prefix_tokens"]
            tokens = rows * prefix + samples * v["data.continuation_tokens"]
            reading = lm.activations(rows * prefix, size, False) // lm["num_hidden_layers"]
            parts["sampling"] = size * tokens * lm.cached_per_token + reading + 3 * 4 * samples * lm["vocab_size"]
        if v["recipe"] in ("value", "distil"):  # The distributions that it learns from are held beside the student's.
            samples = rows * v["rollouts.count"] if v["recipe"] == "value" else rows
            tokens = samples * (v["data.prompt_tokens"] + v["rollouts.tokens"])
            logits = 5 * 4 * samples * v["rollouts.tokens"] * lm["vocab_size"]
            parts["activations, but not the reward's or teacher's guides"] = (
                lm.activations(tokens, size, False) + logits
            )
        if v["recipe"] == "voice":
            tokens = rows * (v["data.max_tokens"] + v["negatives.tokens"])
            parts["activations"] = lm.activations(tokens, size, False) + 3 * 4 * tokens * lm["vocab_size"]
        if v["recipe"] == "policy":  # A request has about 200 tokens with its history, and its reply 64.
            parts["activations, but not a local writer"] = (
                lm.activations(rows * (200 + 64), size, False) + 5 * 4 * rows * 64 * lm["vocab_size"]
            )
        if v["recipe"] == "vector":  # Each reply is read under both signs.
            tokens = 2 * rows * v["data.max_tokens"]
            parts["activations"] = lm.activations(2 * tokens, size, False) + 4 * 4 * tokens * lm["vocab_size"]
        return dict(parts)

    def _trained_parts(self, network: Shapes) -> dict[str, float]:
        v, is_mixed = self.values, self.values["trainer.precision"] == "bf16-mixed"
        if v["recipe"] == "energy":
            context = v["data.prefix_tokens"] if v["model.context_tokens"] is None else v["model.context_tokens"]
            length = min(context, v["data.prefix_tokens"]) + v["data.continuation_tokens"] + 2
            tokens, logits = v["data.batch_size"] * (1 + v["negatives.count"]) * length, 0
        else:
            tokens = v["data.batch_size"] * (v["data.max_tokens"] or 128)
            logits = 3 * 4 * tokens * network["vocab_size"]
        is_on_frozen_lm = self.shares_weights or (v.get("model.lora_rank") and v["recipe"] == "language_model")
        is_bf16 = is_on_frozen_lm and usual_precision(self.device) == "bf16"
        size, shards = 2 if is_bf16 else 4, self.ranks if v["trainer.strategy"] == "fsdp" else 1
        # A residual LM has an output layer of its own, and autocast keeps a copy of fp32 weights.
        own = network.embeddings * (v["recipe"] == "residual_lm") if self.shares_weights else network.parameters
        adapter = 4 * self.trained if v.get("model.lora_rank") else 0
        cast = network.embeddings if v["trainer.strategy"] == "fsdp" else network.parameters  # FSDP gathers in bf16.
        copies = 2 * cast if is_mixed and not is_bf16 else 0
        # Gradients, AdamW's two moments, and DDP's buckets
        parts = {"trained network": (size * own + adapter) / shards + copies}
        parts["gradients and optimiser"] = (16 if self.ranks > shards else 12) * self.trained / shards
        if v["trainer.strategy"] == "fsdp" and not self.shares_weights:  # Weights, their gradients, and a buffer
            parts["gathered layers"] = (2 if adapter else 3) * size * network.gathered
        checkpoints, is_halved = v["model.gradient_checkpointing"], is_mixed or is_bf16
        return {
            **parts,
            "activations": network.activations(tokens, 2 if is_halved else 4, checkpoints, adapter > 0) + logits,
        }

    def parts(self) -> dict[str, float]:
        """Bytes on each rank's device."""
        has_frozen_lm = self.values["recipe"] not in ("language_model", "bridge_decoder")
        frozen = self._frozen_parts(self.lm) if self.lm and has_frozen_lm else {}
        return {**frozen, **(self._trained_parts(self.network) if self.network else {})}

    def memory(self, capacity: int) -> str:
        if self.values["model.class"] or self.values["data.class"]:
            return Unknown("There is no estimate for a class of your own.")
        if self.unknown:
            return Unknown(self.unknown)
        parts = self.parts()
        told = (
            f"an estimate from shapes: {gigabytes(sum(parts.values()))} for each rank, of {gigabytes(capacity)}\n"
            f"({', '.join(f'{name} {gigabytes(count)}' for name, count in parts.items())})"
        )
        if sum(parts.values()) - parts.get("sampling", 0) > capacity:
            raise UserError(
                f"too little, by {told}\nLower --data.batch_size, or add --trainer.precision bf16-mixed, "
                "--model.gradient_checkpointing true, --model.lora_rank 16, --config fsdp or --negatives.server."
            )
        return f"Enough{' if it samples in parts' * (sum(parts.values()) > capacity)}, by {told}"

    def disk_bytes(self) -> int | None:
        """Three checkpoints and one being written, each with AdamW's moments, and the export."""
        try:
            return (
                4 * 12 * self.trained + 4 * (self.trained if self.shares_weights else self.network.parameters)
                if self.network and not self.values["model.class"]
                else None
            )
        except UserError:  # The check of the LM has told it.
            return None
