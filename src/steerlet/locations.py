"""Paths that an export names: finding them again after a move, and keeping them from other people."""

import os
import re
from pathlib import Path


def relocated(name: str, home: Path) -> str:
    """Where `name` is now, if it is gone and was moved along with the folder `home` that names it.

    Their common folder is not known, so each tail of the path is tried, the longest first, under each folder above
    `home`. A fingerprint then tells whether the right thing was found.
    """
    if not name or os.path.exists(name):  # noqa: PTH110  Path's own raises on a name that is too long.
        return name
    parts = Path(name).parts
    tails = [Path(*parts[start:]) for start in range(1, len(parts))] if Path(name).is_absolute() else [Path(name)]
    places = (folder / tail for tail in tails for folder in home.resolve().parents)
    return next((str(place) for place in places if os.path.exists(place) and place != home.resolve()), name)  # noqa: PTH110


def is_local(name: str) -> bool:
    """Whether it is a path, with any label after it, and not a Hub id or a plain word."""
    first, *rest = re.split(r"[/\\]", name)
    return bool(rest) and (
        len(rest) > 1 or not re.fullmatch(r"\w[\w.-]*", first) or first == "runs" or Path(first).is_dir()
    )


def without_path(name: object) -> str:
    """A local path's last name alone. The rest says who the user is, and what else they work on."""
    text = str(name)
    return re.split(r"[/\\]", text.rstrip("/").removesuffix("/export"))[-1] if is_local(text) else text
