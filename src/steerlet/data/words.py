"""Word lists: a file with a word or phrase on each line, or a built-in topic."""

import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from steerlet import spacing
from steerlet.data.lines import read_utf8_lines
from steerlet.errors import DataError

_TOPICS = Path(__file__).parent / "topics"
_NUMBER = re.compile(r"-?\d*\.?\d+")
MAX_WORDS = 100_000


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


def read_words(name: str) -> WordList:
    """Commas, semicolons and tabs separate words too, so a JSON list will do. # starts a comment line."""
    path = Path(name).expanduser()
    if not path.is_file():
        if name.casefold() not in topics():
            raise DataError(
                f"{name} is no file and no built-in topic. Put your own words in a file, one on each line, and any "
                f"weight after it as a number: FILE:2. The topics are: {', '.join(topics())}."
            )
        path = _TOPICS / f"{name.casefold()}.txt"
    words: dict[str, None] = {}
    for number, line in enumerate(read_utf8_lines(path), 1):
        if not line.lstrip().startswith("#"):
            cells = [
                " ".join(cell.strip().strip("[]").strip(' "“”「」『』。').split())
                for cell in re.split(r"[,;\t，；、､]", line)
            ]
            if "{" in line or (len(list(filter(None, cells))) > 1 and any(map(_NUMBER.fullmatch, cells))):
                raise DataError(f"{path}, line {number}: this is a table, or has weights. Give the words alone.")
            words.update(dict.fromkeys(cells))
        if len(words) > MAX_WORDS + 1:
            raise DataError(f"{path} has more than {MAX_WORDS:,} words, which is the most that a list may hold.")
    words.pop("", None)
    if not words:
        raise DataError(f"{path} holds no words. Write one on each line.")
    return WordList(path.stem, tuple(words))


def are_plain_words(given: Any) -> bool:
    """Whether a list holds words themselves. It does not if all are files or topics, or if any looks like a file."""
    if not (isinstance(given, list) and given and all(isinstance(one, str) for one in given)):
        return False
    names = [re.sub(rf":{_NUMBER.pattern}$", "", one) for one in given]
    are_lists = [name.casefold() in topics() or os.path.isfile(os.path.expanduser(name)) for name in names]  # noqa: PTH111, PTH113
    return not all(are_lists) and not any(name.endswith(".txt") for name in names) and names == list(given)


def plain_words(words: Iterable[str], name: str = "words") -> WordList:
    found = dict.fromkeys(filter(None, (" ".join(word.split()) for word in words)))
    if not 0 < len(found) <= MAX_WORDS:
        raise DataError(f"a list must hold from 1 to {MAX_WORDS:,} words, and this one has {len(found):,}.")
    return WordList(name, tuple(found))
