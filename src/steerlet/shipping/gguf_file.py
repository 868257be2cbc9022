"""What the two kinds of GGUF file that `merge` writes have in common."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from steerlet.errors import UserError

#: The field that holds a merge's record. It marks a file that a merge wrote, and may replace.
_RECORD = "steerlet.merge"
#: What the `gguf` package raises for a file that is missing, cut off or of another format
READ_ERRORS = (OSError, ValueError, IndexError, KeyError)


def import_gguf() -> Any:
    try:
        import gguf
    except ImportError:
        raise UserError("a GGUF file needs the gguf package. Install it with: pip install gguf") from None
    return gguf


def is_earlier_merge(path: Path) -> bool:
    """Whether that is a GGUF file which a merge wrote."""
    gguf = import_gguf()
    try:
        return _RECORD in gguf.GGUFReader(path).fields
    except READ_ERRORS:
        return False


def finish_file(writer: Any, tensors: Mapping[str, Tensor], card: str, record: dict[str, Any]) -> None:
    """Give a `gguf.GGUFWriter` its tensors and the merge's card and record, and write its file."""
    writer.add_description(card)
    writer.add_string(_RECORD, json.dumps(record))
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.cpu().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
