"""What a model is called: a folder, a Hub id, or `ID@REVISION` for one commit, branch or tag of it."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError

from steerlet import private
from steerlet.errors import UserError, first_line
from steerlet.locations import relocated
from steerlet.storage import MANIFEST

#: What a live model is called where it has no name.
UNNAMED = "your model"
_CONFIG = "config.json"
_ADAPTER_CONFIG = "adapter_config.json"


def portable_name(name: str | os.PathLike[str]) -> str:
    """A name that finds the same model from any working folder. A run's folder means the LM that it exported."""
    path = Path(name).expanduser()
    export = path / "export"
    exports_an_lm = (export / _CONFIG).exists() or (export / _ADAPTER_CONFIG).exists()
    if exports_an_lm and not (path / _CONFIG).exists():
        path = export
    if str(name) and path.exists():  # An empty name would be the working folder.
        return str(path.resolve())
    return str(name)


def located_model(name: str, export: Path) -> str:
    """Where the model is that an export names. One that lay on another machine is `UNNAMED`, unless it came along."""
    name = private.recalled(name, export)
    if not private.is_reference(name):
        return relocated(name, export)
    # Its last name alone must not be taken for the Hub id of someone else's model.
    folder = relocated(private.shown(name), export)
    return folder if Path(folder).exists() else UNNAMED


def exported_manifest(name: str) -> dict[str, Any]:
    """The steerlet.json of an LM that was trained here, as it is stored. It is empty for any other LM."""
    path = local_file(name, MANIFEST)
    if path is None:
        return {}
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Copy the export again.") from error


def split_revision(name: str) -> tuple[str, str | None]:
    """The repository and the revision in `ID@REVISION`. A folder's name may hold an @, and has no revision."""
    repository, _, revision = name.partition("@")
    if revision and not Path(name).exists():
        return repository, revision
    return name, None


def local_file(name: str, file: str) -> Path | None:
    """One of a model's files, from its folder or from what has been downloaded. It asks no server."""
    if Path(name).exists():
        path = Path(name, file)
        return path if path.is_file() else None
    repository, revision = split_revision(name)
    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, file, revision=revision)
    except HFValidationError:
        return None
    return Path(cached) if isinstance(cached, str) else None  # The cache also records that a file does not exist.


def adapter_config(name: str) -> Path | None:
    """The config file of the PEFT adapter `name`, or None if that is no adapter."""
    return local_file(name, _ADAPTER_CONFIG)


def fetch_adapter_config(name: str) -> None:
    """Download the config of an adapter on the Hub, so that `adapter_config` knows it for one."""
    if Path(name).exists() or local_file(name, _CONFIG) or adapter_config(name):
        return
    repository, revision = split_revision(name)
    with suppress(Exception):  # Most models have no such file. Loading reports whatever else is wrong.
        huggingface_hub.hf_hub_download(repository, _ADAPTER_CONFIG, revision=revision)


def commit_of(name: str) -> str | None:
    """The Hub commit that was last downloaded under this name. A folder has none."""
    if Path(name).expanduser().exists():
        return None
    for file in (_ADAPTER_CONFIG, _CONFIG):
        path = local_file(name, file)
        if path:
            return path.parent.name  # The cache holds each commit's files in a folder of that name.
    return None


def pinned(name: str, commits: dict[str, str]) -> str:
    """`name` at its commit among `commits`, where that can still be had. Otherwise fingerprints tell if it matters."""
    repository, _ = split_revision(name)
    if repository not in commits or Path(name).exists():
        return name
    for file in (_CONFIG, _ADAPTER_CONFIG):
        with suppress(Exception):  # The Hub client has many kinds, and they differ between versions.
            huggingface_hub.hf_hub_download(repository, file, revision=commits[repository])
            return f"{repository}@{commits[repository]}"
    return name
