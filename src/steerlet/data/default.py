"""Corpora that need no download: the prose of Python's language reference, and model-written reviews."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from steerlet.data.rows import Row
from steerlet.data.settings import ReadSettings
from steerlet.keys import digest

_WORDS_IN_A_DOCUMENT = 220
_LEAST_WORDS_OF_PROSE = 12
_SENTENCE_END = re.compile(r"[.:?][)\"”]?$")


def _is_prose(paragraph: str) -> bool:
    """Whether a paragraph is sentences, and not code, a table or a heading."""
    is_long = len(paragraph.split()) >= _LEAST_WORDS_OF_PROSE
    return is_long and paragraph[:1].isupper() and bool(_SENTENCE_END.search(paragraph))


def _documents() -> Iterator[str]:
    """The reference's prose as runs of paragraphs, unwrapped. What topics repeat of each other is left out."""
    from pydoc_data.topics import topics

    seen = set()
    run: list[str] = []
    for _, topic in sorted(topics.items()):
        for block in re.split(r"\n\s*\n", topic):
            paragraph = " ".join(block.split())
            if paragraph in seen or not _is_prose(paragraph):
                continue
            seen.add(paragraph)
            run.append(paragraph)
            if len(" ".join(run).split()) >= _WORDS_IN_A_DOCUMENT:
                yield "\n\n".join(run)
                run = []


@dataclass(frozen=True)
class LanguageReference:
    """The prose of the language reference that comes with Python, as a shard."""

    name: str = "Python's language reference"
    size: int = 2**18

    def rows(self, settings: ReadSettings) -> Iterator[Row]:
        for number, text in enumerate(_documents(), 1):
            yield Row(f"row {number}", {settings.text_column: text})

    def fingerprint(self, thorough: bool) -> str:
        return digest(list(_documents()))


_THINGS = (
    "The film",
    "This book",
    "Our dinner",
    "The hotel",
    "The concert",
    "Their service",
    "The trip",
    "My new phone",
)
_VERDICTS = {
    "positive": (
        "was a delight from start to finish.",
        "is wonderful, and I recommend it.",
        "made me very happy.",
        "turned out far better than I had hoped.",
        "was beautiful and full of charm.",
        "deserves every bit of praise.",
        "is the best I have known in years.",
        "left us smiling all evening.",
        "was excellent in every way.",
        "felt warm, generous and fun.",
        "is a small masterpiece.",
        "was worth every penny.",
    ),
    "negative": (
        "was a misery from start to finish.",
        "is awful, and I would avoid it.",
        "made me very angry.",
        "turned out far worse than I had feared.",
        "was ugly and full of faults.",
        "deserves none of its praise.",
        "is the worst I have known in years.",
        "left us bored all evening.",
        "was poor in every way.",
        "felt cold, mean and dull.",
        "is a complete mess.",
        "was a waste of money.",
    ),
}


def _reviews() -> list[tuple[str, str]]:
    """Each thing with each verdict, as a text and its label."""
    reviews = []
    for label, verdicts in _VERDICTS.items():
        for thing, verdict in product(_THINGS, verdicts):
            reviews.append((f"{thing} {verdict}", label))
    return reviews


@dataclass(frozen=True)
class Reviews:
    """Labelled reviews, as a shard. Held-out ones share their phrases with the rest, so they only show things run."""

    name: str = "the model-written sample of reviews"
    size: int = 2**14

    def rows(self, settings: ReadSettings) -> Iterator[Row]:
        for number, (text, label) in enumerate(_reviews(), 1):
            yield Row(f"row {number}", {settings.text_column: text, settings.label_column: label})

    def fingerprint(self, thorough: bool) -> str:
        return digest(_reviews())
