"""Changes as a PEFT folder. It has one rank, and a scale of 1, which every engine reads alike."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoConfig

from steerlet import private
from steerlet.errors import UserError
from steerlet.exports.export import damaged, save_weights
from steerlet.lm.low_rank import Changes, Factors, named_for, of_one_rank
from steerlet.models.names import local_file
from steerlet.models.pretrained import empty_wrapper, pretrained
from steerlet.models.wrappers import loses_its_wrapper
from steerlet.networks.expert_lora import peft_module_name, rank_on
from steerlet.storage import write_json

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
# The keys of a map's factors, which PEFT stores as [rank, inputs] and [outputs, rank]
_DOWN = "base_model.model.{}.lora_A.weight"
_UP = "base_model.model.{}.lora_B.weight"


def _as_published(changes: Changes, base: str) -> Changes:
    """The changes under the names of the class that the base's makers publish, if its config is on this machine."""
    config_file = local_file(base, "config.json")
    if config_file is None or "text_config" not in json.loads(config_file.read_bytes()):
        return changes
    try:
        config = pretrained(AutoConfig, base)
    except UserError:  # It needs code of its own, and so has one class.
        return changes
    if not loses_its_wrapper(config):
        return changes
    return named_for(empty_wrapper(config), changes)


def write_adapter(
    folder: Path, changes: Changes, base: str, is_transposed: bool, on_experts: Changes | None = None
) -> None:
    """Write the changes as a PEFT adapter for the model `base`.

    `on_experts` are the changes of an `ExpertLora`. Only peft and transformers read a folder that has them.
    """
    changes = of_one_rank(_as_published(changes, private.recalled(base, folder)))
    on_experts = on_experts or {}
    weights = {}
    for name, change in changes.items():
        weights[_DOWN.format(name)] = change.down.T
        weights[_UP.format(name)] = change.up
    for name, change in on_experts.items():
        weights[_DOWN.format(peft_module_name(name))] = change.down.T
        weights[_UP.format(peft_module_name(name))] = change.up
    save_weights(folder / _WEIGHTS, weights)

    rank = max(change.rank for change in changes.values())
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "bias": "none",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": list(changes),
        "fan_in_fan_out": is_transposed,
    }
    if on_experts:
        ranks = {name: rank_on(name, rank) for name in on_experts}
        config.update(target_parameters=list(on_experts), rank_pattern=ranks, alpha_pattern=ranks)
    write_json(folder / _CONFIG, config)


def holds_adapter(folder: Path) -> bool:
    return (folder / _CONFIG).is_file()


class StoredAdapter(NamedTuple):
    """What `write_adapter` wrote."""

    changes: Changes
    is_transposed: bool


def read_adapter(folder: Path) -> StoredAdapter:
    """The adapter in a folder that `write_adapter` wrote."""
    try:
        config = json.loads((folder / _CONFIG).read_bytes())
        names = config["target_modules"]
        scale = config["lora_alpha"] / config["r"]
        is_transposed = config["fan_in_fan_out"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(folder / _CONFIG, error) from error
    if config.get("target_parameters"):
        raise UserError(f"{folder} changes the fused weights of experts, which a guide cannot do. Give it with --lm.")

    changes = {}
    try:
        weights = load_file(folder / _WEIGHTS)
        for name in names:
            down = weights[_DOWN.format(name)].float().T
            up = weights[_UP.format(name)].float()
            changes[name] = Factors(down, scale * up)
    except (OSError, SafetensorError, KeyError) as error:
        raise damaged(folder / _WEIGHTS, error) from error
    return StoredAdapter(changes, is_transposed)
