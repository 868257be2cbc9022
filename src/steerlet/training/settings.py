"""From a command line to a run's settings: the recipe, then each --config in order, then the flags."""

from collections.abc import Collection, Iterable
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
from steerlet.training.layers import Layer, base_layer, read_layers
from steerlet.training.recipes import RECIPES, Recipe, recipe_for

# These arguments of the Trainer would work against the run's folder or its clock.
_NOT_OFFERED = {
    "barebones",
    "default_root_dir",
    "enable_autolog_hparams",
    "enable_checkpointing",
    "fast_dev_run",
    "gradient_clip_algorithm",
    "limit_predict_batches",
    "min_epochs",
    "min_steps",
    "model_registry",
    "overfit_batches",
    "reload_dataloaders_every_n_epochs",
    "use_distributed_sampler",
}
# The run gives these arguments to our classes by itself.
_SET_BY_THE_RUN = ("seed", "folder", "clock", "as_prompts", *PLACING)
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
# These keep their flags even where a program gives a live object, whose name then stands in the settings.
_NAMED_IN_SETTINGS = ("model.lm", "model.encoder", "model.reward", "model.against", "model.guides", "data.source")


@dataclass(frozen=True)
class Settings:
    """All that a command line, or a call of `steerlet.train`, says of a run.

    Attributes:
        values: Plain values, flat, by their flags' names.
        objects: The same by group, with the classes that they name instantiated.
        text: The same as YAML, for config.yaml.
        run_dir: The run's folder.
        ckpt_path: The checkpoint that this start was told to go on from.
        parts: The classes to build.
        live: What a program gave as objects, by the flags' names. They take the place of the parsed values.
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
        """The keyword arguments of one group's class, such as `model` or `trainer`."""
        arguments = dict(vars(self.objects.get(name, Namespace())))
        for argument in _arguments_in(name, self.live):
            arguments[argument] = self.live[f"{name}.{argument}"]
        return arguments


def _arguments_in(group: str, flags: Iterable[str]) -> list[str]:
    """Those flags that belong to a group, without the group's name."""
    return [flag.removeprefix(f"{group}.") for flag in flags if flag.startswith(f"{group}.")]


def _arguments_without_flags(group: str, parts: Recipe, live: Collection[str]) -> set[str]:
    given_live = [flag for flag in live if flag not in _NAMED_IN_SETTINGS]
    arguments = set(_arguments_in(group, [*given_live, *parts.unused]))
    is_foreign = group == "data" and not issubclass(parts.data, OrderedDataModule)
    if not is_foreign:
        arguments.update(_SET_BY_THE_RUN)
    return arguments


def _parser(recipe: str, parts: Recipe, live: dict[str, Any], command: str, description: str | None) -> Parser:
    """A parser with a group of flags for each class of the run, read from its constructor."""
    parser = new_parser(command, description)
    parser.epilog = "--model and --data also take a class of your own, as package.module:Class or file.py:Class."
    config_help = f"A recipe, an overlay or a YAML file; later ones win. The names: {', '.join(configs.names())}."
    parser.add_argument("--config", action="config", help=config_help)
    parser.add_argument("--recipe", choices=list(RECIPES), default=recipe, help="What is trained. A recipe sets it.")
    parser.add_argument("--run_dir", type=str | None, help="The run's folder. By default runs/RECIPE-HASH.")
    parser.add_argument("--ckpt_path", type=str | None, help="Go on from this checkpoint.")
    parser.add_argument("--seed", type=int, default=0, help="Keys every random draw.")
    classes: dict[str, Any] = {"model": parts.model, "data": parts.data, **parts.callbacks}
    classes.update(checkpoint=Checkpoints, wandb=Wandb)
    for group, group_class in classes.items():
        if group not in live:
            skip = _arguments_without_flags(group, parts, live)
            parser.add_class_arguments(group_class, group, instantiate=False, skip=set(skip), fail_untyped=False)
    parser.add_class_arguments(Trainer, "trainer", instantiate=False, fail_untyped=False, skip=set(_NOT_OFFERED))
    parser.set_defaults({f"trainer.{name}": value for name, value in _TRAINER_DEFAULTS.items()})
    return parser


def _flat(layer: Layer) -> dict[str, Any]:
    """A layer's settings by their flags' names."""
    values = {}
    for name, value in layer.items():
        if isinstance(value, dict):
            for argument, setting in value.items():
                values[f"{name}.{argument}"] = setting
        else:
            values[name] = value
    return values


def _lifted_limits(names: Collection[str]) -> list[str]:
    """Flags that lift both limits of the run's length, if these settings give either."""
    if not any(name in _NO_LIMITS for name in names):
        return []
    return [f"--{name}={value}" for name, value in _NO_LIMITS.items()]


def _command_line(layers: list[Layer], flags: list[str]) -> list[str]:
    """The parser's arguments: each layer in turn, and then the flags."""
    args = []
    for layer in layers:
        if layer:
            args += _lifted_limits(_flat(layer))
            args.append(f"--config={yaml.safe_dump(layer)}")
    flag_names = [flag.partition("=")[0].removeprefix("--") for flag in flags]
    return [*args, *_lifted_limits(flag_names), *flags]


def _without_unknown_settings(layer: Layer, parser: Parser) -> Layer:
    """A packaged layer, less the settings that a user's class does not have."""
    flags = parser._option_string_actions
    known = {}
    for name, value in layer.items():
        if isinstance(value, dict):
            value = {argument: setting for argument, setting in value.items() if f"--{name}.{argument}" in flags}
        if value != {}:
            known[name] = value
    return known


def _values_in(text: str) -> dict[str, Any]:
    """The settings in a parser's YAML by their flags' names, but for where the run lies and starts from."""
    values = _flat(yaml.safe_load(text))
    return {name: value for name, value in values.items() if name not in ("run_dir", "ckpt_path")}


def _default_run_dir(recipe: str, values: dict[str, Any], recipe_values: dict[str, Any]) -> str:
    """runs/NAME-HASH. Only what differs from the recipe is hashed, so a setting of a later version moves no run."""
    differing = {}
    for name, value in values.items():
        if defines_run(name) and value != recipe_values.get(name):
            differing[name] = value
    title = values["model.class"] or recipe
    return f"runs/{title.lower()}-{digest(differing)[:8]}"


def _with_class_paths(text: str, classes: dict[str, type]) -> str:
    """A parser's YAML, with the import path of each class of the user's at the top of its group."""
    layer = yaml.safe_load(text)
    for group, users_class in classes.items():
        layer[group] = {"class_path": path_of(users_class), **layer.get(group, {})}
    return yaml.safe_dump(layer, sort_keys=False)


def parse_settings(
    args: list[str], command: str, description: str | None, live: dict[str, Any] | None = None
) -> Settings:
    """The settings of a command line. `live` holds objects that a program gave, by their flags' names."""
    layers = read_layers(args)
    live = dict(live or {})
    classes = {group: import_object(path) for group, path in layers.classes.items()}
    for group in ("model", "data"):
        if isinstance(live.get(group), type):  # The run builds it, from its flags.
            classes[group] = live.pop(group)
        elif group in live:
            classes[group] = type(live[group])
    recipe, parts = recipe_for(layers.recipe, classes)
    parser = _parser(recipe, parts, live, command, description)

    base = _without_unknown_settings(base_layer(recipe), parser)
    all_layers = [base]
    for overlay in layers.overlays:
        if classes and overlay.is_packaged:
            all_layers.append(_without_unknown_settings(overlay.layer, parser))
        else:
            all_layers.append(overlay.layer)
    parsed = parser.parse_args(_command_line(all_layers, layers.flags))
    ckpt_path = parsed.ckpt_path
    parsed.ckpt_path = None  # It is this start's, not the run's.

    text = parser.dump(parsed, skip_unset=False, skip_validation=True)  # Parsing has validated them.
    values = _values_in(text)
    for group in ("model", "data"):
        values[f"{group}.class"] = classes[group].__name__ if group in classes else None
    run_dir = parsed.run_dir
    if run_dir is None:
        defaults = parser.parse_args(_command_line([base], []), _skip_validation=True)
        recipe_values = _values_in(parser.dump(defaults, skip_unset=False, skip_validation=True))
        run_dir = _default_run_dir(recipe, values, recipe_values)
    if classes:
        text = _with_class_paths(text, classes)
    return Settings(
        values=values,
        run_dir=local_path(run_dir, "--run_dir"),
        ckpt_path=None if ckpt_path is None else local_path(ckpt_path, "--ckpt_path"),
        objects=parser.instantiate(parsed),
        text=configs.CONFIG_HEADING + text,
        parts=parts,
        live=live,
    )
