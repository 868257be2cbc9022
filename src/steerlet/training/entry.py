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
# Anything but a name is a live object here, even where JSON could hold it, as with a list of texts.
_LIVE_UNLESS_NAMED = ("data.source", "model.guides", *_REWARDS)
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
    """A path as JSON holds it. Any other object that JSON cannot hold raises TypeError."""
    if not isinstance(value, os.PathLike):
        raise TypeError
    return os.fspath(value)


def _flag_text(name: str, value: Any) -> str | None:
    """A setting's value as the text of its flag, or None for a live object."""
    if isinstance(value, str | os.PathLike) and name != "model.guides":
        return os.fspath(value)
    if name in _LIVE_UNLESS_NAMED and value is not None:
        return None
    try:
        return json.dumps(value, default=_path_text)
    except TypeError:
        return None


def _corpus_stand_in(source: Any) -> str:
    corpus = Corpus(source, ReadSettings())
    fingerprints = []
    for shards in corpus.splits.values():
        fingerprints += [shard.fingerprint(False) for shard in shards]
    return f"{corpus.name} ({digest(fingerprints)})"


def _model_stand_in(name: str, value: Any) -> str:
    """`value` is a model, or a model with its tokenizer."""
    model = value[0] if isinstance(value, tuple) else value
    # Only these are hashed. Any other change of the LM finds the same folder, whose run then refuses, and says why.
    if isinstance(model, nn.Module):
        identity: Any = weights_fingerprint(weights_of(model))
    elif hasattr(model, "fingerprint"):
        identity = {part: model.fingerprint[part] for part in ("weights", "tokenizer")}
    else:
        raise UserError(f"{name} must be a name, a transformers model or what load_lm gave, not {model!r:.80}.")
    return f"{name_of_model(value)} ({digest(identity)})"


def _stand_in(name: str, value: Any) -> str | None:
    """What a run's settings say of a live model, corpus or reward. Its content then names the default folder."""
    if name == "data.source":
        return _corpus_stand_in(value)
    if name in ("model.lm", "model.encoder"):
        return _model_stand_in(name, value)
    if name in _REWARDS:
        return spelled(value)
    if name == "model.guides":
        guides = value if type(value) is list else [value]
        return json.dumps([spelled(guide) for guide in guides])
    return None


def _is_group(keyword: str, value: Any) -> bool:
    """Whether a keyword holds a group's settings. A dict may also be one setting's value, or a corpus by split."""
    return isinstance(value, Mapping) and "." not in keyword and keyword != "source" and "train" not in value


def _is_class_or_instance(keyword: str, value: Any) -> bool:
    """Whether `model` or `data` gives the module or the DataModule itself, and not the LM or the corpus."""
    if isinstance(value, type | LightningModule | LightningDataModule):
        return True
    if not isinstance(value, str) or not is_import_path(value):
        return False
    return keyword == "model" or ":" in value  # A file's name, such as news.csv, looks like an import path.


def _by_flag(keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `train`, flat, by the flags' names. A class or a built module stays under `model` or `data`."""
    values = {}
    for keyword, value in keywords.items():
        if _is_group(keyword, value):
            for argument, setting in value.items():
                name = keyword if argument == "class_path" else f"{keyword}.{argument}"
                values[name] = setting
        elif keyword in ("model", "data") and _is_class_or_instance(keyword, value):
            values[keyword] = value
        elif keyword in ("lm", "model"):
            values["model.lm"] = value
        elif keyword in ("source", "data"):
            values["data.source"] = value
        else:
            values[keyword] = value
    return values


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
    config_names = [config] if isinstance(config, str | os.PathLike) else config
    flags = [f"--config={os.fspath(name)}" for name in config_names]
    values = _by_flag(settings)
    if tokenizer is not None:
        if isinstance(values.get("model.lm", ""), str | os.PathLike):
            raise UserError("tokenizer goes with a live model. Give that as lm.")
        values["model.lm"] = (values["model.lm"], tokenizer)
    live = {}
    for name, value in values.items():
        text = _flag_text(name, value)
        if text is None:
            live[name] = value
            text = _stand_in(name, value)
        if text is not None:
            flags.append(f"--{name}={text}")
    with as_one_rank():
        parsed = parse_settings([*flags, *args], "train", DESCRIPTION, live)
        return Run(parsed.run_dir, run_training(parsed))
