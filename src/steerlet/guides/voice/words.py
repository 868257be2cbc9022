"""The words of a text, by the tokens that spell them, and which of them are a subject's and no part of a manner."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate

from steerlet.guides.voice.habits import WORD
from steerlet.tokenization.tokens import Ids, Tokens

#: A token that makes up this share of someone's writing is part of their manner, and no subject.
_SHARE_OF_A_COMMON_TOKEN = 5e-4


def spelled_words(tokens: Tokens, ids: Ids) -> Iterator[tuple[str, slice]]:
    """Each word of a text, with the slice of `ids` from the token of its first letter to that of its last."""
    spellings = []
    previous: Ids = []  # A token's leading space may depend on the one before it.
    for token in ids:
        spellings.append(tokens.decode([token], previous))
        previous = [token]
    ends = list(accumulate(map(len, spellings)))  # Where each token ends, in characters
    for match in WORD.finditer("".join(spellings)):
        first_token = bisect_right(ends, match.start())
        last_token = bisect_right(ends, match.end() - 1)
        yield match[0], slice(first_token, last_token + 1)


def _stem(word: str) -> str:
    """A word up to its apostrophe: Arthur's is Arthur, and I'll is I."""
    return word.replace("’", "'").partition("'")[0]


def _is_within_a_sentence(text: str, start: int) -> bool:
    """Whether the word at `start` follows a space, and before that a letter, a comma or a semicolon."""
    before = text[max(start - 2, 0) : start]
    if not before.endswith(" "):
        return False
    return before[0].isalpha() or before[0] in ",;"


class Names:
    """Which words are names, going by how some texts use capitals. Ask with `word in names`.

    A word with a capital is a name, unless the texts have it in lower case at least as often as with a capital within
    a sentence. So one that only ever has a capital at a sentence's start is none, and one that they never use is one.
    """

    def __init__(self, texts: Iterable[str]) -> None:
        in_lower_case = Counter[str]()
        capital_within = Counter[str]()
        capital_at_start = Counter[str]()
        for text in texts:
            for match in WORD.finditer(text):
                word = _stem(match[0])
                if word.islower():
                    in_lower_case[word] += 1
                elif _is_within_a_sentence(text, match.start()):
                    capital_within[word.casefold()] += 1
                else:
                    capital_at_start[word.casefold()] += 1
        candidates = in_lower_case.keys() | capital_at_start.keys()
        self.ordinary = {word for word in candidates if in_lower_case[word] >= capital_within[word]}

    def __contains__(self, word: str) -> bool:
        stem = _stem(word)
        return len(stem) > 1 and stem[0].isupper() and stem.casefold() not in self.ordinary

    def unprompted(self, tokens: Tokens, context: Ids, ids: Ids) -> list[bool]:
        """For each token of a reply, whether it spells a name that its context does not give."""
        context_words = {_stem(word) for word in WORD.findall(tokens.decode(context))}
        is_name = [False] * len(ids)
        for word, places in spelled_words(tokens, ids):
            if word in self and _stem(word) not in context_words:
                for place in range(places.start, places.stop):
                    is_name[place] = True
        return is_name


class Subjects:
    """The tokens of a request that say what it is about: those that the writer seldom uses, and no template brings."""

    def __init__(self, pieces: Iterable[Ids], template_ids: Ids) -> None:
        counts = Counter[int]()
        for ids in pieces:
            counts.update(ids)
        least_count = _SHARE_OF_A_COMMON_TOKEN * counts.total()
        self.common = {token for token, count in counts.items() if count >= least_count}
        self.common.update(template_ids)

    def of(self, context: Ids) -> Ids:
        """The distinct ids in a context that give its subject."""
        return sorted(set(context) - self.common)
