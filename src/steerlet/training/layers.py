"""The --config files of a command line, and its other flags. Mistakes in these are told before torch is imported."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from steerlet import configs
from steerlet.errors import UserError, first_line

_DEFAULT_RECIPE = "energy"

Layer = dict[str, Any]


@dataclass(frozen=True)
class Layers:
    recipe: str
    base: Layer
    overlays: list[Layer]
    flags: list[str]


def _read(path: Path) -> Layer:
    try:
        layer = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError, RecursionError) as error:
        line = getattr(getattr(error, "problem_mark", None), "line", None)
        where = "" if line is None else f", line {line + 1}"
        raise UserError(
            f"{path}{where} is not valid YAML: {getattr(error, 'problem', None) or first_line(error)}."
        ) from None
    if not isinstance(layer, dict):
        raise UserError(f"{path} must map settings to values. `--print_config` prints such a file.")
    return layer


def read_layers(args: list[str]) -> Layers:
    names, flags, remaining = [], [], iter(args)
    for arg in remaining:
        if arg in ("--config", "-c"):
            names.append(next(remaining, ""))
        elif arg.startswith("--config="):
            names.append(arg.removeprefix("--config="))
        else:
            flags.append(arg)
    overlays = [_read(configs.find(name)) for name in names]
    recipe = next((str(layer["recipe"]) for layer in reversed(overlays) if "recipe" in layer), _DEFAULT_RECIPE)
    bases = {name: layer for name in configs.names() if (layer := _read(configs.packaged(name))).get("recipe") == name}
    if recipe not in bases:
        raise UserError(f"there is no recipe {recipe!r}. The recipes are: {', '.join(bases)}.")
    return Layers(recipe, bases[recipe], overlays, flags)
