"""llama.cpp's file for a control vector, which its llama-cvector-generator and repeng write.

The tensor `direction.N` is added to the residual stream after layer N, counted from 0, as our vectors are. llama.cpp
takes no direction for layer 0.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steerlet.errors import UserError, first_line
from steerlet.lm.residual import Vectors
from steerlet.shipping.base import Base
from steerlet.shipping.gguf_file import READ_ERRORS, finish_file, import_gguf

_ARCHITECTURE = "controlvector"
_DIRECTION = re.compile(r"direction\.(?P<layer>\d+)")
_FLOAT_TYPES = ("F16", "F32", "F64")
#: A field of our own, which other programs ignore: whether the vector learned in the LM's chat template
_IS_CHAT = "steerlet.chat"


class ControlVectorFile(NamedTuple):
    """What such a file holds. `vectors` are [width] each, by layer, in order."""

    vectors: dict[int, Tensor]
    is_chat: bool


def _read_direction(path: Path, tensor: Any) -> tuple[int, Tensor]:
    """The layer and the vector of one of a `gguf.GGUFReader`'s tensors."""
    name = _DIRECTION.fullmatch(tensor.name)
    if not name or tensor.data.ndim != 1 or tensor.tensor_type.name not in _FLOAT_TYPES:
        raise UserError(
            f"{path} holds the tensor {tensor.name}, but a control vector has only rows of floats named direction.N."
        )
    vector = torch.tensor(tensor.data, dtype=torch.float32)
    if not vector.isfinite().all():
        raise UserError(f"{tensor.name} of {path} holds NaN or infinity. Make the control vector again.")
    return int(name["layer"]), vector


def read_control_vector(path: Path) -> ControlVectorFile:
    gguf = import_gguf()
    if not path.is_file():
        raise UserError(f"the control vector {path} does not exist.")
    try:
        reader = gguf.GGUFReader(path)
        architecture = reader.fields["general.architecture"].contents()
    except READ_ERRORS as error:
        raise UserError(f"{path} is damaged, or is no GGUF file ({first_line(error)}).") from error
    if architecture != _ARCHITECTURE:
        raise UserError(
            f"{path} is a model or an adapter for llama.cpp ({architecture}), and the only GGUF file that is a guide "
            "is a control vector. Give the guide that it was merged from."
        )

    vectors = dict(_read_direction(path, tensor) for tensor in reader.tensors)
    if not vectors:
        raise UserError(f"the control vector {path} holds no direction.")
    if len({len(vector) for vector in vectors.values()}) > 1:
        raise UserError(f"the directions of the control vector {path} differ in width.")
    is_chat = _IS_CHAT in reader.fields and reader.fields[_IS_CHAT].contents()
    return ControlVectorFile(dict(sorted(vectors.items())), is_chat)


def check_layers(base: Base, layers: Iterable[int]) -> None:
    """Refuse a vector after a layer at which llama.cpp adds none."""
    layer_type = base.family.control_vector_layer_type
    for layer in layers:
        if layer == 0:
            raise UserError(
                "this vector goes after layer 0, and llama.cpp takes a control vector only from layer 1 on. "
                "Use --format gguf, or train the vector with another --model.layer."
            )
        if layer_type and base.config.layer_types[layer] != layer_type:
            raise UserError(
                f"this vector goes after layer {layer}, and for this family llama.cpp adds a control vector only after "
                f"layers of the type {layer_type!r}. Use --format gguf, or train the vector with another --model.layer."
            )


def write_control_vector(
    path: Path, base: Base, vectors: Vectors, is_chat: bool, card: str, record: dict[str, Any]
) -> None:
    writer = import_gguf().GGUFWriter(path, _ARCHITECTURE)
    # llama.cpp's generator and repeng write these two, and repeng reads no file without the hint.
    writer.add_string(f"{_ARCHITECTURE}.model_hint", base.family.architecture)
    writer.add_uint32(f"{_ARCHITECTURE}.layer_count", len(vectors))
    writer.add_bool(_IS_CHAT, is_chat)
    tensors = {f"direction.{layer}": vectors[layer] for layer in sorted(vectors)}
    finish_file(writer, tensors, card, record)
