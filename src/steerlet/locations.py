"""Paths that an export names: finding them again after a move, and keeping them from other people."""

import os
import re
from pathlib import Path

_SEPARATOR = re.compile(r"[/\\]")
_HUB_OWNER = re.compile(r"\w[\w.-]*")


def relocated(name: str, home: Path) -> str:
    """Where `name` is now, if it is gone and was moved along with the folder `home` that names it.

    Their common folder is not known, so each tail of the path is tried, the longest first, under each folder above
    `home`. A fingerprint then tells whether the right thing was found.
    """
    if not name or os.path.exists(name):  # noqa: PTH110  Path's own raises on a name that is too long.
        return name
    home = home.resolve()
    for tail in _tails(Path(name)):
        for folder in home.parents:
            place = folder / tail
            if os.path.exists(place) and place != home:  # noqa: PTH110
                return str(place)
    return name


def _tails(path: Path) -> list[Path]:
    """An absolute path without its first folder, then without two, and so on. A relative path is its own one tail."""
    if not path.is_absolute():
        return [path]
    return [Path(*path.parts[start:]) for start in range(1, len(path.parts))]


def is_local(name: str) -> bool:
    """Whether a name is a path, with any label after it, and not a Hub id or a plain word."""
    parts = _SEPARATOR.split(name)
    if len(parts) == 1:
        return False
    if len(parts) > 2:  # A Hub id is owner/name.
        return True
    owner = parts[0]
    return not _HUB_OWNER.fullmatch(owner) or owner == "runs" or Path(owner).is_dir()


def without_path(name: object) -> str:
    """A local path's last name alone. The rest says who the user is, and what else they work on."""
    text = str(name)
    if not is_local(text):
        return text
    run_folder = text.rstrip("/").removesuffix("/export")
    return _SEPARATOR.split(run_folder)[-1]
