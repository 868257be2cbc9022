"""Which characters of a text pass for those of a banned phrase, as they would with a reader."""

import re
import unicodedata
from functools import cache

from steerlet import spacing

_IN_A_WORD = re.compile(spacing.IN_A_WORD)  # Not the underscore, which marks emphasis
# For a plain character, those that look like it. U+2800 is Braille's blank.
_LOOKALIKES = {"i": "İı", "'": "‘’ʼ", '"': "“”", "-": "\u2010\u2011\u2043", "—": "\u2015\u2e3a\u2e3b", " ": "\u2800"}
_EMPHASIS_MARKS = "*_`~"
_MINUS = "\u2212"
# Beside the category Cf: the grapheme joiner, Hangul's fillers, and the variation selectors.
_INVISIBLE = re.compile("[\u034f\u115f\u1160\u3164\uffa0\u180b-\u180d\ufe00-\ufe0f\U000e0100-\U000e01ef]")


@cache
def is_in_word(character: str) -> bool:
    """Whether the character may be part of a word, so that a phrase's word cannot end before it."""
    return bool(_IN_A_WORD.match(character))


def is_dash(character: str) -> bool:
    return unicodedata.category(character) == "Pd" or character == _MINUS


@cache
def folded(character: str) -> str:
    """The one spelling of all characters that differ in case or in typeface alone. An invisible one has none."""
    if character.isspace():
        return " "
    if unicodedata.category(character) == "Cf" or _INVISIBLE.match(character):
        return ""
    for plain, lookalikes in _LOOKALIKES.items():
        if character in lookalikes:
            return plain
    return character.casefold()


@cache
def readings(character: str) -> frozenset[str]:
    """All that a text's character may stand for within a phrase. The empty string is for one that the eye skips.

    It works one way only: a listed hyphen bans every dash, and a listed em dash leaves hyphens alone.
    """
    compatible = unicodedata.normalize("NFKC", character)  # As for wide letters, and the bold ones of mathematics
    options = {folded(character), "".join(map(folded, compatible))}
    if is_dash(character):
        options.add("-")
    if character in _EMPHASIS_MARKS:
        options.add("")
    return frozenset(options)
