"""Where words and sentences end, in languages that are written with spaces and in those that are not."""

import re
from collections.abc import Iterable

# Chinese and Japanese: their letters, and then their marks, which are as wide and need no space either.
_LETTERS = "\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
_WIDE = f"{_LETTERS}\u3001-\u303f\uff01-\uff0f\uff1a-\uff20\uff5b-\uff65"
_THAI = "\u0e00-\u0e7f"  # It has spaces between sentences, but none between words.
_CLOSING = "\"'”’)\\]」』）》"

#: A character of a script that has no spaces between its words, and a letter or digit of any other. Both are patterns.
UNSPACED, IN_A_WORD = f"[{_LETTERS}{_THAI}]", rf"[^\W_{_LETTERS}{_THAI}]"
_WORD = re.compile(rf"[{_LETTERS}]|[^\s{_WIDE}]+")
_NEEDS_NO_SPACE = re.compile(rf"[{_WIDE}][{_CLOSING}…]*\n|\n[“‘]*[{_WIDE}]")
_STRAY_SPACE = re.compile(rf"(?<=[{_WIDE}]) | (?=[{_WIDE}])")
_FINISHED = re.compile(rf"[.!?…。！？｡][{_CLOSING}]*$")
_THROUGH_LAST_SENTENCE = re.compile(
    rf".*(?:[.!?][{_CLOSING}]*(?=\s|$)|(?:[。！？｡]|(?<=[{_LETTERS}])[!?])[{_CLOSING}]*)", re.DOTALL
)


def is_wide(character: str) -> bool:
    return bool(_STRAY_SPACE.search(f"{character} "))


def words(text: str) -> list[str]:
    """Each Chinese or Japanese character counts as one."""
    return text.split() if text.isascii() else _WORD.findall(text)


def opening(text: str, count: int) -> str:
    """Its first so many words."""
    ends = [found.end() for _, found in zip(range(count), _WORD.finditer(text), strict=False)]
    return " ".join(text[: max(ends, default=0)].split())


def gap(before: str, after: str) -> str:
    """What stands between two words or sentences."""
    return " " if before and after and not _NEEDS_NO_SPACE.search(f"{before[-4:].strip()}\n{after[:2].strip()}") else ""


def joined(sentences: Iterable[str]) -> str:
    parts = list(filter(None, sentences))
    return "".join(gap(before, part) + part for before, part in zip(["", *parts], parts, strict=False))


def without_stray_spaces(text: str) -> str:
    """For a tokenizer that sets every such character apart, as BERT's does."""
    return _STRAY_SPACE.sub("", text)


def any_whole(phrases: Iterable[str]) -> re.Pattern[str]:
    """Finds them in any letter case, and not within longer words."""
    options, letter = "|".join(map(re.escape, sorted(phrases, key=len, reverse=True))), f"(?:_|{IN_A_WORD})"
    return re.compile(f"(?:(?<!{letter})|(?={UNSPACED}))(?:{options})(?:(?!{letter})|(?<={UNSPACED}))", re.IGNORECASE)


def ends_a_sentence(text: str) -> bool:
    return bool(_FINISHED.search(text))


def leaves_a_quotation_open(text: str) -> bool:
    """Marks are counted, as “ opens one in English and closes one in German."""
    return sum(map(text.count, '"“”„«»「」『』')) % 2 == 1


def whole_sentences(text: str) -> str:
    """Up to the end of its last finished sentence."""
    found = _THROUGH_LAST_SENTENCE.match(text)
    return found[0] if found else ""
