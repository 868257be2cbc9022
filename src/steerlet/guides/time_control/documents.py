"""What a user gives of a planned document, and gets back."""

import re
from dataclasses import dataclass
from typing import TypedDict

from steerlet import spacing
from steerlet.data.outline import Unit
from steerlet.errors import UserError
from steerlet.generation.generator import Sample

BLANK = re.compile(r"_{3,}")


class Section(TypedDict):
    name: str | None
    sentences: list[str]


@dataclass(frozen=True)
class PlannedSample(Sample):
    """A plan's output.

    Attributes:
        document: The whole text, given sentences included, with sections as headings or turns as lines.
        sections: The same, as each section's name and sentences.
    """

    document: str
    sections: list[Section]


def is_unfinished(text: str) -> bool:
    return bool(last_line := text.rpartition("\n")[2].strip()) and not spacing.ends_a_sentence(last_line)


def sides_of_blank(text: str, name: str, unit: Unit) -> tuple[str, str]:
    sides = BLANK.split(text)
    if len(sides) != 2:
        raise UserError(f"{name} has {len(sides) - 1} blanks. Mark the one missing sentence with ___.")
    if unit == "sentence" and is_unfinished(sides[0]):
        raise UserError(f"in {name}, ___ is inside a sentence. It stands for a whole one.")
    return sides[0], sides[1].lstrip(".。")
