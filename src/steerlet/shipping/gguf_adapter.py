"""Changes as one file for llama.cpp's --lora."""

import re
from pathlib import Path
from typing import Any

from steerlet.errors import UserError
from steerlet.lm.low_rank import Changes, Factors, of_one_rank
from steerlet.shipping.base import Base
from steerlet.shipping.gguf_file import finish_file, import_gguf

_IN_A_LAYER = re.compile(r"\.(?P<layer>\d+)\.(?P<map>.+)")


def _converted(base: Base, changes: Changes) -> dict[str, Factors]:
    """The changes by llama.cpp's names for the tensors, and in its layout."""
    converted = {}
    for module, change in changes.items():
        place = _IN_A_LAYER.search(module)
        if place:
            prefix = f"blk.{place['layer']}."
            tensor = base.family.tensors.get(place["map"])
        else:
            prefix = ""
            tensor = base.family.tensors.get(module)
        if tensor is None:
            raise UserError(f"llama.cpp is not known to read a change to {module} rightly. Use --format model.")
        converted[f"{prefix}{tensor.name}.weight"] = tensor.convert(change, base.config.get_text_config())
    return converted


def write_gguf_adapter(path: Path, base: Base, changes: Changes, card: str, record: dict[str, Any]) -> None:
    converted = of_one_rank(_converted(base, changes))
    rank = max(change.rank for change in converted.values())
    writer = import_gguf().GGUFWriter(path, base.family.architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank)  # llama.cpp scales a change by alpha / rank.

    tensors = {}
    for name, change in converted.items():
        tensors[f"{name}.lora_a"] = change.down.T  # [rank, inputs]
        tensors[f"{name}.lora_b"] = change.up  # [outputs, rank]
    finish_file(writer, tensors, card, record)
