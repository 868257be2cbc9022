"""Formatting tells a corpus from an LM's samples, and says nothing of the writing. This removes it, and names it."""

import re
import unicodedata
from functools import lru_cache

from steerlet.lm.tokens import Ids, Tokens

_PUNCTUATION = ".,;:?!%$()-。、"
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


def unformatted(tokens: Tokens, prefixes: list[Ids], groups: list[list[Ids]]) -> tuple[list[Ids], list[list[Ids]]]:
    """Prefixes and their continuations, normalised, and with no EOS. One with nothing left is a full stop."""
    befores, found = [normalised(tokens.decode(prefix)) for prefix in prefixes], []
    for prefix, group in zip(prefixes, groups, strict=True):
        last = tokens.decode(prefix[-8:])[-1:]  # What parts two words may have ended the prefix.
        gap = " " * (normalised(f"a{last}a") == "a a")
        texts = (normalised(gap + tokens.decode(tokens.through_eos(ids), prefix)) for ids in group)
        found.append([ids or [0] for ids in tokens.encode([text or "." for text in texts])])
    return tokens.encode([text.lstrip() for text in befores]), found


def marks(tokens: Tokens, ids: Ids, window: int) -> frozenset[str]:
    """All that the formatting-only control sees of a continuation."""
    text = tokens.decode(ids)
    shapes = {"EOS": tokens.eos in ids, "short": 2 * len(ids) < window}
    return frozenset([name for name, mark in _MARKS.items() if mark.search(text)] + [k for k in shapes if shapes[k]])
