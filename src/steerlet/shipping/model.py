"""Changes folded into a copy of their LM's checkpoint. Every other tensor is copied as it is, under its own name."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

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
#: The dtype that makes `transformers` load a model as it is stored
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
        """The parameter's new values, in fp32."""
        weight = stored.float() if self.tuned is None else self.tuned
        if self.change is None:
            return weight
        return weight + self.change.up.cpu() @ self.change.down.cpu().T


#: By the key of a stored tensor: the edits that start from that tensor, by the keys that they are written under
_EditsBySource = dict[str, dict[str, _Edit]]


class _TableNames(NamedTuple):
    """The names of an LM's two parameters that have a row for each token."""

    embeddings: str
    output: str


def _edits(model: Any, base: Base, changes: Changes, trust_remote_code: bool) -> dict[str, _Edit]:
    """The edits, by the names of the parameters of `model`, which is the LM without any adapter."""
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
        edit = edits.setdefault(f"{module}.weight", _Edit())
        edit.change = change
    return edits


def _edits_by_source(
    model: Any, checkpoint: Checkpoint, edits: dict[str, _Edit], tables: _TableNames, unties: bool
) -> _EditsBySource:
    """Each edit, under the stored tensor that it starts from. Two tables that are untied may start from one."""

    def key_of(parameter: str) -> str:
        return checkpoint.key_of(parameter, model.get_parameter(parameter))

    edits = dict(edits)
    by_source = {}
    if unties and key_of(tables.output) == key_of(tables.embeddings):
        # The two tables are stored as one, under either's name.
        source = key_of(tables.embeddings)
        embeddings_key = tables.embeddings if source == tables.output else source
        by_source[source] = {
            embeddings_key: edits.pop(tables.embeddings, _Edit()),
            tables.output: edits.pop(tables.output, _Edit()),
        }
    for parameter, edit in edits.items():
        key = key_of(parameter)
        by_source[key] = {key: edit}
    return by_source


def _with_setting(config: dict[str, Any], names: tuple[str, ...], value: Any) -> dict[str, Any]:
    """The config with that value wherever it, or a config within it, has a setting of those names."""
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
    """The tensor in that dtype, unless it overflows."""
    cast = tensor.to(dtype)
    is_narrowed = dtype == torch.float16 and tensor.dtype != torch.float16
    if is_narrowed and not cast.isfinite().equal(tensor.isfinite()):
        raise UserError(f"{key} holds values that overflow float16. Use --dtype bfloat16.")
    return cast


def _rewritten(
    by_source: _EditsBySource, usual_dtype: torch.dtype, written_dtype: torch.dtype, key: str, stored: Tensor
) -> dict[str, Tensor]:
    """The tensors that take a stored one's place, by their keys. `usual_dtype` is that of most of the checkpoint."""
    # A checkpoint may keep a few sensitive tensors in a wider dtype than the rest, and they stay in it.
    dtype = written_dtype if stored.dtype == usual_dtype else stored.dtype
    if key not in by_source:
        return {key: _cast(key, stored, dtype)}
    tensors = {}
    for target, edit in by_source[key].items():
        tensors[target] = _cast(target, edit.applied_to(stored), dtype)
    return tensors


def write_model(
    folder: Path, base: Base, changes: Changes, tokenizer: Any, dtype: Dtype | None, trust_remote_code: bool
) -> str:
    """Write the LM with the changes added, and give the name of its dtype, which by default is the checkpoint's."""
    name = base_of(base.name) or base.name
    auto_class = lm_class(base.name, trust_remote_code)  # An adapter's, so that its names are the LM's.
    model = pretrained_weights(auto_class, name, trust_remote_code, _AS_STORED)
    checkpoint = Checkpoint.of(name)
    edits = _edits(model, base, changes, trust_remote_code)

    embeddings_name = name_in(model, model.get_input_embeddings())
    tables = _TableNames(embeddings=f"{embeddings_name}.weight", output=f"{base.output_name}.weight")
    embeddings = model.get_parameter(tables.embeddings)
    is_tied = embeddings is model.get_parameter(tables.output)
    unties = is_tied and (tables.embeddings in edits or tables.output in edits)

    usual_dtype = checkpoint.tensors[checkpoint.key_of(tables.embeddings, embeddings)].dtype
    written_dtype = getattr(torch, dtype) if dtype else usual_dtype
    by_source = _edits_by_source(model, checkpoint, edits, tables, unties)
    checkpoint.write(folder, partial(_rewritten, by_source, usual_dtype, written_dtype))

    dtype_name = str(written_dtype).removeprefix("torch.")
    _write_config(folder, checkpoint.config, dtype_name, unties)
    stopping_config(model, tokenizer).save_pretrained(folder)
    if model.is_remote_code():
        custom_object_save(model, folder)
        custom_object_save(model.config, folder)
    return dtype_name
