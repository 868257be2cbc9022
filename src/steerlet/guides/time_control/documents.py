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
    """A part of a planned document. What comes before the first heading has no name."""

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
    """Whether a text ends within a sentence."""
    last_line = text.rpartition("\n")[2].strip()
    return bool(last_line) and not spacing.ends_a_sentence(last_line)


def sides_of_blank(text: str, name: str, unit: Unit) -> tuple[str, str]:
    """The texts before and after a prompt's one blank. `name` is what a message calls the prompt."""
    sides = BLANK.split(text)
    if len(sides) != 2:
        raise UserError(f"{name} has {len(sides) - 1} blanks. Mark the one missing sentence with ___.")
    before, after = sides
    if unit == "sentence" and is_unfinished(before):
        raise UserError(f"in {name}, ___ is inside a sentence. It stands for a whole one.")
    return before, after.lstrip(".。")  # A full stop after the blank is the missing sentence's.
