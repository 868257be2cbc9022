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
    with replacing(path) as partial:
        partial.unlink(missing_ok=True)
        partial.touch()
        mode = partial.stat().st_mode  # What the user's umask allows. safetensors would leave it to the owner alone.
        tensors = {key: value.to("cpu", copy=True).contiguous() for key, value in weights.items()}
        save_file(tensors, partial, metadata={"format": "pt"})
        partial.chmod(mode)


def write_export(
    folder: Path, manifest: dict[str, Any], weights: dict[str, Tensor], card: str, parts: dict[str, list[Any]]
) -> None:
    """`parts` names subfolders, each with the configs and tokenizers to save in it. They never change within a run.

    The manifest is written last, so a folder that has one is whole.
    """
    for name, members in parts.items():
        if name == ".":
            with TemporaryDirectory(prefix=".", dir=folder) as staged:
                for member in members:
                    member.save_pretrained(staged)
                for path in Path(staged).iterdir():
                    shutil.rmtree(folder / path.name, ignore_errors=True)
                    path.replace(folder / path.name)
        elif not ((folder / MANIFEST).exists() and (folder / name).exists()):
            shutil.rmtree(folder / name, ignore_errors=True)
            with replacing(folder / name) as partial:
                for member in members:
                    member.save_pretrained(partial)
    save_weights(folder / WEIGHTS, weights)
    write_text(folder / "README.md", card)
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **private.withheld(manifest, folder)})


def stopping_config(model: Any, tokenizer: Any) -> Any:
    """The model's generation config, with all that ends a reply. One that lacks the end of a turn never stops."""
    config, tokens = copy.deepcopy(model.generation_config), Tokens(tokenizer)
    listed = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    stops = [token for token in dict.fromkeys([*listed, *tokens.ending, *ends_of_turn(tokens)]) if token is not None]
    config.eos_token_id = stops[0] if len(stops) == 1 else stops or None
    config._from_model_config = False  # Or the model's config would replace it.
    # transformers loads a sampler's settings without do_sample, as many models publish them, and refuses to save them.
    if any(getattr(config, name) is not None for name in ("temperature", "top_k", "top_p", "min_p")):
        config.do_sample = True
    return config


def write_lm_export(folder: Path, model: Any, tokenizer: Any, manifest: dict[str, Any], card: str) -> None:
    """The export of a trained causal LM, which is also a folder that `transformers` loads."""
    # The config's own save_pretrained would drop the name of the weights.
    config = {**json.loads(model.config.to_json_string()), "transformers_weights": WEIGHTS}
    write_json(folder / "config.json", config)
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters())
    weights = {name: tensor for name, tensor in model.state_dict().items() if name not in tied}
    write_export(folder, manifest, weights, card, {".": [stopping_config(model, tokenizer), tokenizer]})


def find_export(name: str | os.PathLike[str]) -> Path:
    """The export that `name` means: an export folder, a run folder, or a Hub id."""
    path = Path(name).expanduser()
    if not path.exists():
        home, _, label = str(name).rpartition(":")
        if home and is_export(home):
            raise UserError(
                f"{home} takes no label such as {label!r} here. Only a head does, where it steers or scores."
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
    problem = f"{name} does not exist. Give a run folder, its export folder, or a Hub id"
    if name.count("/") != 1 or Path(name).parent.exists() or name.startswith("runs/"):
        raise UserError(f"{problem}.")
    try:
        huggingface_hub.hf_hub_download(name, MANIFEST)  # Not gigabytes of some other model.
        return Path(huggingface_hub.snapshot_download(name))
    except Exception as error:  # The Hub client has many kinds, and they differ between versions.
        raise UserError(f"{problem}. The Hub said: {first_line(error)}") from error


def read_manifest(folder: Path) -> dict[str, Any]:
    """With its LM, its corpus and its class where they are now."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{folder} has format {manifest['format_version']}, from a newer steerlet. Upgrade steerlet."
            )
        manifest = private.recalled(manifest, folder)
        migrate_manifest(manifest)
        spec, training = manifest.get(manifest.get("kind"), {}), manifest.get("training", {})
        if "lm" in spec and spec["lm"] not in training.get("commits", {}):
            spec["lm"] = located_model(spec["lm"], folder)
        if "reading" in training:
            training["data"] = relocated(private.shown(training["data"]), folder)
        file, _, class_name = private.shown(manifest.get("class_path", "")).rpartition(":")
        if file.endswith(".py"):
            manifest["class_path"] = f"{relocated(file, folder)}:{class_name}"
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(folder / MANIFEST, error) from error
    return manifest


def load_weights(folder: Path, network: nn.Module, name: str = WEIGHTS, only: Collection[str] | None = None) -> None:
    """`only` names what the file must hold, where that is not all of the network."""
    try:
        weights = load_file(folder / name)
        names_before = set(network.state_dict())
        migrate_lora(network, weights)
        adapt_stored_experts(network, weights)
        if only is not None:
            added_names = network.state_dict().keys() - names_before  # Those of an adapter on experts
            strays = weights.keys() ^ {*only, *added_names}
            if strays:
                raise RuntimeError(f"it does not fit the network, at {min(strays)}")
        network.load_state_dict(weights, strict=only is None)
    except (OSError, SafetensorError, RuntimeError) as error:
        raise damaged(folder / name, error) from error


def damaged(path: Path, error: Exception) -> UserError:
    return UserError(
        f"{path} is missing or damaged ({first_line(error)}). Copy the export again, "
        "or delete it and repeat the training command, which writes it anew from the checkpoint."
    )
