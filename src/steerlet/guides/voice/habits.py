"""The words and phrases that one set of texts uses far more than another."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Self

from steerlet import spacing

#: A word with its apostrophes, or one character of a script that has no spaces
WORD = re.compile(rf"{spacing.UNSPACED}|{spacing.IN_A_WORD}+(?:['’]{spacing.IN_A_WORD}+)*")
_BETWEEN_CLAUSES = re.compile(r"[^\w '’]+|\d+|_")
_LONGEST_PHRASE = 3  # In words
#: A habit occurs unprompted in at least so many texts, and at least so many times as often as in the other set.
_LEAST_TEXTS = 3
_LEAST_RATIO = 4.0

Phrase = tuple[str, ...]


def _phrases(text: str) -> Iterator[Phrase]:
    """Each run of up to three words that lies within a clause, in lower case."""
    normalised = text.casefold().replace("’", "'")
    for clause in _BETWEEN_CLAUSES.split(normalised):
        words = WORD.findall(clause)
        for length in range(1, _LONGEST_PHRASE + 1):
            for start in range(len(words) - length + 1):
                yield tuple(words[start : start + length])


@dataclass(frozen=True)
class Usage:
    """The use of phrases in a set of texts.

    Attributes:
        counts: How often each phrase occurs.
        texts: In how many texts it occurs without being in that text's request.
        words: How many words the texts have.
    """

    counts: Counter[Phrase]
    texts: Counter[Phrase]
    words: int

    @classmethod
    def of(cls, texts: Sequence[str], requests: Sequence[str] = ()) -> Self:
        """The usage in some texts, which may be the replies to `requests`."""
        counts = Counter[Phrase]()
        unprompted_texts = Counter[Phrase]()
        for text, request in zip_longest(texts, requests, fillvalue=""):
            phrases = list(_phrases(text))
            counts.update(phrases)
            unprompted_texts.update(set(phrases) - set(_phrases(request)))
        words = sum(count for phrase, count in counts.items() if len(phrase) == 1)
        return cls(counts, unprompted_texts, words)

    def rate(self, *phrases: Phrase) -> float:
        """How often any of the phrases occurs, in 1,000 words."""
        count = sum(self.counts[phrase] for phrase in phrases)
        return 1000 * count / max(self.words, 1)

    def _ratio(self, phrase: Phrase, other: "Usage") -> float:
        """A phrase's rate here, over its rate in the other set.

        Here it counts once for each text, so that a loop makes no habit. There it has 1 added, as it may never occur.
        """
        rate = self.texts[phrase] / max(self.words, 1)
        return rate * other.words / (other.counts[phrase] + 1)

    def beyond(self, other: "Usage", most: int) -> list[Phrase]:
        """Up to `most` habits of these texts beside the other's, the clearest first. None holds another as a part."""
        habits = set()
        for phrase, texts in self.texts.items():
            if texts >= _LEAST_TEXTS and self._ratio(phrase, other) >= _LEAST_RATIO:
                habits.add(phrase)

        # The error of a log-ratio falls as the root of its count, so this product is much like a z-score.
        evidence = {}
        for phrase in habits:
            parts = set(_phrases(" ".join(phrase))) - {phrase}
            if habits.isdisjoint(parts):
                evidence[phrase] = math.log(self._ratio(phrase, other)) * self.texts[phrase] ** 0.5
        return sorted(evidence, key=lambda phrase: (-evidence[phrase], phrase))[:most]
