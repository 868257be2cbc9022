"""The --config files of a command line, and its other flags. Mistakes in these are told before torch is imported."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from steerlet import configs
from steerlet.errors import UserError, first_line
from steerlet.imports import is_import_path
from steerlet.migrations import migrate_config

Layer = dict[str, Any]


@dataclass(frozen=True)
class Layers:
    """`classes` are the import paths of a user's own `model` and `data`."""

    recipe: str | None
    classes: dict[str, str]
    overlays: list[Layer]
    are_packaged: list[bool]
    flags: list[str]


def _read(path: Path) -> Layer:
    try:
        layer = yaml.safe_load(text := path.read_bytes()) or {}
    except (OSError, yaml.YAMLError, RecursionError) as error:
        line = getattr(getattr(error, "problem_mark", None), "line", None)
        where = "" if line is None else f", line {line + 1}"
        raise UserError(
            f"{path}{where} is not valid YAML: {getattr(error, 'problem', None) or first_line(error)}."
        ) from None
    if not isinstance(layer, dict):
        raise UserError(f"{path} must map settings to values. `--print_config` prints such a file.")
    if text.startswith(configs.CONFIG_HEADING.encode()):
        migrate_config(layer)
    return layer


def base_layers() -> dict[str, Layer]:
    """Each recipe's own settings."""
    return {name: layer for name in configs.names() if (layer := _read(configs.packaged(name))).get("recipe") == name}


def read_layers(args: list[str]) -> Layers:
    names, flags, classes, remaining = [], [], {}, iter(args)
    for arg in remaining:
        flag, is_joined, value = arg.partition("=")
        if flag not in ("--config", "-c", "--model", "--data", "--model.class_path", "--data.class_path"):
            flags.append(arg)
            continue
        value = value if is_joined else next(remaining, "")
        if flag in ("--config", "-c"):
            names.append(value)
        elif "." in flag or is_import_path(value):
            classes[flag.removeprefix("--").partition(".")[0]] = value
        else:  # A group's settings, in YAML or in a file
            flags += [flag, value]
    paths = list(map(configs.find, names))
    overlays = list(map(_read, paths))
    named = {
        part: str(layer[part].pop("class_path"))
        for layer in overlays
        for part in ("model", "data")
        if isinstance(layer.get(part), dict) and "class_path" in layer[part]
    }
    recipe = next((str(layer["recipe"]) for layer in reversed(overlays) if "recipe" in layer), None)
    if recipe is not None and recipe not in base_layers():
        raise UserError(f"there is no recipe {recipe!r}. The recipes are: {', '.join(base_layers())}.")
    return Layers(
        recipe, {**named, **classes}, overlays, [not Path(name).expanduser().is_file() for name in names], flags
    )
