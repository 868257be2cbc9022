"""Finds whole words and phrases in a text that arrives in pieces, whatever their case and the spaces within them."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache, reduce
from typing import NamedTuple

from steerlet import spacing

_IN_A_WORD = re.compile(spacing.IN_A_WORD)  # Not the underscore, which marks emphasis
_ALIKE = str.maketrans("İı’", "ii'")


@cache
def is_in_word(character: str) -> bool:
    return bool(_IN_A_WORD.match(character))


@cache
def folded(character: str) -> str:
    return " " if character.isspace() else character.translate(_ALIKE).casefold()


def _extended(start: str, character: str) -> str:
    """A run of spaces is one, and those after a Chinese or Japanese character are none."""
    is_idle = character.isspace() and start and (start[-1] == " " or spacing.is_wide(start[-1]))
    return start if is_idle else start + folded(character)


class Place(NamedTuple):
    """The text so far: the starts of phrases that it ends with, and whether it ends within a word."""

    begun: frozenset[str] = frozenset()
    in_word: bool = False


class Phrases:
    def __init__(self, phrases: Iterable[str]) -> None:
        """An accent may be part of its letter or follow it, in the list and in the text."""
        forms = ((one, unicodedata.normalize("NFC", one), unicodedata.normalize("NFD", one)) for one in phrases)
        self.whole = {reduce(_extended, form.strip(), "") for own in forms for form in own}
        self.longest = max(map(len, self.whole))
        self.starts = {phrase[:end] for phrase in self.whole for end in range(1, len(phrase) + 1)}

    def grown(self, start: str, character: str) -> str | None:
        """A phrase's start after one more character, if it still is one."""
        return longer if (longer := _extended(start, character)) in self.starts else None

    def _may_begin(self, in_word: bool, character: str) -> bool:
        return not (in_word and is_in_word(character))

    def _is_closed(self, start: str, following: str) -> bool:
        return start in self.whole and not (is_in_word(start[-1]) and is_in_word(following))

    def after(self, place: Place, text: str) -> Place | None:
        """None where a phrase has appeared. One at the very end has not yet, if its word may go on."""
        begun, in_word = place
        for character in text:
            if begun and any(self._is_closed(start, character) for start in begun):
                return None
            starts = (*begun, "") if self._may_begin(in_word, character) else begun
            begun = frozenset(filter(None, [self.grown(start, character) for start in starts])) if starts else begun
            in_word = is_in_word(character)
        return None if any(self._is_closed(start, "a") for start in begun) else Place(begun, in_word)

    def ends_whole(self, place: Place) -> bool:
        return not place.begun.isdisjoint(self.whole)

    def left_open(self, text: str) -> frozenset[str]:
        """The phrases that a text has begun and not finished, whatever it held before."""
        return frozenset(self._scan(text, stops=False)[1].keys() - self.whole)

    def _scan(self, text: str, stops: bool = True) -> tuple[int | None, dict[str, int]]:
        """Where the first phrase appears, and else where each begun one starts."""
        begun, in_word = dict[str, int](), False
        for index, character in enumerate(text):
            if stops and (found := [at for start, at in begun.items() if self._is_closed(start, character)]):
                return min(found), {}
            begun.update({"": index} if self._may_begin(in_word, character) else {})
            begun = {longer: at for start, at in begun.items() if (longer := self.grown(start, character))}
            in_word = is_in_word(character)
        return None, begun

    def before_first(self, text: str) -> str:
        """A finished text, up to its first phrase. Cutting one off may leave another at the end."""
        while (found := self._scan(text + " ")[0]) is not None:
            text = text[:found]
        return text

    def settled(self, text: str) -> str:
        """A growing text, up to whatever is or may become a phrase."""
        found, begun = self._scan(text)
        return self.before_first(text[: min(begun.values(), default=found)])
