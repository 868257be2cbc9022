"""Where words and sentences end, in languages that are written with spaces and in those that are not."""

import re
from collections.abc import Iterable
from itertools import islice

# Chinese and Japanese: their letters, and then their marks, which are as wide and need no space either.
_LETTERS = "\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
_WIDE = f"{_LETTERS}\u3001-\u303f\uff01-\uff0f\uff1a-\uff20\uff5b-\uff65"
_THAI = "\u0e00-\u0e7f"  # It has spaces between sentences, but none between words.
_CLOSING = "\"'”’)\\]」』）》"

#: The pattern of a character in a script that has no spaces between its words
UNSPACED = f"[{_LETTERS}{_THAI}]"
#: The pattern of a letter or digit in any other script
IN_A_WORD = rf"[^\W_{_LETTERS}{_THAI}]"
_WORD = re.compile(rf"[{_LETTERS}]|[^\s{_WIDE}]+")
_NEEDS_NO_SPACE = re.compile(rf"[{_WIDE}][{_CLOSING}…]*\n|\n[“‘]*[{_WIDE}]")
_STRAY_SPACE = re.compile(rf"(?<=[{_WIDE}]) | (?=[{_WIDE}])")
_FINISHED = re.compile(rf"[.!?…。！？｡][{_CLOSING}]*$")
_THROUGH_LAST_SENTENCE = re.compile(
    rf".*(?:[.!?][{_CLOSING}]*(?=\s|$)|(?:[。！？｡]|(?<=[{_LETTERS}])[!?])[{_CLOSING}]*)", re.DOTALL
)


def is_wide(character: str) -> bool:
    """Whether it is a Chinese or Japanese letter or mark."""
    return bool(_STRAY_SPACE.search(f"{character} "))


def words(text: str) -> list[str]:
    """A text's words. Each Chinese or Japanese character counts as one."""
    return text.split() if text.isascii() else _WORD.findall(text)


def opening(text: str, count: int) -> str:
    """A text's first `count` words, on one line."""
    end = 0
    for word in islice(_WORD.finditer(text), max(count, 0)):
        end = word.end()
    return " ".join(text[:end].split())


def gap(before: str, after: str) -> str:
    """What stands between two words or sentences: a space, or nothing."""
    if not (before and after):
        return ""
    seam = f"{before[-4:].strip()}\n{after[:2].strip()}"  # A few characters, since quotation marks may come between
    return "" if _NEEDS_NO_SPACE.search(seam) else " "


def joined(sentences: Iterable[str]) -> str:
    """The sentences as one text, with spaces where their script has them."""
    pieces = []
    previous = ""
    for sentence in sentences:
        if sentence:
            pieces += [gap(previous, sentence), sentence]
            previous = sentence
    return "".join(pieces)


def without_stray_spaces(text: str) -> str:
    """The text with no space beside a Chinese or Japanese character. BERT's tokenizer sets each of them apart."""
    return _STRAY_SPACE.sub("", text)


def any_whole(phrases: Iterable[str]) -> re.Pattern[str]:
    """A pattern that finds any of the phrases in any letter case, and not within longer words."""
    longest_first = sorted(phrases, key=len, reverse=True)
    options = "|".join(re.escape(phrase) for phrase in longest_first)
    letter = f"(?:_|{IN_A_WORD})"
    # In a script with no spaces, a word may begin and end anywhere.
    start = f"(?:(?<!{letter})|(?={UNSPACED}))"
    end = f"(?:(?!{letter})|(?<={UNSPACED}))"
    return re.compile(f"{start}(?:{options}){end}", re.IGNORECASE)


def ends_a_sentence(text: str) -> bool:
    return bool(_FINISHED.search(text))


def leaves_a_quotation_open(text: str) -> bool:
    """Whether it has an odd number of quotation marks. A “ opens a quotation in English, and closes one in German."""
    return sum(map(text.count, '"“”„«»「」『』')) % 2 == 1


def whole_sentences(text: str) -> str:
    """The text up to the end of its last finished sentence."""
    match = _THROUGH_LAST_SENTENCE.match(text)
    return match[0] if match else ""
