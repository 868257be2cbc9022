"""The corpus that needs no download: the prose of Python's language reference, from the standard library."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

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
