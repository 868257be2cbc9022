"""A document as Time Control sees it: sentences in order, some of which open a section."""

import math
import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

import sentencex

from steerlet import spacing
from steerlet.data.documents import Document
from steerlet.errors import UserError

Unit = Literal["sentence", "section"]
_HEADING = re.compile(r"^#{1,6} +(.*)$", re.MULTILINE)


def section_key(name: str) -> str:
    return " ".join(name.split()).casefold()


@dataclass(frozen=True)
class Outline:
    """`openings` has a section's name at the index of its first sentence. A dialogue's sentences are its turns."""

    sentences: list[str] = field(default_factory=list)
    openings: dict[int, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.sentences)

    def __add__(self, other: "Outline") -> "Outline":
        later = {len(self) + index: name for index, name in other.openings.items()}
        return Outline(self.sentences + other.sentences, {**self.openings, **later})

    def spans(self) -> list[tuple[str | None, range]]:
        """Each section's name and sentences. What comes before the first section has no name."""
        edges = sorted({0, *self.openings, len(self)})
        return [(self.openings.get(start), range(start, end)) for start, end in pairwise(edges)]

    def kept(self, share: float) -> list[int]:
        """The first `share` of each section's sentences, rounded up, which keeps the sections' proportions."""
        return [index for _, span in self.spans() for index in span[: math.ceil(share * len(span) - 1e-9)]]

    def only(self, indices: list[int] | range) -> "Outline":
        openings = {place: self.openings[index] for place, index in enumerate(indices) if index in self.openings}
        return Outline([self.sentences[index] for index in indices], openings)

    def shown(self, unit: Unit) -> str:
        """Turns as lines, or else sections under headings."""
        parts = []
        for name, span in self.spans():
            sentences = [self.sentences[index] for index in span]
            if unit == "section":
                parts.append((f"{name}: " if name else "") + "\n".join(sentences))
            else:
                parts.append((f"## {name}\n\n" if name else "") + spacing.joined(sentences))
        return ("\n" if unit == "section" else "\n\n").join(parts)


@dataclass(frozen=True)
class Splitter:
    """With sections as the unit, each line of a plain text is one. `sentences` rows are never split again."""

    unit: Unit = "sentence"
    language: str = "en"

    def pieces(self, text: str) -> list[str]:
        found = text.splitlines() if self.unit == "section" else sentencex.segment(self.language, _prose(text))
        return _tidy(found)

    def __call__(self, document: Document) -> Outline:
        parts = document.parts or {}
        if "sentences" in parts:
            return Outline(_tidy(parts["sentences"]))
        if "sections" not in parts:
            return Outline(self.pieces(document.text))
        outline = Outline()
        for section in parts["sections"]:
            if sentences := _tidy([section["text"]]) if self.unit == "section" else self.pieces(section["text"]):
                outline.openings[len(outline)] = section_key(section["name"])
                outline.sentences.extend(sentences)
        return outline

    def parse(self, text: str, names: list[str]) -> Outline:
        """The inverse of `Outline.shown`, for the sections in `names`."""
        blocks: list[tuple[str | None, list[str]]] = [(None, [])]
        for line in text.splitlines():
            name, mark, rest = (
                line.partition(":") if self.unit == "section" else (line.lstrip("#"), line[:1] == "#", "")
            )
            if mark and section_key(name) in names:
                blocks.append((section_key(name), [rest]))
            elif self.unit == "sentence" and _HEADING.match(line):
                raise UserError(
                    f"the decoder knows no section {name.strip()!r}. It knows: {', '.join(names) or 'none'}."
                )
            else:
                blocks[-1][1].append(line)
        outlines = ((name, self.pieces("\n".join(lines))) for name, lines in blocks)
        return sum((Outline(found, {} if name is None else {0: name}) for name, found in outlines if found), Outline())


def _prose(text: str) -> str:
    """A Markdown heading is no sentence."""
    return _HEADING.sub("", text.replace("\r\n", "\n"))


def _tidy(sentences: list[str]) -> list[str]:
    return [" ".join(words) for sentence in sentences if (words := sentence.split())]
