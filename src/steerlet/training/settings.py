"""From a command line to a run's settings: the recipe, then each --config in order, then the flags."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch import Trainer

from steerlet import configs
from steerlet.callbacks.checkpoints import Checkpoints
from steerlet.callbacks.wandb_logger import Wandb
from steerlet.datamodules.ordered import OrderedDataModule
from steerlet.imports import import_object, path_of
from steerlet.keys import digest
from steerlet.lightning_modules.base import PLACING
from steerlet.parsing import Parser, new_parser
from steerlet.storage import local_path
from steerlet.training.changes import defines_run
from steerlet.training.layers import Layer, base_layers, read_layers
from steerlet.training.recipes import RECIPES, Recipe, recipe_for

# These would work against the run's folder or its clock.
_NOT_OFFERED = {
    *("fast_dev_run", "overfit_batches", "min_epochs", "min_steps", "reload_dataloaders_every_n_epochs", "barebones"),
    *("default_root_dir", "use_distributed_sampler", "limit_predict_batches", "gradient_clip_algorithm"),
    *("enable_autolog_hparams", "model_registry", "enable_checkpointing"),
}
_TRAINER_DEFAULTS = {
    "devices": 1,
    "gradient_clip_val": 1.0,
    "log_every_n_steps": 1,
    "num_sanity_val_steps": 0,
    "check_val_every_n_epoch": None,
    "enable_model_summary": False,
}
# A layer that gives either limit replaces both: asking for more steps must not leave the recipe's one epoch in force.
_NO_LIMITS = {"trainer.max_steps": "-1", "trainer.max_epochs": "null"}
# Even where they are live
_NAMED_IN_SETTINGS = ("model.lm", "model.encoder", "model.reward", "model.against", "model.guides", "data.source")


@dataclass(frozen=True)
class Settings:
    """`values` are plain and flat, by their flags' names. `objects` has the classes that they name instantiated.

    `live` holds what a program gave as objects, by the same names. They take the place of the parsed values.
    """

    values: dict[str, Any]
    objects: Namespace
    text: str
    run_dir: Path
    ckpt_path: Path | None
    parts: Recipe
    live: dict[str, Any]

    @property
    def recipe(self) -> str:
        return self.values["recipe"]

    @property
    def seed(self) -> int:
        return self.values["seed"]

    @property
    def is_sharded(self) -> bool:
        return self.values["trainer.strategy"] == "fsdp"

    @property
    def has_server(self) -> bool:
        return any(self.values.get(f"{group}.server") for group in self.parts.callbacks)

    def group(self, name: str) -> dict[str, Any]:
        own = {key.partition(".")[2]: value for key, value in self.live.items() if key.startswith(f"{name}.")}
        return {**vars(self.objects.get(name, Namespace())), **own}


def _parser(recipe: str, parts: Recipe, live: dict[str, Any], command: str, description: str | None) -> Parser:
    parser = new_parser(command, description)
    parser.epilog = "--model and --data also take a class of your own, as package.module:Class or file.py:Class."
    named = f"A recipe, an overlay or a YAML file; later ones win. The names: {', '.join(configs.names())}."
    parser.add_argument("--config", action="config", help=named)
    parser.add_argument("--recipe", choices=list(RECIPES), default=recipe, help="What is trained. A recipe sets it.")
    parser.add_argument("--run_dir", type=str | None, help="The run's folder. By default runs/RECIPE-HASH.")
    parser.add_argument("--ckpt_path", type=str | None, help="Go on from this checkpoint.")
    parser.add_argument("--seed", type=int, default=0, help="Keys every random draw.")
    groups: dict[str, Any] = {"model": parts.model, "data": parts.data, **parts.callbacks}
    for name, kind in {**groups, "checkpoint": Checkpoints, "wandb": Wandb}.items():
        is_ours = name != "data" or issubclass(kind, OrderedDataModule)
        skip = {"seed", "folder", "clock", "as_prompts", *PLACING} if is_ours else set()
        skip |= {key.partition(".")[2] for key in live if key.startswith(f"{name}.") and key not in _NAMED_IN_SETTINGS}
        skip |= {flag.partition(".")[2] for flag in parts.unused if flag.startswith(f"{name}.")}
        if name not in live:
            parser.add_class_arguments(kind, name, instantiate=False, skip=skip, fail_untyped=False)
    parser.add_class_arguments(Trainer, "trainer", instantiate=False, fail_untyped=False, skip=set(_NOT_OFFERED))
    parser.set_defaults({f"trainer.{name}": value for name, value in _TRAINER_DEFAULTS.items()})
    return parser


def _flat(tree: dict[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in tree.items():
        flat.update({f"{name}.{key}": v for key, v in value.items()} if isinstance(value, dict) else {name: value})
    return flat


def _layered(layers: list[dict[str, Any]], flags: list[str]) -> list[str]:
    steps = [(_flat(layer), [f"--config={yaml.safe_dump(layer)}"]) for layer in layers if layer]
    steps.append((dict.fromkeys(flag.partition("=")[0].removeprefix("--") for flag in flags), flags))
    lift = [f"--{name}={value}" for name, value in _NO_LIMITS.items()]
    return [arg for given, args in steps for arg in (lift if given.keys() & _NO_LIMITS else []) + args]


def _taken(layer: Layer, parser: Parser) -> Layer:
    """A packaged layer, less the settings that a user's class does not have."""
    flags = {flag.removeprefix("--") for flag in parser._option_string_actions}
    kept = {
        name: {key: one for key, one in value.items() if f"{name}.{key}" in flags} if isinstance(value, dict) else value
        for name, value in layer.items()
    }
    return {name: value for name, value in kept.items() if value != {}}


def parse_settings(
    args: list[str], command: str, description: str | None, live: dict[str, Any] | None = None
) -> Settings:
    layers, live = read_layers(args), dict(live or {})
    classes = {part: import_object(path) for part, path in layers.classes.items()}
    for part in live.keys() & {"model", "data"}:
        classes[part] = live.pop(part) if isinstance(live[part], type) else type(live[part])
    recipe, parts = recipe_for(layers.recipe, classes)
    parser = _parser(recipe, parts, live, command, description)
    base = _taken(base_layers()[recipe], parser)
    pairs = zip(layers.overlays, layers.are_packaged, strict=True)
    overlays = [_taken(layer, parser) if classes and is_packaged else layer for layer, is_packaged in pairs]
    parsed = parser.parse_args(_layered([base, *overlays], layers.flags))
    run_dir, ckpt_path = parsed.run_dir, parsed.ckpt_path
    parsed.ckpt_path = None  # It is this start's, not the run's.

    def plain(namespace: Namespace) -> dict[str, Any]:
        values = _flat(yaml.safe_load(parser.dump(namespace, skip_unset=False, skip_validation=True)))
        return {name: value for name, value in values.items() if name not in ("run_dir", "ckpt_path")}

    values, text = plain(parsed), parser.dump(parsed, skip_unset=False)
    own = {f"{part}.class": classes[part].__name__ if part in classes else None for part in ("model", "data")}
    if run_dir is None:
        # Only what differs from the recipe, so that a setting added in a later version moves no run.
        usual = plain(parser.parse_args(_layered([base], []), _skip_validation=True))
        chosen = {name: value for name, value in values.items() if defines_run(name) and value != usual.get(name)}
        chosen.update({name: value for name, value in own.items() if value})
        run_dir = f"runs/{(own['model.class'] or recipe).lower()}-{digest(chosen)[:8]}"
    if classes:
        tree = yaml.safe_load(text)
        tree.update({part: {"class_path": path_of(kind), **tree.get(part, {})} for part, kind in classes.items()})
        text = yaml.safe_dump(tree, sort_keys=False)
    paths = (local_path(run_dir, "--run_dir"), None if ckpt_path is None else local_path(ckpt_path, "--ckpt_path"))
    return Settings({**values, **own}, parser.instantiate(parsed), configs.CONFIG_HEADING + text, *paths, parts, live)
