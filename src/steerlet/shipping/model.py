"""Changes folded into a copy of their LM's checkpoint. Every other tensor is copied as it is, under its own name."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save
from transformers.pytorch_utils import Conv1D

from steerlet.errors import UserError
from steerlet.exports.export import stopping_config
from steerlet.lm.low_rank import Changes, Factors, name_in
from steerlet.models.adapters import base_of, merged
from steerlet.models.pretrained import lm_class, pretrained_weights
from steerlet.shipping.base import Base
from steerlet.shipping.base_files import without_local_paths
from steerlet.shipping.checkpoint import Checkpoint
from steerlet.storage import write_json

Dtype = Literal["float32", "bfloat16", "float16"]
_AS_STORED: Any = "auto"


@dataclass
class _Edit:
    """What becomes of one parameter.

    Attributes:
        tuned: Its values under the adapter that the LM itself is, if that changes it.
        change: The guides' change, such that up · downᵀ has the parameter's shape.
    """

    tuned: Tensor | None = None
    change: Factors | None = None

    def applied_to(self, stored: Tensor) -> Tensor:
        weight = stored.float() if self.tuned is None else self.tuned
        if self.change is None:
            return weight
        return weight + self.change.up.cpu() @ self.change.down.cpu().T


def _edits(model: Any, base: Base, changes: Changes, trust_remote_code: bool) -> dict[str, _Edit]:
    """By the name of each parameter of `model`, which is the LM without any adapter."""
    edits = {}
    if base_of(base.name):
        auto_class = lm_class(base.name, trust_remote_code)
        tuned = merged(pretrained_weights(auto_class, base.name, trust_remote_code, torch.float32))
        for name, weight in tuned.named_parameters():
            if not weight.equal(model.get_parameter(name).float()):
                edits[name] = _Edit(tuned=weight.detach())
    for module, change in changes.items():
        if isinstance(model.get_submodule(module), Conv1D):  # It stores [inputs, outputs].
            change = Factors(down=change.up, up=change.down)
        edits.setdefault(f"{module}.weight", _Edit()).change = change
    return edits


def _with_setting(config: dict[str, Any], names: tuple[str, ...], value: Any) -> dict[str, Any]:
    """Wherever a config, or one within it, has a setting of those names."""
    changed = {}
    for name, old in config.items():
        if name in names:
            changed[name] = value
        elif isinstance(old, dict):
            changed[name] = _with_setting(old, names, value)
        else:
            changed[name] = old
    return changed


def _write_config(folder: Path, stored: dict[str, Any], dtype: str, unties: bool) -> None:
    config = _with_setting(without_local_paths(stored), ("dtype", "torch_dtype"), dtype)
    config["dtype"] = dtype
    config.pop("transformers_weights", None)  # Our own exports name their file.
    if unties:
        config["tie_word_embeddings"] = False
        if "text_config" in config:
            config["text_config"]["tie_word_embeddings"] = False
    write_json(folder / "config.json", config)


def _cast(key: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    cast = tensor.to(dtype)
    if dtype == torch.float16 != tensor.dtype and not cast.isfinite().equal(tensor.isfinite()):
        raise UserError(f"{key} holds values that overflow float16. Use --dtype bfloat16.")
    return cast


def write_model(
    folder: Path, base: Base, changes: Changes, tokenizer: Any, dtype: Dtype | None, trust_remote_code: bool
) -> str:
    """Give the dtype that it is written in, which by default is the checkpoint's."""
    name = base_of(base.name) or base.name
    auto_class = lm_class(base.name, trust_remote_code)  # An adapter's, so that its names are the LM's.
    model = pretrained_weights(auto_class, name, trust_remote_code, _AS_STORED)
    checkpoint = Checkpoint.of(name)
    edits = _edits(model, base, changes, trust_remote_code)

    embeddings = f"{name_in(model, model.get_input_embeddings())}.weight"
    output = f"{base.output_name}.weight"
    embeddings_key = checkpoint.key_of(embeddings, model.get_parameter(embeddings))
    is_tied = model.get_parameter(embeddings) is model.get_parameter(output)
    unties = is_tied and (embeddings in edits or output in edits)

    # By each stored key: the edits that start from that tensor, by the keys that they are written under.
    by_source: dict[str, dict[str, _Edit]] = {}
    if unties and checkpoint.key_of(output, model.get_parameter(output)) == embeddings_key:
        # The two tables are stored as one, under either's name.
        own_key = embeddings if embeddings_key == output else embeddings_key
        by_source[embeddings_key] = {own_key: edits.pop(embeddings, _Edit()), output: edits.pop(output, _Edit())}
    for parameter, edit in edits.items():
        key = checkpoint.key_of(parameter, model.get_parameter(parameter))
        by_source[key] = {key: edit}

    stored_dtype = checkpoint.tensors[embeddings_key].dtype
    written_dtype = getattr(torch, dtype) if dtype else stored_dtype

    def rewrite(key: str, stored: Tensor) -> Iterator[tuple[str, Tensor]]:
        # A checkpoint may keep a few sensitive tensors in a wider dtype than the rest, and they stay in it.
        own_dtype = written_dtype if stored.dtype == stored_dtype else stored.dtype
        if key not in by_source:
            yield key, _cast(key, stored, own_dtype)
        for target, edit in by_source.get(key, {}).items():
            yield target, _cast(target, edit.applied_to(stored), own_dtype)

    checkpoint.write(folder, rewrite)
    dtype_name = str(written_dtype).removeprefix("torch.")
    _write_config(folder, checkpoint.config, dtype_name, unties)
    stopping_config(model, tokenizer).save_pretrained(folder)
    if model.is_remote_code():
        custom_object_save(model, folder)
        custom_object_save(model.config, folder)
    return dtype_name
