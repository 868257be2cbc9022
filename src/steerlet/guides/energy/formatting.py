"""Formatting tells a corpus from an LM's samples, and says nothing of the writing. This removes it, and names it."""

import re
import unicodedata
from functools import lru_cache
from itertools import groupby

from steerlet.tokenization.tokens import Ids, Tokens

_PUNCTUATION = ".,;:?!%$()-。、"
_WORD_CATEGORIES = "LNM"  # Unicode's letters, numbers and combining marks
_LONGEST_LAYOUT = 3  # A longer run of one formatting token is a loop.
_TOKENS_OF_LAST_CHARACTER = 8  # Enough to decode a text's last character, which may take a token for each byte
_FILLER = 0  # The id that stands for a token of a loop, or for a text with no tokens
_DASH_OR_GAP = re.compile(r"(?: |--+|(?<= )-(?= ))+")
_GAP_BEFORE_A_MARK = re.compile(r" (?=[.,;:?!)])")
_MARKS = {
    "blank line": re.compile(r"\n\n"),
    "single line break": re.compile(r"(?<!\n)\n(?!\n)"),
    "non-ASCII": re.compile(r"[^\x00-\x7f]"),
    "straight quote": re.compile("[\"']"),
}


@lru_cache(2**16)
def _plain_character(character: str) -> str:
    """The character itself if it belongs to a word or is plain punctuation, or else a space."""
    if character in _PUNCTUATION or unicodedata.category(character)[0] in _WORD_CATEGORIES:
        return character
    return " "


def normalised(text: str) -> str:
    """The text in letters, digits and plain punctuation.

    Line breaks, quotes, apostrophes, dashes and symbols become one space.
    """
    text = unicodedata.normalize("NFKC", text)
    text = "".join(map(_plain_character, text))
    text = _DASH_OR_GAP.sub(" ", text)
    return _GAP_BEFORE_A_MARK.sub("", text).rstrip()


def _loop_fillers(tokens: Tokens, ids: Ids) -> Ids:
    """A filler for each token by which a run of formatting is too long.

    A line break that is written over and over is no formatting but a loop, so it is kept as a loop of another token.
    """
    fillers = []
    for token, run in groupby(ids):
        excess = len(list(run)) - _LONGEST_LAYOUT
        if excess > 0 and not normalised(tokens.decode([token])):
            fillers += [_FILLER] * excess
    return fillers


def _unformatted_group(tokens: Tokens, prefix: Ids, group: list[Ids]) -> list[Ids]:
    """One prefix's continuations, normalised."""
    # What parts two words may have ended the prefix, which loses it. The continuations then open with a space.
    last_character = tokens.decode(prefix[-_TOKENS_OF_LAST_CHARACTER:])[-1:]
    parts_words = normalised(f"a{last_character}a") == "a a"
    gap = " " if parts_words else ""

    originals = [tokens.through_eos(ids) for ids in group]
    texts = []
    for ids in originals:
        text = normalised(gap + tokens.decode(ids, prefix))
        texts.append(text if text else ".")
    continuations = []
    for ids, original in zip(tokens.encode(texts), originals, strict=True):
        if not ids:
            ids = [_FILLER]
        continuations.append(ids + _loop_fillers(tokens, original))
    return continuations


def unformatted(tokens: Tokens, prefixes: list[Ids], groups: list[list[Ids]]) -> tuple[list[Ids], list[list[Ids]]]:
    """Prefixes and their continuations, normalised, and with no EOS. One with nothing left is a full stop."""
    prefix_texts = [normalised(tokens.decode(prefix)).lstrip() for prefix in prefixes]
    new_groups = [_unformatted_group(tokens, prefix, group) for prefix, group in zip(prefixes, groups, strict=True)]
    return tokens.encode(prefix_texts), new_groups


def marks(tokens: Tokens, ids: Ids, window: int) -> frozenset[str]:
    """The names of a continuation's traits of formatting, which are all that the formatting-only control sees."""
    text = tokens.decode(ids)
    names = {name for name, pattern in _MARKS.items() if pattern.search(text)}
    if tokens.eos in ids:
        names.add("EOS")
    if 2 * len(ids) < window:
        names.add("short")
    return frozenset(names)
