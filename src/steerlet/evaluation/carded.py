"""A verdict, kept with the guide that it is about: in its manifest, and on its model card."""

import json
import os
import re

from steerlet.console import notice
from steerlet.errors import SteerletError
from steerlet.evaluation.report import Report
from steerlet.exports.cards import verdict_section
from steerlet.exports.export import find_export
from steerlet.storage import MANIFEST, write_json, write_text

_SECTION = re.compile(r"^## Verdict\n.*?(?=^## |\Z)", re.DOTALL | re.MULTILINE)
_FIRST_HEADING = re.compile(r"^(?=## )|\Z", re.MULTILINE)


def verdict_lines(report: Report) -> list[str]:
    """The decisions, their reasons, and the size of the sample."""
    sample = f"Measured on {report.facts['Prompts']:,} prompts, with {report.facts['LM']}."
    return [*report.verdict.decisions, *report.verdict.reasons, sample]


def put_on_card(guide: str | os.PathLike[str], report: Report) -> None:
    """Write a report's verdict into a guide's manifest and its card. Further training drops it again.

    The rest of the card stays as it is, since its owner may have written in it.
    """
    folder = find_export(guide)
    lines = verdict_lines(report)
    manifest = json.loads((folder / MANIFEST).read_bytes())
    manifest.setdefault("training", {})["verdict"] = lines
    card = folder / "README.md"
    text = card.read_text("utf-8") if card.exists() else ""
    place = _SECTION if _SECTION.search(text) else _FIRST_HEADING
    text = place.sub(lambda _: verdict_section(lines), text, count=1)  # A function, so that no backslash is an escape
    try:
        write_text(card, text)
        write_json(folder / MANIFEST, manifest)
    except SteerletError as error:  # Someone else's guide may be evaluated where it cannot be written.
        notice(f"The verdict is not on the guide's card: {error}")
    else:
        notice(f"The verdict is on the model card, {card}.")
