"""Finds whole words and phrases in a text that arrives in pieces, whatever their case, spacing, dashes and emphasis.

A "start" is the beginning of a phrase, in folded characters. A text is followed by the set of starts that it ends with.
"""

import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from steerlet import spacing
from steerlet.guides.bans.characters import folded, is_dash, is_in_word, readings

_STEPS_KEPT = 2**16


def _extended(start: str, spelling: str) -> str:
    """A start with a character's spelling added. A run of spaces is one, and none after Chinese or Japanese."""
    if spelling == " " and start and (start[-1] == " " or spacing.is_wide(start[-1])):
        return start
    if spelling == "-" and start.endswith("-") and start[-2:-1].isalnum():  # As in cutting--edge
        return start
    return start + spelling


def _folded_phrase(phrase: str) -> str:
    """A listed phrase in folded characters. Any dash between two words becomes a hyphen."""
    start = ""
    for index, character in enumerate(phrase):
        joins_words = is_dash(character) and start[-1:].isalnum() and phrase[index + 1 : index + 2].isalnum()
        start = _extended(start, "-" if joins_words else folded(character))
    return start.strip()


class Place(NamedTuple):
    """The text so far: the starts of phrases that it ends with, and whether it ends within a word."""

    begun: frozenset[str] = frozenset()
    in_word: bool = False


class _Scan(NamedTuple):
    """Where in a text the `first` phrase appears. If none does, where each start that the text ends with has begun."""

    first: int | None
    begun: dict[str, int]


class Phrases:
    """The banned phrases, as `whole` ones and as all their `starts`, in folded characters."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self.whole = set[str]()
        for phrase in phrases:
            # An accent may be part of its letter or follow it, in the list and in the text.
            forms = {phrase, unicodedata.normalize("NFC", phrase), unicodedata.normalize("NFD", phrase)}
            self.whole.update(map(_folded_phrase, forms))
        self.whole.discard("")
        self.longest = max(map(len, self.whole), default=0)
        self.starts = set[str]()
        for phrase in self.whole:
            self.starts.update(phrase[:end] for end in range(1, len(phrase) + 1))
        # Every token of the vocabulary is followed through its characters, so the same few steps recur.
        self.grown = lru_cache(_STEPS_KEPT)(self._uncached_grown)
        self._step = lru_cache(_STEPS_KEPT)(self._uncached_step)

    def _uncached_grown(self, start: str, character: str) -> frozenset[str]:
        """What a phrase's start may be after one more character."""
        return frozenset(_extended(start, reading) for reading in readings(character)) & self.starts

    def _may_begin(self, in_word: bool, character: str) -> bool:
        """Whether a phrase may begin with this character, which it cannot in the middle of a word."""
        return not (in_word and is_in_word(character))

    def _is_closed(self, start: str, following: str) -> bool:
        """Whether the start is a whole phrase, whose last word the `following` character does not go on with."""
        return start in self.whole and not (is_in_word(start[-1]) and is_in_word(following))

    def _uncached_step(self, place: Place, character: str) -> Place | None:
        """The place after one more character, or None where a phrase has then appeared."""
        if any(self._is_closed(start, character) for start in place.begun):
            return None
        begun = frozenset[str]()
        if self._may_begin(place.in_word, character):
            begun = self.grown("", character)
        for start in place.begun:
            begun |= self.grown(start, character)
        if any(self._is_closed(start, "a") for start in begun):  # Not even a letter could make it part of a word.
            return None
        return Place(begun, is_in_word(character))

    def after(self, place: Place, text: str) -> Place | None:
        """The place after more text, or None where a phrase has appeared.

        One at the very end has not appeared yet, if its word may go on.
        """
        for character in text:
            following = self._step(place, character)
            if following is None:
                return None
            place = following
        return place

    def ends_whole(self, place: Place) -> bool:
        """Whether the text ends with a whole phrase."""
        return not place.begun.isdisjoint(self.whole)

    def spans_longest(self, text: str) -> bool:
        """Whether no phrase that began before the text can still be open at its end."""
        # Marks, spaces and dashes may add nothing to a phrase.
        counting = [character for character in text if readings(character).isdisjoint(("", " ", "-"))]
        return len(counting) > self.longest

    def left_open(self, text: str) -> frozenset[str]:
        """The phrases that a text has begun and not finished, whatever it held before."""
        begun = self._scan(text, stops=False).begun
        return frozenset(begun.keys() - self.whole)

    def _scan(self, text: str, stops: bool = True) -> _Scan:
        """Follow a text from its beginning. Unless it `stops` at the first phrase, that is passed over."""
        begun: dict[str, int] = {}  # For each start, the earliest index at which it began
        in_word = False
        for index, character in enumerate(text):
            if stops and not self.whole.isdisjoint(begun):
                closed = [began for start, began in begun.items() if self._is_closed(start, character)]
                if closed:
                    return _Scan(min(closed), {})
            if self._may_begin(in_word, character):
                begun[""] = index
            following: dict[str, int] = {}
            for start, began in begun.items():
                for longer in self.grown(start, character):
                    following[longer] = min(began, following.get(longer, began))
            begun = following
            in_word = is_in_word(character)
        return _Scan(None, begun)

    def before_first(self, text: str) -> str:
        """A finished text, up to its first phrase. Cutting one off may leave another at the end."""
        while True:
            first = self._scan(text + " ").first  # The space ends the last word.
            if first is None:
                return text
            text = text[:first]

    def settled(self, text: str) -> str:
        """A growing text, up to whatever is or may become a phrase."""
        scan = self._scan(text)
        end = min(scan.begun.values(), default=scan.first)
        return self.before_first(text[:end])
