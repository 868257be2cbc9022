"""A document as Time Control sees it: sentences in order, some of which open a section."""

import math
import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

import sentencex

from steerlet import spacing
from steerlet.data.documents import Document
from steerlet.errors import UserError

Unit = Literal["sentence", "section"]
_HEADING = re.compile(r"^#{1,6} +(.*)$", re.MULTILINE)
# A share of 0.28 of 25 sentences comes to just over 7 in floating point, and must not be rounded up to 8.
_ROUNDING = 1e-9


def section_key(name: str) -> str:
    """A section's name, without the case and spacing that make no difference to it."""
    return " ".join(name.split()).casefold()


class SectionSpan(NamedTuple):
    """A section's name, and the indices of its sentences. What comes before the first section has no name."""

    name: str | None
    indices: range


@dataclass(frozen=True)
class Outline:
    """A document's sentences, which for a dialogue are its turns. `openings` names each section, at its first one."""

    sentences: list[str] = field(default_factory=list)
    openings: dict[int, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.sentences)

    def __add__(self, other: "Outline") -> "Outline":
        later = {len(self) + index: name for index, name in other.openings.items()}
        return Outline(self.sentences + other.sentences, self.openings | later)

    def spans(self) -> list[SectionSpan]:
        """Its sections, in order."""
        edges = sorted({0, *self.openings, len(self)})
        return [SectionSpan(self.openings.get(start), range(start, end)) for start, end in pairwise(edges)]

    def kept(self, share: float) -> list[int]:
        """The indices of the first `share` of each section's sentences, rounded up, which keeps their proportions."""
        indices: list[int] = []
        for section in self.spans():
            count = math.ceil(share * len(section.indices) - _ROUNDING)
            indices += section.indices[:count]
        return indices

    def only(self, indices: list[int] | range) -> "Outline":
        """The outline of these sentences alone."""
        openings = {}
        for new_index, index in enumerate(indices):
            if index in self.openings:
                openings[new_index] = self.openings[index]
        return Outline([self.sentences[index] for index in indices], openings)

    def shown(self, unit: Unit) -> str:
        """The outline as a text: turns as lines, or else sections under headings."""
        texts = []
        for name, indices in self.spans():
            sentences = [self.sentences[index] for index in indices]
            if unit == "section":
                speaker = f"{name}: " if name else ""
                texts.append(speaker + "\n".join(sentences))
            else:
                heading = f"## {name}\n\n" if name else ""
                texts.append(heading + spacing.joined(sentences))
        separator = "\n" if unit == "section" else "\n\n"
        return separator.join(texts)


class _Opening(NamedTuple):
    """The `name` of the section that a line would open, and the `rest` of that line."""

    name: str
    rest: str


@dataclass(frozen=True)
class Splitter:
    """Splits a document into an outline.

    With sections as the unit, each line of a plain text is one. Rows that give `sentences` are never split again.
    """

    unit: Unit = "sentence"
    language: str = "en"

    def pieces(self, text: str) -> list[str]:
        """The units of a plain text: its sentences, or its lines."""
        if self.unit == "section":
            return _tidy(text.splitlines())
        return _tidy(sentencex.segment(self.language, _without_headings(text)))

    def __call__(self, document: Document) -> Outline:
        parts = document.parts or {}
        if "sentences" in parts:
            return Outline(_tidy(parts["sentences"]))
        if "sections" not in parts:
            return Outline(self.pieces(document.text))
        outline = Outline()
        for section in parts["sections"]:
            sentences = _tidy([section["text"]]) if self.unit == "section" else self.pieces(section["text"])
            if sentences:
                outline.openings[len(outline)] = section_key(section["name"])
                outline.sentences.extend(sentences)
        return outline

    def _opening_in(self, line: str) -> _Opening | None:
        """What a line says if it has the form that opens a section: `NAME: text` for turns, or else `# NAME`."""
        if self.unit == "section":
            name, colon, rest = line.partition(":")
            return _Opening(name, rest) if colon else None
        return _Opening(line.lstrip("#"), "") if line.startswith("#") else None

    def parse(self, text: str, names: list[str]) -> Outline:
        """The inverse of `Outline.shown`, for the sections in `names`."""
        lines: list[str] = []  # Those of the section that is open
        sections: list[tuple[str | None, list[str]]] = [(None, lines)]
        for line in text.splitlines():
            opening = self._opening_in(line)
            if opening and section_key(opening.name) in names:
                lines = [opening.rest]
                sections.append((section_key(opening.name), lines))
            elif opening and self.unit == "sentence" and _HEADING.match(line):
                known = ", ".join(names) or "none"
                raise UserError(f"the decoder knows no section {opening.name.strip()!r}. It knows: {known}.")
            else:
                lines.append(line)

        outline = Outline()
        for name, section_lines in sections:
            sentences = self.pieces("\n".join(section_lines))
            if sentences:
                openings = {} if name is None else {0: name}
                outline += Outline(sentences, openings)
        return outline


def _without_headings(text: str) -> str:
    """A text without its Markdown headings, which are no sentences."""
    return _HEADING.sub("", text.replace("\r\n", "\n"))


def _tidy(sentences: list[str]) -> list[str]:
    """Those of the sentences that are not blank, with single spaces."""
    return [" ".join(sentence.split()) for sentence in sentences if sentence.strip()]
