"""The words and phrases that one set of texts uses far more than another."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Self

from steerlet import spacing

WORD = re.compile(rf"{spacing.UNSPACED}|{spacing.IN_A_WORD}+(?:['’]{spacing.IN_A_WORD}+)*")
_BETWEEN_CLAUSES = re.compile(r"[^\w '’]+|\d+|_")
_LONGEST_PHRASE, _LEAST_TEXTS, _LEAST_RATIO = 3, 3, 4.0

Phrase = tuple[str, ...]


def _phrases(text: str) -> Iterator[Phrase]:
    for clause in _BETWEEN_CLAUSES.split(text.casefold().replace("’", "'")):
        words = WORD.findall(clause)
        for length in range(1, _LONGEST_PHRASE + 1):
            yield from zip(*(words[start:] for start in range(length)), strict=False)


@dataclass(frozen=True)
class Usage:
    """How often each phrase occurs, and in how many texts it does so unprompted."""

    counts: Counter[Phrase]
    texts: Counter[Phrase]
    words: int

    @classmethod
    def of(cls, texts: Sequence[str], requests: Sequence[str] = ()) -> Self:
        counts, spread = Counter[Phrase](), Counter[Phrase]()
        for text, request in zip_longest(texts, requests, fillvalue=""):
            counts.update(own := list(_phrases(text)))
            spread.update(set(own) - set(_phrases(request)))
        return cls(counts, spread, sum(count for phrase, count in counts.items() if len(phrase) == 1))

    def rate(self, *phrases: Phrase) -> float:
        """In 1,000 words."""
        return 1000 * sum(self.counts[phrase] for phrase in phrases) / max(self.words, 1)

    def beyond(self, other: "Usage", most: int) -> list[Phrase]:
        """Its habits, the plainest first. A phrase is left out where a part of it is listed."""

        def ratio(phrase: Phrase) -> float:
            return self.texts[phrase] / max(self.words, 1) * other.words / (other.counts[phrase] + 1)

        found = {x for x, texts in self.texts.items() if texts >= _LEAST_TEXTS and ratio(x) >= _LEAST_RATIO}
        whole = (x for x in found if found.isdisjoint(set(_phrases(" ".join(x))) - {x}))
        return sorted(whole, key=lambda x: (-math.log(ratio(x)) * self.texts[x] ** 0.5, x))[:most]
