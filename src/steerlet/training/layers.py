"""The --config files of a command line, and its other flags. Mistakes in these are told before torch is imported."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from steerlet import configs
from steerlet.errors import UserError, first_line
from steerlet.imports import is_import_path
from steerlet.migrations import migrate_config

#: The settings of one YAML file
Layer = dict[str, Any]

_CONFIG_FLAGS = ("--config", "-c")
_CLASS_FLAGS = ("--model", "--data", "--model.class_path", "--data.class_path")


@dataclass(frozen=True)
class Overlay:
    """One --config of a command line. A packaged one comes with steerlet, and any other is a user's file."""

    layer: Layer
    is_packaged: bool


@dataclass(frozen=True)
class Layers:
    """A command line, split up. `classes` are the import paths of a user's own `model` and `data`."""

    recipe: str | None
    classes: dict[str, str]
    overlays: list[Overlay]
    flags: list[str]


def _read(path: Path) -> Layer:
    try:
        text = path.read_bytes()
        layer = yaml.safe_load(text) or {}
    except (OSError, yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = "" if mark is None else f", line {mark.line + 1}"
        problem = getattr(error, "problem", None) or first_line(error)
        raise UserError(f"{path}{where} is not valid YAML: {problem}.") from None
    if not isinstance(layer, dict):
        raise UserError(f"{path} must map settings to values. `--print_config` prints such a file.")
    if text.startswith(configs.CONFIG_HEADING.encode()):
        migrate_config(layer)
    return layer


def base_layer(recipe: str) -> Layer:
    """A recipe's own settings."""
    return _read(configs.packaged(recipe))


def _is_recipe(name: str) -> bool:
    """Whether the packaged file of this name defines a recipe, and is no overlay or variant of one."""
    return name in configs.names() and base_layer(name).get("recipe") == name


def _split(args: list[str]) -> tuple[list[str], dict[str, str], list[str]]:
    """A command line's names of configs, its import paths of classes, and all its other flags."""
    config_names = []
    classes = {}
    flags = []
    remaining = iter(args)
    for arg in remaining:
        flag, equals_sign, value = arg.partition("=")
        if flag not in _CONFIG_FLAGS + _CLASS_FLAGS:
            flags.append(arg)
            continue
        if not equals_sign:
            value = next(remaining, "")
        if flag in _CONFIG_FLAGS:
            config_names.append(value)
        elif flag.endswith(".class_path") or is_import_path(value):
            group = flag.removeprefix("--").removesuffix(".class_path")
            classes[group] = value
        else:  # A group's settings, in YAML or in a file
            flags += [flag, value]
    return config_names, classes, flags


def read_layers(args: list[str]) -> Layers:
    """Split a command line, and read its --config files. Later files win, and flags win over all files."""
    config_names, classes_by_flags, flags = _split(args)
    paths = [configs.find(name) for name in config_names]
    recipe = None
    classes = {}
    overlays = []
    for name, path in zip(config_names, paths, strict=True):
        layer = _read(path)
        for group in ("model", "data"):
            if isinstance(layer.get(group), dict) and "class_path" in layer[group]:
                classes[group] = str(layer[group].pop("class_path"))
        if "recipe" in layer:
            recipe = str(layer["recipe"])
        overlays.append(Overlay(layer, is_packaged=not Path(name).expanduser().is_file()))
    classes.update(classes_by_flags)
    if recipe is not None and not _is_recipe(recipe):
        recipes = [name for name in configs.names() if _is_recipe(name)]
        raise UserError(f"there is no recipe {recipe!r}. The recipes are: {', '.join(recipes)}.")
    return Layers(recipe, classes, overlays, flags)
