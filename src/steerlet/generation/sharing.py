"""An export as other people may see it: with no path of the machine that it was trained on."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from steerlet.console import printable
from steerlet.locations import is_local, without_path
from steerlet.models.names import UNNAMED
from steerlet.storage import MANIFEST

# The fields of a manifest that may hold a path
_NAMING = ("lm", "data", "reward", "against", "class_path")


def _without_paths(value: Any, found: dict[str, str], name: str = "") -> Any:
    """`found` hears of each path, and of what stands for it."""
    if isinstance(value, dict):
        return {key: _without_paths(one, found, key) for key, one in value.items()}
    if not (isinstance(value, str) and (name in _NAMING or name.endswith(("_path", "_file"))) and is_local(value)):
        return value
    found[value] = without_path(value)
    return UNNAMED if name == "lm" else found[value]


def public_copy(export: Path, target: Path) -> bool:
    """Fill the new folder `target`. Return whether the guide's LM was a local one, which others must be given."""
    found: dict[str, str] = {}
    shutil.copytree(export.resolve(), target, ignore=shutil.ignore_patterns(".*", "report.html"), copy_function=_linked)
    for path in [*target.rglob(MANIFEST), *target.rglob("*config.json")]:
        if (public := _without_paths(stored := json.loads(path.read_bytes()), found)) != stored:
            path.unlink()
            path.write_text(json.dumps(public, indent=2) + "\n")
    paths = re.compile("|".join(map(re.escape, sorted(found, key=len, reverse=True))) or "(?!)")
    for path in list(target.rglob("README.md")):
        text = printable(paths.sub(lambda one: found[one[0]], path.read_text("utf-8")))
        path.unlink()
        path.write_text(text, "utf-8")
    manifest = json.loads((target / MANIFEST).read_bytes())
    return manifest[manifest["kind"]].get("lm") == UNNAMED


def _linked(source: str, target: str) -> None:
    Path(target).symlink_to(source)
