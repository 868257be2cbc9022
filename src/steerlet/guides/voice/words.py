"""The words of a text, by the tokens that spell them, and which of them are a subject's and no part of a manner."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate

from steerlet.guides.voice.habits import WORD
from steerlet.tokenization.tokens import Ids, Tokens

_SHARE_OF_A_COMMON_TOKEN = 5e-4


def spelled_words(tokens: Tokens, ids: Ids) -> Iterator[tuple[str, slice]]:
    """Each word, with the tokens that hold its first letter and its last, and those between."""
    pieces = [tokens.decode([token], ids[max(place - 1, 0) : place]) for place, token in enumerate(ids)]
    ends = list(accumulate(map(len, pieces)))
    for word in WORD.finditer("".join(pieces)):
        first = bisect_right(ends, word.start())
        last = bisect_right(ends, word.end() - 1)
        yield word[0], slice(first, last + 1)


def _stem(word: str) -> str:
    """Arthur's is Arthur, and I'll is I."""
    return word.replace("’", "'").partition("'")[0]


class Names:
    """A word with a capital is a name, unless some texts have it in lower case, or only ever at a sentence's start."""

    def __init__(self, texts: Iterable[str]) -> None:
        lower = Counter[str]()
        within_a_sentence = Counter[str]()
        at_a_start = Counter[str]()
        for text in texts:
            for match in WORD.finditer(text):
                word = _stem(match[0])
                before = text[max(match.start() - 2, 0) : match.start()]
                if word.islower():
                    lower[word] += 1
                elif before.endswith(" ") and (before[0].isalpha() or before[0] in ",;"):
                    within_a_sentence[word.casefold()] += 1
                else:
                    at_a_start[word.casefold()] += 1
        self.ordinary = {word for word in lower | at_a_start if lower[word] >= within_a_sentence[word]}

    def __contains__(self, word: str) -> bool:
        stem = _stem(word)
        return len(stem) > 1 and stem[0].isupper() and stem.casefold() not in self.ordinary

    def unprompted(self, tokens: Tokens, context: Ids, ids: Ids) -> list[bool]:
        """For each token of a reply, whether it spells a name that its context does not give."""
        given = {_stem(word) for word in WORD.findall(tokens.decode(context))}
        is_name = [False] * len(ids)
        for word, place in spelled_words(tokens, ids):
            if word in self and _stem(word) not in given:
                is_name[place] = [True] * len(is_name[place])
        return is_name


class Subjects:
    """The tokens of a request that say what it is about: those that the writer seldom uses, and no template brings."""

    def __init__(self, pieces: Iterable[Ids], of_the_template: Ids) -> None:
        counts = Counter(token for ids in pieces for token in ids)
        least = _SHARE_OF_A_COMMON_TOKEN * counts.total()
        self.common = {token for token, count in counts.items() if count >= least} | set(of_the_template)

    def of(self, context: Ids) -> Ids:
        return sorted(set(context) - self.common)
