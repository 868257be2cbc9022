"""Corpora that need no download: the prose of Python's language reference, and model-written reviews."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from steerlet.data.rows import Row
from steerlet.data.settings import ReadSettings
from steerlet.keys import digest

_WORDS_IN_A_DOCUMENT = 220
_SENTENCE_END = re.compile(r"[.:?][)\"”]?$")


def _documents() -> Iterator[str]:
    """Runs of paragraphs, unwrapped. Code, tables and headings are left out, as is what topics repeat of each other."""
    from pydoc_data.topics import topics

    seen = set()
    run: list[str] = []
    for _, topic in sorted(topics.items()):
        for block in re.split(r"\n\s*\n", topic):
            paragraph = " ".join(block.split())
            is_prose = paragraph[:1].isupper() and _SENTENCE_END.search(paragraph) and len(paragraph.split()) >= 12
            if is_prose and paragraph not in seen:
                seen.add(paragraph)
                run.append(paragraph)
                if len(" ".join(run).split()) >= _WORDS_IN_A_DOCUMENT:
                    yield "\n\n".join(run)
                    run = []


@dataclass(frozen=True)
class LanguageReference:
    name: str = "Python's language reference"
    size: int = 2**18

    def rows(self, settings: ReadSettings) -> Iterator[Row]:
        return (Row(f"row {number}", {settings.text_column: text}) for number, text in enumerate(_documents(), 1))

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
        *("was a delight from start to finish.", "is wonderful, and I recommend it.", "made me very happy."),
        *(
            "turned out far better than I had hoped.",
            "was beautiful and full of charm.",
            "deserves every bit of praise.",
        ),
        *("is the best I have known in years.", "left us smiling all evening.", "was excellent in every way."),
        *("felt warm, generous and fun.", "is a small masterpiece.", "was worth every penny."),
    ),
    "negative": (
        *("was a misery from start to finish.", "is awful, and I would avoid it.", "made me very angry."),
        *("turned out far worse than I had feared.", "was ugly and full of faults.", "deserves none of its praise."),
        *("is the worst I have known in years.", "left us bored all evening.", "was poor in every way."),
        *("felt cold, mean and dull.", "is a complete mess.", "was a waste of money."),
    ),
}


def _reviews() -> list[tuple[str, str]]:
    return [
        (f"{thing} {verdict}", label) for label, all_ in _VERDICTS.items() for thing, verdict in product(_THINGS, all_)
    ]


@dataclass(frozen=True)
class Reviews:
    """Its held-out rows share their phrases with its training rows, so it shows only that things run."""

    name: str = "the model-written sample of reviews"
    size: int = 2**14

    def rows(self, settings: ReadSettings) -> Iterator[Row]:
        for number, (text, label) in enumerate(_reviews(), 1):
            yield Row(f"row {number}", {settings.text_column: text, settings.label_column: label})

    def fingerprint(self, thorough: bool) -> str:
        return digest(_reviews())
