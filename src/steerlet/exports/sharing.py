"""A copy of an export for other people. An export of an earlier release holds paths and prompts, and the copy none."""

import json
import shutil
from pathlib import Path
from typing import Any

from steerlet import private
from steerlet.console import printable
from steerlet.exports.cards import quoted
from steerlet.storage import MANIFEST


def _withheld_values(stored: Any, public: Any) -> dict[str, str]:
    """Each value of a JSON tree that its public copy withholds, and what may be shown of it."""
    if isinstance(stored, dict):
        withheld = {}
        for name in stored:
            withheld.update(_withheld_values(stored[name], public[name]))
        return withheld
    if stored == public:
        return {}
    return {stored: private.shown(public)}


def _link(source: str, target: str) -> None:
    Path(target).symlink_to(source)


def _rewrite(link: Path, text: str) -> None:
    link.unlink()  # Or the text would go to the export itself.
    link.write_text(text, "utf-8")


def _withhold_from_settings(folder: Path) -> dict[str, str]:
    """Take paths and prompts out of the folder's JSON files. It returns each of them, and what may be shown of it."""
    withheld: dict[str, str] = {}
    for path in [*folder.rglob(MANIFEST), *folder.rglob("*config.json")]:
        stored = json.loads(path.read_bytes())
        public = private.withheld(stored, folder)
        if public != stored:
            withheld.update(_withheld_values(stored, public))
            _rewrite(path, json.dumps(public, indent=2) + "\n")
    return withheld


def _withhold_from_cards(folder: Path, withheld: dict[str, str]) -> None:
    for path in list(folder.rglob("README.md")):
        card = path.read_text("utf-8")
        for value in sorted(withheld, key=len, reverse=True):  # One path may begin another.
            card = card.replace(quoted(value), quoted(withheld[value]))
            if Path(value).is_absolute():
                card = card.replace(value, withheld[value])
        _rewrite(path, printable(card))


def public_copy(export: Path, target: Path) -> bool:
    """Fill the new folder `target`. Return whether the guide's LM is a local one, which others must be given."""
    shutil.copytree(export.resolve(), target, ignore=shutil.ignore_patterns(".*", "report.html"), copy_function=_link)
    withheld = _withhold_from_settings(target)
    _withhold_from_cards(target, withheld)

    manifest = json.loads((target / MANIFEST).read_bytes())
    spec = manifest[manifest["kind"]]
    return private.is_reference(spec.get("lm", ""))
