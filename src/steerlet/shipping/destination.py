"""What `merge` may replace: only what an earlier merge wrote, and no one has changed since."""

import hashlib
import json
from pathlib import Path
from typing import Any

from steerlet.errors import UserError
from steerlet.shipping.base import GGUF_FORMATS, Format
from steerlet.shipping.gguf_file import is_earlier_merge
from steerlet.storage import write_json

#: The file that describes a merged folder. Its "files" has each other file's SHA-256, by its path in the folder.
RECORD = "steerlet_merge.json"
_ELSEWHERE = "Give a new or empty folder as --out."


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_record(folder: Path, record: dict[str, Any]) -> None:
    """Store a merge's record in its folder, with the hashes of the files there. Call it when the folder is whole."""
    files = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            files[path.relative_to(folder).as_posix()] = _sha256(path)
    write_json(folder / RECORD, {**record, "files": files})


def _recorded_files(folder: Path) -> dict[str, str] | None:
    """The hashes in a folder's record, by file. It is None if no merge wrote the folder."""
    try:
        files = json.loads((folder / RECORD).read_bytes())["files"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if not isinstance(files, dict):
        raise UserError(f"{folder} is a merge whose record cannot tell if you have edited it. Delete it. {_ELSEWHERE}")
    return files


def _check_folder(folder: Path) -> None:
    """Refuse a folder that holds any file which is not as a merge left it."""
    recorded = _recorded_files(folder)
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if path.is_dir() and not path.is_symlink():
            continue
        if recorded is None or name not in (RECORD, *recorded):
            raise UserError(f"{folder} holds {name}, which no merge wrote. {_ELSEWHERE}")
        if name != RECORD and _sha256(path) != recorded[name]:
            raise UserError(
                f"{path} was edited after it was merged, and a new merge would replace it. "
                "Move it out of that folder, or give another --out."
            )


def check_replaceable(out: Path, format: Format, lm_name: str) -> None:
    """Refuse an --out where a merge in that format would destroy something."""
    if format in GGUF_FORMATS:
        is_another_file = out.exists() and not is_earlier_merge(out)
        if out.suffix != ".gguf" or is_another_file:
            raise UserError(f"--out must name a new .gguf file, or one that a merge wrote, and {out} is neither.")
    elif out.is_file():
        raise UserError(f"{out} is a file, which no merge wrote. {_ELSEWHERE}")
    elif out.exists():
        _check_folder(out)
        if Path(lm_name) == out:
            raise UserError(f"{out} holds the LM that is being merged into. {_ELSEWHERE}")
