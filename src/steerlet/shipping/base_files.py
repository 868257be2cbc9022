"""The files beside an LM's weights. Engines and converters read some that `transformers` neither needs nor saves."""

import shutil
from pathlib import Path

import huggingface_hub

from steerlet.models.adapters import base_of
from steerlet.models.names import split_revision

_PATTERNS = ["tokenizer*", "vocab*", "merges*", "*.model", "*.tiktoken", "tekken.json", "*_tokens*.json"]
_PATTERNS += ["chat_template*", "additional_chat_templates/*", "*processor*.json", "LICENSE*", "NOTICE*"]


def copy_base_files(name: str, target: Path) -> None:
    """As they are. An adapter's own take the place of its base's."""
    if base := base_of(name):
        copy_base_files(base, target)
    repository, revision = split_revision(name)
    if not (home := Path(name)).is_dir():
        home = Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=_PATTERNS))
    for path in (path for pattern in _PATTERNS for path in home.glob(pattern) if path.is_file()):
        (copy := target / path.relative_to(home)).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
