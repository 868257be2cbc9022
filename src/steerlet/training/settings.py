"""From a command line to a run's settings: the recipe, then each --config in order, then the flags."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch import Trainer

from steerlet import configs
from steerlet.callbacks.checkpoints import Checkpoints
from steerlet.callbacks.run_folder import CONFIG_HEADING
from steerlet.callbacks.wandb_logger import Wandb
from steerlet.keys import digest
from steerlet.parsing import Parser, new_parser
from steerlet.storage import local_path
from steerlet.training.changes import defines_run
from steerlet.training.layers import read_layers
from steerlet.training.recipes import RECIPES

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


@dataclass(frozen=True)
class Settings:
    """`values` are plain and flat, by their flags' names. `objects` has the classes that they name instantiated."""

    values: dict[str, Any]
    objects: Namespace
    text: str
    run_dir: Path
    ckpt_path: Path | None

    @property
    def recipe(self) -> str:
        return self.values["recipe"]

    @property
    def seed(self) -> int:
        return self.values["seed"]

    def group(self, name: str) -> dict[str, Any]:
        return dict(vars(self.objects[name]))


def _parser(recipe: str, command: str, description: str | None) -> Parser:
    parser = new_parser(command, description)
    named = f"A recipe, an overlay or a YAML file; later ones win. The names: {', '.join(configs.names())}."
    parser.add_argument("--config", action="config", help=named)
    parser.add_argument("--recipe", choices=list(RECIPES), default=recipe, help="What is trained. A recipe sets it.")
    parser.add_argument("--run_dir", type=str | None, help="The run's folder. By default runs/RECIPE-HASH.")
    parser.add_argument("--ckpt_path", type=str | None, help="Go on from this checkpoint.")
    parser.add_argument("--seed", type=int, default=0, help="Keys every random draw.")
    parts = RECIPES[recipe]
    groups: dict[str, Any] = {"model": parts.module, "data": parts.data, **parts.callbacks}
    for name, kind in {**groups, "checkpoint": Checkpoints, "wandb": Wandb}.items():
        parser.add_class_arguments(kind, name, instantiate=False, skip={"seed", "folder", "clock", "load_on"})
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


def parse_settings(args: list[str], command: str, description: str | None) -> Settings:
    layers = read_layers(args)
    recipe, base = layers.recipe, layers.base
    parser = _parser(recipe, command, description)
    parsed = parser.parse_args(_layered([base, *layers.overlays], layers.flags))
    run_dir, ckpt_path = parsed.run_dir, parsed.ckpt_path
    parsed.ckpt_path = None  # It is this start's, not the run's.

    def plain(namespace: Namespace) -> dict[str, Any]:
        values = _flat(yaml.safe_load(parser.dump(namespace, skip_unset=False)))
        return {name: value for name, value in values.items() if name not in ("run_dir", "ckpt_path")}

    values = plain(parsed)
    if run_dir is None:
        # Only what differs from the recipe, so that a setting added in a later version moves no run.
        usual = plain(parser.parse_args(_layered([base], [])))
        chosen = {name: value for name, value in values.items() if defines_run(name) and value != usual[name]}
        run_dir = f"runs/{recipe}-{digest(chosen)[:8]}"
    text = CONFIG_HEADING + parser.dump(parsed, skip_unset=False)
    checkpoint = None if ckpt_path is None else local_path(ckpt_path, "--ckpt_path")
    return Settings(values, parser.instantiate(parsed), text, local_path(run_dir, "--run_dir"), checkpoint)
