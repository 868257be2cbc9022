"""Formatting tells a corpus from an LM's samples, and says nothing of the writing. This removes it, and names it."""

import re
import unicodedata
from functools import lru_cache
from itertools import groupby

from steerlet.tokenization.tokens import Ids, Tokens

_PUNCTUATION = ".,;:?!%$()-。、"
_LONGEST_LAYOUT = 3  # Of one token in a row
_DASH_OR_GAP = re.compile(r"(?: |--+|(?<= )-(?= ))+")
_GAP_BEFORE_A_MARK = re.compile(r" (?=[.,;:?!)])")
_MARKS = {
    "blank line": re.compile(r"\n\n"),
    "single line break": re.compile(r"(?<!\n)\n(?!\n)"),
    "non-ASCII": re.compile(r"[^\x00-\x7f]"),
    "straight quote": re.compile("[\"']"),
}


@lru_cache(2**16)
def _kept(character: str) -> str:
    return character if character in _PUNCTUATION or unicodedata.category(character)[0] in "LNM" else " "


def normalised(text: str) -> str:
    """Letters, digits and plain punctuation. Line breaks, quotes, apostrophes, dashes and symbols become one space."""
    kept = "".join(map(_kept, unicodedata.normalize("NFKC", text)))
    return _GAP_BEFORE_A_MARK.sub("", _DASH_OR_GAP.sub(" ", kept)).rstrip()


def _loops(tokens: Tokens, ids: Ids) -> Ids:
    """A line break that is written over and over is no formatting but a loop, so it is kept as one of another token."""
    runs = ((token, len(list(run)) - _LONGEST_LAYOUT) for token, run in groupby(ids))
    return [0] * sum(excess for token, excess in runs if excess > 0 and not normalised(tokens.decode([token])))


def unformatted(tokens: Tokens, prefixes: list[Ids], groups: list[list[Ids]]) -> tuple[list[Ids], list[list[Ids]]]:
    """Prefixes and their continuations, normalised, and with no EOS. One with nothing left is a full stop."""
    befores, found = [normalised(tokens.decode(prefix)) for prefix in prefixes], []
    for prefix, group in zip(prefixes, groups, strict=True):
        last = tokens.decode(prefix[-8:])[-1:]  # What parts two words may have ended the prefix.
        gap = " " * (normalised(f"a{last}a") == "a a")
        whole = list(map(tokens.through_eos, group))
        kept = tokens.encode([normalised(gap + tokens.decode(ids, prefix)) or "." for ids in whole])
        found.append([(own or [0]) + _loops(tokens, ids) for own, ids in zip(kept, whole, strict=True)])
    return tokens.encode([text.lstrip() for text in befores]), found


def marks(tokens: Tokens, ids: Ids, window: int) -> frozenset[str]:
    """All that the formatting-only control sees of a continuation."""
    text = tokens.decode(ids)
    shapes = {"EOS": tokens.eos in ids, "short": 2 * len(ids) < window}
    return frozenset([name for name, mark in _MARKS.items() if mark.search(text)] + [k for k in shapes if shapes[k]])
