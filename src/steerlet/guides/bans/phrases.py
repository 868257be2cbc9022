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
    """A run of spaces is one, and those after a Chinese or Japanese character are none."""
    if spelling == " " and start and (start[-1] == " " or spacing.is_wide(start[-1])):
        return start
    if spelling == "-" and start.endswith("-") and start[-2:-1].isalnum():  # As in cutting--edge
        return start
    return start + spelling


def _folded_phrase(phrase: str) -> str:
    start = ""
    for index, character in enumerate(phrase):
        joins_words = is_dash(character) and start[-1:].isalnum() and phrase[index + 1 : index + 2].isalnum()
        start = _extended(start, "-" if joins_words else folded(character))
    return start.strip()


class Place(NamedTuple):
    """The text so far: the starts of phrases that it ends with, and whether it ends within a word."""

    begun: frozenset[str] = frozenset()
    in_word: bool = False


class Phrases:
    def __init__(self, phrases: Iterable[str]) -> None:
        self.whole = set[str]()
        for phrase in phrases:
            # An accent may be part of its letter or follow it, in the list and in the text.
            forms = {phrase, unicodedata.normalize("NFC", phrase), unicodedata.normalize("NFD", phrase)}
            self.whole.update(filter(None, map(_folded_phrase, forms)))
        self.longest = max(map(len, self.whole), default=0)
        self.starts = {phrase[:end] for phrase in self.whole for end in range(1, len(phrase) + 1)}
        # Every token of the vocabulary is followed through its characters, so the same few steps recur.
        self.grown = lru_cache(_STEPS_KEPT)(self._uncached_grown)
        self._step = lru_cache(_STEPS_KEPT)(self._uncached_step)

    def _uncached_grown(self, start: str, character: str) -> frozenset[str]:
        """What a phrase's start may be after one more character."""
        return frozenset(_extended(start, reading) for reading in readings(character)) & self.starts

    def _may_begin(self, in_word: bool, character: str) -> bool:
        return not (in_word and is_in_word(character))

    def _is_closed(self, start: str, following: str) -> bool:
        return start in self.whole and not (is_in_word(start[-1]) and is_in_word(following))

    def _uncached_step(self, place: Place, character: str) -> Place | None:
        if any(self._is_closed(start, character) for start in place.begun):
            return None
        begun = self.grown("", character) if self._may_begin(place.in_word, character) else frozenset()
        for start in place.begun:
            begun |= self.grown(start, character)
        if any(self._is_closed(start, "a") for start in begun):  # Not even a letter could make it part of a word.
            return None
        return Place(begun, is_in_word(character))

    def after(self, place: Place, text: str) -> Place | None:
        """None where a phrase has appeared. One at the very end has not yet, if its word may go on."""
        for character in text:
            following = self._step(place, character)
            if following is None:
                return None
            place = following
        return place

    def ends_whole(self, place: Place) -> bool:
        return not place.begun.isdisjoint(self.whole)

    def spans_longest(self, text: str) -> bool:
        """Whether no phrase that began before the text can still be open at its end."""
        counting = [character for character in text if readings(character).isdisjoint(("", " ", "-"))]
        return len(counting) > self.longest

    def left_open(self, text: str) -> frozenset[str]:
        """The phrases that a text has begun and not finished, whatever it held before."""
        return frozenset(self._scan(text, stops=False)[1].keys() - self.whole)

    def _scan(self, text: str, stops: bool = True) -> tuple[int | None, dict[str, int]]:
        """Where the first phrase appears, and else where each begun one starts."""
        begun: dict[str, int] = {}
        in_word = False
        for index, character in enumerate(text):
            if stops and not self.whole.isdisjoint(begun):
                closed = [at for start, at in begun.items() if self._is_closed(start, character)]
                if closed:
                    return min(closed), {}
            if self._may_begin(in_word, character):
                begun[""] = index
            following: dict[str, int] = {}
            for start, at in begun.items():
                for longer in self.grown(start, character):
                    following[longer] = min(at, following.get(longer, at))
            begun = following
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
