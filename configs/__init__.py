"""Recipes and overlays, in YAML. `--config NAME` finds them here from any folder."""

from pathlib import Path

from steerlet.errors import UserError

_HOME = Path(__file__).parent


def names() -> list[str]:
    return sorted(path.relative_to(_HOME).with_suffix("").as_posix() for path in _HOME.rglob("*.yaml"))


def packaged(name: str) -> Path:
    return _HOME / f"{name}.yaml"


def find(name: str) -> Path:
    """A file of that name, or else the recipe or overlay."""
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    if name.removesuffix(".yaml") in names():
        return packaged(name.removesuffix(".yaml"))
    raise UserError(f"--config {name} is no file, recipe or overlay. The names are: {', '.join(names())}.")
