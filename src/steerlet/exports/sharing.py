"""A copy of an export for other people. An export of an earlier release holds paths and prompts, and the copy none."""

import json
import shutil
from pathlib import Path
from typing import Any

from steerlet import private
from steerlet.console import printable
from steerlet.exports.cards import quoted
from steerlet.storage import MANIFEST


def _replaced(stored: Any, public: Any) -> dict[str, str]:
    """Each value that was withheld, and what may be shown of it."""
    if not isinstance(stored, dict):
        return {} if stored == public else {stored: private.shown(public)}
    replaced = {}
    for name in stored:
        replaced.update(_replaced(stored[name], public[name]))
    return replaced


def _rewrite(link: Path, text: str) -> None:
    link.unlink()  # Or the text would go to the export itself.
    link.write_text(text, "utf-8")


def public_copy(export: Path, target: Path) -> bool:
    """Fill the new folder `target`. Return whether the guide's LM is a local one, which others must be given."""
    shutil.copytree(export.resolve(), target, ignore=shutil.ignore_patterns(".*", "report.html"), copy_function=_linked)
    replaced: dict[str, str] = {}
    for path in [*target.rglob(MANIFEST), *target.rglob("*config.json")]:
        stored = json.loads(path.read_bytes())
        public = private.withheld(stored, target)
        if public != stored:
            replaced.update(_replaced(stored, public))
            _rewrite(path, json.dumps(public, indent=2) + "\n")

    for path in list(target.rglob("README.md")):
        card = path.read_text("utf-8")
        for value in sorted(replaced, key=len, reverse=True):  # One path may begin another.
            card = card.replace(quoted(value), quoted(replaced[value]))
            if Path(value).is_absolute():
                card = card.replace(value, replaced[value])
        _rewrite(path, printable(card))

    manifest = json.loads((target / MANIFEST).read_bytes())
    return private.is_reference(manifest[manifest["kind"]].get("lm", ""))


def _linked(source: str, target: str) -> None:
    Path(target).symlink_to(source)
