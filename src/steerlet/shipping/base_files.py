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
    "tokenizer*",
    "tokenization*.py",
    "vocab*",
    "merges*",
    "*.model",
    "*.tiktoken",
    "tekken.json",
    "*_tokens*.json",
    "chat_template*",
    "additional_chat_templates/*",
    "*processor*.json",
    "LICENSE*",
    "NOTICE*",
]
#: The endings of the settings in which `transformers` and training scripts note where a file was
_PATH_ENDINGS = ("_path", "_file", "_dir")


def _is_absolute_path(value: Any) -> bool:
    """Whether a value is one on any system, since a config may come from another machine."""
    if not isinstance(value, str):
        return False
    return PurePosixPath(value).is_absolute() or PureWindowsPath(value).is_absolute()


def without_local_paths(config: Any) -> Any:
    """A config's JSON, less the settings that say where its model lay on someone's machine."""
    if not isinstance(config, dict):
        return config
    public = {}
    for name, value in config.items():
        if name.endswith("name_or_path"):
            continue
        if name.endswith(_PATH_ENDINGS) and _is_absolute_path(value):
            continue
        public[name] = without_local_paths(value)
    return public


def _copy(path: Path, copy: Path) -> None:
    copy.parent.mkdir(exist_ok=True)
    if path.name.endswith("_config.json"):
        write_json(copy, without_local_paths(json.loads(path.read_bytes())))
    else:
        shutil.copyfile(path, copy)


def copy_base_files(name: str, target: Path) -> None:
    """Copy an LM's files but for its weights and config. If it is an adapter, its own replace its base's."""
    base = base_of(name)
    if base:
        copy_base_files(base, target)
    home = Path(name)
    if not home.is_dir():
        repository, revision = split_revision(name)
        home = Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=_PATTERNS))
    for pattern in _PATTERNS:
        for path in home.glob(pattern):
            if path.is_file():
                _copy(path, target / path.relative_to(home))
