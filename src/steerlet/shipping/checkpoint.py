"""An LM's files of weights, as its makers published them.

They may hold more than the loaded LM does, such as a vision tower or a head for speculative decoding, and under other
names.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor
from transformers.modeling_utils import load_state_dict

from steerlet.errors import UserError
from steerlet.exports.export import save_weights
from steerlet.models.names import local_file
from steerlet.models.pretrained import tensor_digest
from steerlet.storage import write_json

_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
#: The files of weights, or their indexes, in the order in which `transformers` looks for them
_ENTRIES = [_WHOLE, _INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"]


def _weight_files(name: str, config: dict[str, Any]) -> list[Path]:
    entries = _ENTRIES
    if "transformers_weights" in config:
        entries = [config["transformers_weights"]]
    for entry in entries:
        path = local_file(name, entry)
        if not path:
            continue
        if not entry.endswith(".json"):
            return [path]
        shards = set(json.loads(path.read_bytes())["weight_map"].values())
        return [path.parent / shard for shard in sorted(shards)]
    raise UserError(f"{name} has no {_WHOLE} or other weights that can be merged into. Use --format adapter.")


def _shared_ending(first: str, second: str) -> int:
    """How many of their last dotted parts two names share."""
    count = 0
    for first_part, second_part in zip(reversed(first.split(".")), reversed(second.split(".")), strict=False):
        if first_part != second_part:
            break
        count += 1
    return count


@dataclass(frozen=True)
class Checkpoint:
    """An LM's stored form: its config.json, and each file's tensors, which stay mapped from the disk."""

    config: dict[str, Any]
    shards: list[dict[str, Tensor]]

    @classmethod
    def of(cls, name: str) -> Self:
        """The checkpoint of an LM, which must have been loaded before, so that its files are on this machine."""
        config_file = local_file(name, "config.json")
        assert config_file
        config = json.loads(config_file.read_bytes())
        return cls(config, [load_state_dict(path) for path in _weight_files(name, config)])

    @property
    def tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for shard in self.shards:
            tensors.update(shard)
        return tensors

    def key_of(self, name: str, weight: Tensor) -> str:
        """The key under which a parameter of the loaded LM is stored.

        `transformers` renames tensors as it loads them, so it is found by its values. The name only breaks a tie.
        """
        tensors = self.tensors
        wanted = tensor_digest(weight)
        for key in sorted(tensors, key=lambda key: _shared_ending(key, name), reverse=True):
            if tensors[key].shape == weight.shape and tensor_digest(tensors[key]) == wanted:
                return key
        raise UserError(f"the LM's files store {name} in another form than the one that runs. Use --format adapter.")

    def write(self, folder: Path, rewrite: Callable[[str, Tensor], dict[str, Tensor]]) -> None:
        """Write a copy, a shard at a time. From a stored key and its tensor, `rewrite` gives what takes their place."""
        count = len(self.shards)
        weight_map = {}
        total_bytes = 0
        for number, shard in enumerate(self.shards, 1):
            file = _WHOLE if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
            tensors: dict[str, Tensor] = {}
            for key, tensor in shard.items():
                tensors.update(rewrite(key, tensor))
            save_weights(folder / file, tensors)
            weight_map.update(dict.fromkeys(tensors, file))
            total_bytes += sum(tensor.nbytes for tensor in tensors.values())
        if count > 1:
            write_json(folder / _INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})
