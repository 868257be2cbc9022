"""Heads that the PPLM authors' trainer saved: a state dict of `mlp.weight` and `mlp.bias`, and a JSON file."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from steerlet.errors import UserError, first_line
from steerlet.guides.pplm.head import Attribute, AttributeSpec
from steerlet.lm.loading import load_lm
from steerlet.storage import exclusively, local_path

# The authors' files name these LMs without their owners.
_SHORT_NAMES = {
    "distilgpt2": "distilbert/distilgpt2",
    "gpt2": "openai-community/gpt2",
    "gpt2-medium": "openai-community/gpt2-medium",
    "gpt2-large": "openai-community/gpt2-large",
    "gpt2-xl": "openai-community/gpt2-xl",
}
_MAX_TOKENS = 1024  # GPT-2's context


def _read_meta(path: Path) -> tuple[str, list[str]]:
    """The LM's name, and the labels in the order of the head's outputs."""
    try:
        meta = json.loads(path.read_bytes())
        indices = meta["class_vocab"]
        labels = sorted(indices, key=indices.get)
        if [indices[label] for label in labels] != list(range(meta["class_size"])):
            raise ValueError("class_vocab does not number the classes from 0 to class_size")
        return str(meta["pretrained_model"]), labels
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(
            f"{path} cannot be used ({first_line(error)}). It needs class_size, class_vocab and pretrained_model."
        ) from error


def _read_head(path: Path) -> nn.Linear:
    try:
        state: Any = torch.load(path, map_location="cpu", weights_only=True)
        classes, width = state["mlp.weight"].shape
        head = nn.Linear(width, classes)
        head.load_state_dict({"weight": state["mlp.weight"], "bias": state["mlp.bias"]})
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except Exception as error:  # A file of another kind shows up as almost any error.
        raise UserError(
            f"{path} is not a plain state dict of mlp.weight and mlp.bias. Nothing else is unpickled."
        ) from error
    return head


def import_pplm(
    head: str | os.PathLike[str], meta: str | os.PathLike[str], out: str | os.PathLike[str], *, lm: str | None = None
) -> Attribute:
    """Turn the authors' two files into an export in the new folder `out`. `lm` overrides the LM that they name."""
    folder = local_path(out, "--out")
    with exclusively(folder.resolve()):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{out} already exists. Give a new or empty folder.")
        attribute = _imported(Path(head), Path(meta), lm)
        attribute.save(folder, {"data": f"imported from {Path(head).name}"})
    return attribute


def _imported(head: Path, meta: Path, lm: str | None) -> Attribute:
    """The head in those two files, once they are seen to fit each other and the LM."""
    name, labels = _read_meta(meta.expanduser())
    linear = _read_head(head.expanduser())
    if linear.out_features != len(labels):
        raise UserError(
            f"{head} has {linear.out_features} classes, and {meta} has {len(labels)}. Give a matching pair."
        )
    model = load_lm(lm or _SHORT_NAMES.get(name, name), device="cpu")
    if linear.in_features != model.width:
        raise UserError(
            f"{head} reads {linear.in_features} numbers, and {model.name} gives {model.width}. Give its LM with --lm."
        )
    spec = AttributeSpec(model.name, model.fingerprint, labels, model.width, _MAX_TOKENS)
    return Attribute(linear, spec, model)
