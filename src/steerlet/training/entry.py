"""`steerlet.train`: the command, from Python. Its keywords become flags, but for the live objects among them."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn

from steerlet.data.corpus import Corpus
from steerlet.data.settings import ReadSettings
from steerlet.errors import UserError
from steerlet.guide_base.spelling import spelled
from steerlet.imports import is_import_path
from steerlet.keys import digest
from steerlet.lm.loading import name_of_model
from steerlet.models.pretrained import weights_fingerprint, weights_of
from steerlet.training.ranks import as_one_rank
from steerlet.training.run import run_training
from steerlet.training.settings import parse_settings

Name = str | os.PathLike[str]
_REWARDS = ("model.reward", "model.against")
DESCRIPTION = "Train a guide. The same command again goes on from the last checkpoint."


@dataclass(frozen=True)
class Run:
    """A finished run. It stands for its folder wherever a guide or an LM is named.

    Attributes:
        folder: The run's folder.
        results: Its results.json.
    """

    folder: Path
    results: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.folder)

    __str__ = __fspath__


def _path_text(value: Any) -> str:
    if not isinstance(value, os.PathLike):
        raise TypeError
    return os.fspath(value)


def _flag_text(name: str, value: Any) -> str | None:
    """None for a live object."""
    if isinstance(value, str | os.PathLike) and name != "model.guides":
        return os.fspath(value)
    try:
        return (
            None
            if name in ("data.source", "model.guides", *_REWARDS) and value is not None
            else json.dumps(value, default=_path_text)
        )
    except TypeError:
        return None


def _stand_in(name: str, value: Any) -> str | None:
    """What a run's settings say of a live model, corpus or reward. Its content then names the default folder."""
    if name == "data.source":
        corpus = Corpus(value, ReadSettings())
        return f"{corpus.name} ({digest([x.fingerprint(False) for shards in corpus.splits.values() for x in shards])})"
    if name in _REWARDS:
        return spelled(value)
    if name == "model.guides":
        return json.dumps(list(map(spelled, value if type(value) is list else [value])))
    if name not in ("model.lm", "model.encoder"):
        return None
    model = value[0] if isinstance(value, tuple) else value
    if not (hasattr(model, "fingerprint") or isinstance(model, nn.Module)):
        raise UserError(f"{name} must be a name, a transformers model or what load_lm gave, not {model!r:.80}.")
    # Any other change of the LM finds the same folder, whose run then refuses to go on, and says why.
    if isinstance(model, nn.Module):
        weights: Any = weights_fingerprint(weights_of(model))
    else:
        weights = {part: model.fingerprint[part] for part in ("weights", "tokenizer")}
    return f"{name_of_model(value)} ({digest(weights)})"


def _by_flag(keywords: dict[str, Any]) -> dict[str, Any]:
    """Flat, by the flags' names. A class or a built module stays under `model` or `data`."""
    flat = {}
    for name, value in keywords.items():
        is_part = isinstance(value, type | LightningModule | LightningDataModule)
        is_part = is_part or (isinstance(value, str) and is_import_path(value) and (name == "model" or ":" in value))
        if isinstance(value, Mapping) and "." not in name and name != "source" and "train" not in value:
            flat.update({name if key == "class_path" else f"{name}.{key}": one for key, one in value.items()})
        elif name in ("lm", "source") or (name in ("model", "data") and not is_part):
            flat["model.lm" if name in ("lm", "model") else "data.source"] = value
        else:
            flat[name] = value
    return flat


def train(
    config: Name | Sequence[Name] = (), *, tokenizer: Any = None, args: Sequence[str] = (), **settings: Any
) -> Run:
    """Train a guide, or go on with its run, as `steerlet train` does.

    Under DDP with no launcher, Lightning starts the other ranks by running your script again.

    Args:
        config: A recipe, an overlay or a YAML file, or a list of them.
        lm: A name, a `transformers` model, or what `load_lm` gave. A live model is left as it was.
        tokenizer: That of a live model.
        source: A name, a `datasets.Dataset`, a list of texts or rows, or a dict of those by split.
        model: A dict of `--model.` settings, in which `class_path` may be your subclass of `GuideModule`. Or that
            class alone, or an instance of it.
        data: The same for `--data.` settings, and your `LightningDataModule`.
        args: Flags of the command, which come last.
        settings: The other flags, such as run_dir="runs/news" or trainer={"max_steps": 100, "callbacks": [mine]}.
    """
    flags = [f"--config={os.fspath(one)}" for one in ([config] if isinstance(config, str | os.PathLike) else config)]
    given, live = _by_flag(settings), {}
    if tokenizer is not None:
        if isinstance(given.get("model.lm", ""), str | os.PathLike):
            raise UserError("tokenizer goes with a live model. Give that as lm.")
        given["model.lm"] = (given["model.lm"], tokenizer)
    for name, value in given.items():
        if (text := _flag_text(name, value)) is None:
            live[name], text = value, _stand_in(name, value)
        flags += [] if text is None else [f"--{name}={text}"]
    with as_one_rank():
        parsed = parse_settings([*flags, *args], "train", DESCRIPTION, live)
        return Run(parsed.run_dir, run_training(parsed))
