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
MAX_WORDS = 100_000
MAX_PHRASE_CHARACTERS = 200
MAX_LIST_CHARACTERS = 2_000_000
_PHRASES_SHOWN = 5
_ASSIGNMENT = re.compile(r"^\w+ *= *")  # As in BANNED = [...]
_WEIGHT = re.compile(rf":{NUMBER.pattern}$")  # As in FILE:2


@dataclass(frozen=True)
class WordList:
    """Distinct words and phrases, and what reports call them."""

    name: str
    words: tuple[str, ...]

    @cached_property
    def composed(self) -> list[str]:
        """Its words with each accent as part of its letter, as LMs write it."""
        return list(dict.fromkeys(unicodedata.normalize("NFC", word) for word in self.words))

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """A pattern that finds the list's words in a text, in any case."""
        return spacing.any_whole(self.composed)


def topics() -> list[str]:
    """The names of the built-in lists."""
    return sorted(path.stem for path in _TOPICS.glob("*.txt"))


def _entries_of(literal: object) -> list[Any] | None:
    """The entries of a list or a set, of a dict that holds one list, or a dict's items. Other values have none."""
    if isinstance(literal, list):
        return literal
    if isinstance(literal, set):
        return sorted(literal, key=str)
    if not isinstance(literal, dict):
        return None
    values = list(literal.values())
    if len(values) == 1 and isinstance(values[0], list):
        return values[0]
    return list(literal.items())


def _is_weighted(entry: object) -> bool:
    """Whether an entry is a phrase with a number, as other tools keep them."""
    return isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[1], int | float)


def _from_literal(path: Path, text: str) -> list[str] | None:
    """The words of a list or a dict as JSON or Python writes it, or None if the text is neither."""
    try:
        literal = ast.literal_eval(_ASSIGNMENT.sub("", text.strip(), count=1))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return None
    words = _entries_of(literal)
    if words is None:
        return None
    has_weights = bool(words) and all(map(_is_weighted, words))
    if has_weights:
        words = [word for word, _ in words]
    if not all(isinstance(word, str) for word in words):
        raise DataError(f"{path} holds something else than words, or words with weights. Give the words alone.")
    if has_weights:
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
    lines = []
    characters = 0
    for line in read_utf8_lines(path):
        lines.append(line)
        characters += len(line) + 1
        if characters > MAX_LIST_CHARACTERS:
            raise DataError(f"{path} has more than {MAX_LIST_CHARACTERS:,} characters, the most that a list may hold.")
    words = _from_literal(path, "\n".join(lines))
    if words is None:
        words = phrases_in(path, lines)
    return plain_words(words, path.stem, str(path))


def read_ban(name: str) -> tuple[str, ...]:
    """The phrases of a list to ban. A notice shows the first, since one that was misread would be banned in vain."""
    if not Path(name).expanduser().is_file() and name.casefold() not in topics():
        raise DataError(f"{name} is no file. --ban takes a file of words and phrases, one on each line.")
    words = read_words(name).words
    shown = ", ".join(map(repr, words[:_PHRASES_SHOWN]))
    ending = ", …" if len(words) > _PHRASES_SHOWN else "."
    notice(f"Read {counted(len(words), 'phrases')} to ban from {name}: {shown}{ending}")
    return words


def _names_a_list(name: str) -> bool:
    # `Path` would raise for a phrase that is too long for a file's name, or that starts with an unknown ~user.
    return name.casefold() in topics() or os.path.isfile(os.path.expanduser(name))  # noqa: PTH111, PTH113


def are_plain_words(argument: object) -> bool:
    """Whether an argument is a list of words themselves, and not of the files and topics that hold them."""
    if not (isinstance(argument, list) and argument and all(isinstance(item, str) for item in argument)):
        return False
    if any(item.endswith(".txt") or _WEIGHT.search(item) for item in argument):
        return False
    return not all(map(_names_a_list, argument))


def plain_words(words: Iterable[str], name: str = "words", what: str = "the list") -> WordList:
    """Words as a list, without blanks and repeats, if they are within the limits. `what` names them in errors."""
    cleaned = [visible(word) for word in words]
    distinct = tuple(dict.fromkeys(word for word in cleaned if word))
    if not distinct:
        raise DataError(f"{what} holds no words. Write one on each line.")
    if len(distinct) > MAX_WORDS:
        raise DataError(f"{what} has more than {MAX_WORDS:,} words, which is the most that a list may hold.")
    longest = max(distinct, key=len)
    if len(longest) > MAX_PHRASE_CHARACTERS:
        raise DataError(
            f"{what} has a phrase of {len(longest):,} characters ({longest[:30]!r}…), and one may have "
            f"{MAX_PHRASE_CHARACTERS}. Write each on a line of its own."
        )
    return WordList(name, distinct)
