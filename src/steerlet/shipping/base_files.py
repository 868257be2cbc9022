"""The files beside an LM's weights. Engines and converters read some that `transformers` neither needs nor saves."""

import json
import shutil
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import huggingface_hub

from steerlet.models.adapters import base_of
from steerlet.models.names import split_revision
from steerlet.storage import write_json

_PATTERNS = [
    *("tokenizer*", "tokenization*.py", "vocab*", "merges*", "*.model", "*.tiktoken", "tekken.json", "*_tokens*.json"),
    *("chat_template*", "additional_chat_templates/*", "*processor*.json", "LICENSE*", "NOTICE*"),
]
#: How the settings end in which `transformers` and training scripts note where a file was
_PLACES = ("_path", "_file", "_dir")


def _is_absolute_path(value: Any) -> bool:
    return isinstance(value, str) and (PurePosixPath(value).is_absolute() or PureWindowsPath(value).is_absolute())


def without_local_paths(config: Any) -> Any:
    """A config's JSON, less the settings that say where its model lay on someone's machine."""
    if not isinstance(config, dict):
        return config
    public = {}
    for name, value in config.items():
        is_a_place = name.endswith("name_or_path") or (name.endswith(_PLACES) and _is_absolute_path(value))
        if not is_a_place:
            public[name] = without_local_paths(value)
    return public


def _copy(path: Path, copy: Path) -> None:
    copy.parent.mkdir(exist_ok=True)
    if path.name.endswith("_config.json"):
        write_json(copy, without_local_paths(json.loads(path.read_bytes())))
    else:
        shutil.copyfile(path, copy)


def copy_base_files(name: str, target: Path) -> None:
    """An adapter's own take the place of its base's."""
    if base := base_of(name):
        copy_base_files(base, target)
    home = Path(name)
    if not home.is_dir():
        repository, revision = split_revision(name)
        home = Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=_PATTERNS))
    for pattern in _PATTERNS:
        for path in home.glob(pattern):
            if path.is_file():
                _copy(path, target / path.relative_to(home))
