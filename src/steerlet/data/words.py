"""Word lists: a file with a word or phrase on each line, or a built-in topic."""

import ast
import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from steerlet import spacing
from steerlet.console import counted, notice
from steerlet.data.lines import read_utf8_lines
from steerlet.data.pasted import NUMBER, phrases_in, visible
from steerlet.errors import DataError

_TOPICS = Path(__file__).parent / "topics"
MAX_WORDS, MAX_PHRASE_CHARACTERS, MAX_LIST_CHARACTERS = 100_000, 200, 2_000_000
_PHRASES_SHOWN = 5
_ASSIGNMENT = re.compile(r"^\w+ *= *")


@dataclass(frozen=True)
class WordList:
    name: str
    words: tuple[str, ...]

    @cached_property
    def composed(self) -> list[str]:
        """With each accent as part of its letter, as LMs write it."""
        return list(dict.fromkeys(unicodedata.normalize("NFC", word) for word in self.words))

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Finds the list's words in a text, in any case."""
        return spacing.any_whole(self.composed)


def topics() -> list[str]:
    return sorted(path.stem for path in _TOPICS.glob("*.txt"))


def _from_literal(path: Path, text: str) -> list[str] | None:
    """A list or a dict, as JSON or Python writes it. Other tools keep a weight with each phrase."""
    try:
        value = ast.literal_eval(_ASSIGNMENT.sub("", text.strip(), count=1))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return None
    if isinstance(value, dict):
        value = next(iter(value.values())) if [type(x) for x in value.values()] == [list] else list(value.items())
    if not isinstance(value, list | set):
        return None
    pairs = [x for x in value if isinstance(x, list | tuple) and len(x) == 2 and isinstance(x[1], int | float)]
    words = (
        [x[0] for x in pairs] if len(pairs) == len(value) else sorted(value, key=str) if type(value) is set else value
    )
    if not all(isinstance(word, str) for word in words):
        raise DataError(f"{path} holds something else than words, or words with weights. Give the words alone.")
    if pairs:
        notice(f"The numbers in {path} are another tool's weights, and are not used.")
    # JSON writes a character beyond 16 bits as two surrogates.
    return [word.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for word in words]


def read_words(name: str) -> WordList:
    """A list as people write one: with bullets, numbers, quotes, commas and comments, or as JSON or Python."""
    path = Path(name).expanduser()
    if not path.is_file():
        if name.casefold() not in topics():
            raise DataError(
                f"{name} is no file and no built-in topic. Put your own words in a file, one on each line, and any "
                f"weight after it as a number: FILE:2. The topics are: {', '.join(topics())}."
            )
        path = _TOPICS / f"{name.casefold()}.txt"
    lines, size = [], 0
    for line in read_utf8_lines(path):
        lines.append(line)
        if (size := size + len(line) + 1) > MAX_LIST_CHARACTERS:
            raise DataError(f"{path} has more than {MAX_LIST_CHARACTERS:,} characters, the most that a list may hold.")
    words = _from_literal(path, "\n".join(lines))
    return plain_words(phrases_in(path, lines) if words is None else words, path.stem, str(path))


def read_ban(name: str) -> tuple[str, ...]:
    """It tells what it read, since a phrase that was misread would be banned in vain."""
    if not Path(name).expanduser().is_file() and name.casefold() not in topics():
        raise DataError(f"{name} is no file. --ban takes a file of words and phrases, one on each line.")
    words = read_words(name).words
    shown = ", ".join(map(repr, words[:_PHRASES_SHOWN])) + (", …" if words[_PHRASES_SHOWN:] else ".")
    notice(f"Read {counted(len(words), 'phrases')} to ban from {name}: {shown}")
    return words


def are_plain_words(given: Any) -> bool:
    """Whether a list holds words themselves. It does not if all are files or topics, or if any looks like a file."""
    if not (isinstance(given, list) and given and all(isinstance(one, str) for one in given)):
        return False
    names = [re.sub(rf":{NUMBER.pattern}$", "", one) for one in given]
    are_lists = [name.casefold() in topics() or os.path.isfile(os.path.expanduser(name)) for name in names]  # noqa: PTH111, PTH113
    return not all(are_lists) and not any(name.endswith(".txt") for name in names) and names == list(given)


def plain_words(words: Iterable[str], name: str = "words", what: str = "the list") -> WordList:
    found = tuple(dict.fromkeys(filter(None, map(visible, words))))
    if not found:
        raise DataError(f"{what} holds no words. Write one on each line.")
    if len(found) > MAX_WORDS:
        raise DataError(f"{what} has more than {MAX_WORDS:,} words, which is the most that a list may hold.")
    if len(longest := max(found, key=len)) > MAX_PHRASE_CHARACTERS:
        raise DataError(
            f"{what} has a phrase of {len(longest):,} characters ({longest[:30]!r}…), and one may have "
            f"{MAX_PHRASE_CHARACTERS}. Write each on a line of its own."
        )
    return WordList(name, found)
