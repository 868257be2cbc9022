"""Recipes and overlays, in YAML. `--config NAME` finds them here from any folder."""

import os
from pathlib import Path

from steerlet.data.outputs import CONFIG_HEADING as CONFIG_HEADING
from steerlet.errors import UserError

_HOME = Path(__file__).parent


def names() -> list[str]:
    return sorted(path.relative_to(_HOME).with_suffix("").as_posix() for path in _HOME.rglob("*.yaml"))


def packaged(name: str) -> Path:
    return _HOME / f"{name}.yaml"


def find(name: str) -> Path:
    """A file of that name, or else the recipe or overlay."""
    if os.path.isfile(Path(name).expanduser()):  # noqa: PTH113  Path's own raises on a name that is too long.
        return Path(name).expanduser()
    if name.removesuffix(".yaml") in names():
        return packaged(name.removesuffix(".yaml"))
    raise UserError(f"--config {name:.200} is no file, recipe or overlay. The names are: {', '.join(names())}.")
