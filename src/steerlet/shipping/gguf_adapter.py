"""Changes as one file for llama.cpp's --lora."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from steerlet.errors import UserError
from steerlet.lm.low_rank import Changes, Factors, of_one_rank
from steerlet.shipping.base import Base

#: It marks a file that a merge wrote, and may replace.
_RECORD = "steerlet.merge"
_IN_A_LAYER = re.compile(r"\.(?P<layer>\d+)\.(?P<map>.+)")


def import_gguf() -> Any:
    try:
        import gguf
    except ImportError:
        raise UserError("--format gguf needs the gguf package. Install it with: pip install gguf") from None
    return gguf


def is_earlier_merge(path: Path) -> bool:
    reader = import_gguf().GGUFReader
    with suppress(OSError, ValueError, IndexError):
        return _RECORD in reader(path).fields
    return False


def _converted(base: Base, changes: Changes) -> dict[str, Factors]:
    """By llama.cpp's names for the tensors, and in its layout."""
    converted = {}
    for module, change in changes.items():
        place = _IN_A_LAYER.search(module)
        tensor = base.family.tensors.get(place["map"] if place else module)
        if tensor is None:
            raise UserError(f"llama.cpp is not known to read a change to {module} rightly. Use --format model.")
        prefix = f"blk.{place['layer']}." if place else ""
        converted[f"{prefix}{tensor.name}.weight"] = tensor.convert(change, base.config.get_text_config())
    return converted


def write_gguf_adapter(path: Path, base: Base, changes: Changes, card: str, record: dict[str, Any]) -> None:
    tensors = of_one_rank(_converted(base, changes))
    rank = max(change.rank for change in tensors.values())
    writer = import_gguf().GGUFWriter(path, base.family.architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank)  # llama.cpp scales a change by alpha / rank.
    writer.add_description(card)
    writer.add_string(_RECORD, json.dumps(record))
    for name, change in tensors.items():
        writer.add_tensor(f"{name}.lora_a", change.down.T.cpu().contiguous().numpy())
        writer.add_tensor(f"{name}.lora_b", change.up.cpu().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
