"""What an export leaves out, because it may be handed to others: local paths, and the text of prompts.

The export holds a reference in the value's place, such as "my-model (private, 0123456789abcdef)". The value stays in
this user's cache, and in the folder of the run, so the export finds it again wherever one of those is at hand.
"""

import re
from pathlib import Path
from typing import Any

from steerlet.keys import digest
from steerlet.locations import is_local, without_path
from steerlet.storage import cache_root, write_text

#: The fields of a manifest, and the settings of a run, that hold a user's prompt
PROMPT_FIELDS = ("system", "instruction", "opposite", "rules")
_PATH_FIELDS = ("lm", "data", "reward", "against")
_REFERENCE = re.compile(r"(.*) \(private, ([0-9a-f]{16})\)")
_IN_A_RUN = ".private"


def _stores(export: Path) -> list[Path]:
    """The folders that keep an export's private values. A decoder's export holds its encoder's, one level down."""
    stores = [cache_root() / "private"]
    for folder in export.resolve().parents[:2]:
        if (folder / "config.yaml").is_file() and (folder / "checkpoints").is_dir():
            stores.append(folder / _IN_A_RUN)
    return stores


def _reference(value: str, shown: str, export: Path) -> str:
    key = digest(value)
    for store in _stores(export):
        if not (store / key).is_file():
            store.mkdir(parents=True, exist_ok=True)
            write_text(store / key, value)
    return f"{shown} (private, {key})"


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def withheld(value: Any, export: Path, field: str = "lm") -> Any:
    """A name, or a tree of JSON values, with a reference in the place of each local path and each prompt."""
    if isinstance(value, dict):
        return {name: withheld(item, export, name) for name, item in value.items()}
    if not isinstance(value, str) or is_reference(value):
        return value
    if field in PROMPT_FIELDS:
        return _reference(value, "a prompt", export)
    if (field in _PATH_FIELDS or field.endswith(("_path", "_file"))) and is_local(value):
        return _reference(value, without_path(value), export)
    return value


def recalled(value: Any, export: Path) -> Any:
    """The reverse of `withheld`. A reference whose value is not at hand stays as it is."""
    if isinstance(value, dict):
        return {name: recalled(item, export) for name, item in value.items()}
    reference = _REFERENCE.fullmatch(value) if isinstance(value, str) else None
    if reference is None:
        return value
    for store in _stores(export):
        if (store / reference[2]).is_file():
            return (store / reference[2]).read_bytes().decode()
    return value


def shown(text: str) -> str:
    """What a reference tells of its value: a path's last name. Any other text is given back."""
    reference = _REFERENCE.fullmatch(text)
    return reference[1] if reference else text


def public_settings(value: Any, name: str = "") -> Any:
    """A run's settings, by their flags' names, as a dashboard may have them."""
    if isinstance(value, dict):
        return {key: public_settings(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [public_settings(item, name) for item in value]
    if not isinstance(value, str):
        return value
    if name.rpartition(".")[2] in PROMPT_FIELDS:
        return f"a prompt ({digest(value)})"  # Runs that differ in it can still be told apart.
    return without_path(value)
