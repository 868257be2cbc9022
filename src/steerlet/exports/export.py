"""The export folder that every kind of guide shares: steerlet.json, weights.safetensors and a model card."""

import copy
import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import huggingface_hub
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from steerlet import private
from steerlet.errors import UserError, first_line
from steerlet.locations import relocated
from steerlet.migrations import migrate_lora, migrate_manifest
from steerlet.models.names import located_model
from steerlet.networks.lora import adapt_stored_experts
from steerlet.storage import MANIFEST, is_export, replacing, write_json, write_text
from steerlet.tokenization.chat import ends_of_turn
from steerlet.tokenization.tokens import Tokens

FORMAT_VERSION = 1
WEIGHTS = "weights.safetensors"


def save_weights(path: Path, weights: dict[str, Tensor]) -> None:
    """Write a safetensors file, whole or not at all."""
    with replacing(path) as partial:
        partial.unlink(missing_ok=True)
        partial.touch()
        mode = partial.stat().st_mode  # What the user's umask allows. safetensors would leave it to the owner alone.
        tensors = {key: value.to("cpu", copy=True).contiguous() for key, value in weights.items()}
        save_file(tensors, partial, metadata={"format": "pt"})
        partial.chmod(mode)


def _save_beside(folder: Path, members: list[Any]) -> None:
    """Save configs and tokenizers in the folder itself. Each file is moved in once it is whole."""
    with TemporaryDirectory(prefix=".", dir=folder) as staging:
        for member in members:
            member.save_pretrained(staging)
        for path in Path(staging).iterdir():
            shutil.rmtree(folder / path.name, ignore_errors=True)
            path.replace(folder / path.name)


def _save_in_subfolder(subfolder: Path, members: list[Any]) -> None:
    shutil.rmtree(subfolder, ignore_errors=True)
    with replacing(subfolder) as partial:
        for member in members:
            member.save_pretrained(partial)


def write_export(
    folder: Path, manifest: dict[str, Any], weights: dict[str, Tensor], card: str, parts: dict[str, list[Any]]
) -> None:
    """Write an export. The manifest is written last, so a folder that has one is whole.

    `parts` names subfolders, each with the configs and tokenizers to save in it. They never change within a run.
    """
    for name, members in parts.items():
        is_saved = (folder / MANIFEST).exists() and (folder / name).exists()
        if name == ".":
            _save_beside(folder, members)
        elif not is_saved:
            _save_in_subfolder(folder / name, members)
    save_weights(folder / WEIGHTS, weights)
    write_text(folder / "README.md", card)
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **private.withheld(manifest, folder)})


def stopping_config(model: Any, tokenizer: Any) -> Any:
    """The model's generation config, with all that ends a reply. One that lacks the end of a turn never stops."""
    config = copy.deepcopy(model.generation_config)
    tokens = Tokens(tokenizer)
    listed = config.eos_token_id
    if not isinstance(listed, list):
        listed = [listed]
    distinct = dict.fromkeys([*listed, *tokens.ending, *ends_of_turn(tokens)])
    stops = [token for token in distinct if token is not None]
    if not stops:
        config.eos_token_id = None
    elif len(stops) == 1:
        config.eos_token_id = stops[0]
    else:
        config.eos_token_id = stops

    config._from_model_config = False  # Or the model's config would replace it.
    # transformers loads a sampler's settings without do_sample, as many models publish them, and refuses to save them.
    if any(getattr(config, name) is not None for name in ("temperature", "top_k", "top_p", "min_p")):
        config.do_sample = True
    return config


def write_lm_export(folder: Path, model: Any, tokenizer: Any, manifest: dict[str, Any], card: str) -> None:
    """Write the export of a trained causal LM, which is also a folder that `transformers` loads."""
    config = json.loads(model.config.to_json_string())
    config["transformers_weights"] = WEIGHTS  # The config's own save_pretrained would drop this.
    write_json(folder / "config.json", config)

    all_names = dict(model.named_parameters(remove_duplicate=False)).keys()
    tied_names = all_names - dict(model.named_parameters()).keys()  # The second name of each shared weight
    weights = {name: tensor for name, tensor in model.state_dict().items() if name not in tied_names}
    write_export(folder, manifest, weights, card, {".": [stopping_config(model, tokenizer), tokenizer]})


def find_export(name: str | os.PathLike[str]) -> Path:
    """The export that `name` means: an export folder, a run folder, or a Hub id."""
    path = Path(name).expanduser()
    if not path.exists():
        guide, _, label = str(name).rpartition(":")
        if guide and is_export(guide):
            raise UserError(
                f"{guide} takes no label such as {label!r} here. Only a head does, where it steers or scores."
            )
        path = _download(str(name))
    for folder in (path, path / "export"):
        if (folder / MANIFEST).is_file():
            return folder
    if path.suffix == ".ckpt":
        raise UserError(
            f"{name} is a checkpoint. Give its run's folder, or call load_from_checkpoint(...).export(DIR)."
        )
    if (path / "config.yaml").exists():
        raise UserError(f"the run {name} has no export yet: one is written at its first validation. Let it train on.")
    raise UserError(f"{name} has no {MANIFEST}. Give a run folder or its export folder.")


def _download(name: str) -> Path:
    """The folder of an export on the Hub. A name that looks like a mistyped path is not sent there."""
    problem = f"{name} does not exist. Give a run folder, its export folder, or a Hub id"
    if name.count("/") != 1 or Path(name).parent.exists() or name.startswith("runs/"):
        raise UserError(f"{problem}.")
    try:
        huggingface_hub.hf_hub_download(name, MANIFEST)  # Not gigabytes of some other model.
        return Path(huggingface_hub.snapshot_download(name))
    except Exception as error:  # The Hub client has many kinds, and they differ between versions.
        raise UserError(f"{problem}. The Hub said: {first_line(error)}") from error


def _relocate(manifest: dict[str, Any], folder: Path) -> None:
    """Make a manifest name its LM, its corpus and the file of its class where they are now."""
    spec = manifest.get(manifest.get("kind", ""), {})
    training = manifest.get("training", {})
    if "lm" in spec and spec["lm"] not in training.get("commits", {}):  # One with a commit is on the Hub.
        spec["lm"] = located_model(spec["lm"], folder)
    if "reading" in training:
        training["data"] = relocated(private.shown(training["data"]), folder)
    file, _, class_name = private.shown(manifest.get("class_path", "")).rpartition(":")
    if file.endswith(".py"):
        manifest["class_path"] = f"{relocated(file, folder)}:{class_name}"


def read_manifest(folder: Path) -> dict[str, Any]:
    """An export's steerlet.json in today's format, with its LM, its corpus and its class where they are now."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{folder} has format {manifest['format_version']}, from a newer steerlet. Upgrade steerlet."
            )
        manifest = private.recalled(manifest, folder)
        migrate_manifest(manifest)
        _relocate(manifest, folder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(folder / MANIFEST, error) from error
    return manifest


def load_weights(folder: Path, network: nn.Module, name: str = WEIGHTS, only: Collection[str] | None = None) -> None:
    """Load an export's weights into `network`. `only` names what the file must hold, where that is not all of it."""
    try:
        weights = load_file(folder / name)
        names_before = set(network.state_dict())
        migrate_lora(network, weights)
        adapt_stored_experts(network, weights)
        if only is not None:
            added_names = network.state_dict().keys() - names_before  # Of an adapter on experts or on a tower
            strays = weights.keys() ^ {*only, *added_names}
            if strays:
                raise RuntimeError(f"it does not fit the network, at {min(strays)}")
        network.load_state_dict(weights, strict=only is None)
    except (OSError, SafetensorError, RuntimeError) as error:
        raise damaged(folder / name, error) from error


def damaged(path: Path, error: Exception) -> UserError:
    """The error for a file of an export that could not be read."""
    return UserError(
        f"{path} is missing or damaged ({first_line(error)}). Copy the export again, "
        "or delete it and repeat the training command, which writes it anew from the checkpoint."
    )
