"""The words that candidate sentences share, with the text so far and with each other."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from steerlet import spacing

_WORDS_OF_A_PHRASE = 3
_SEPARATING_CATEGORIES = "PS"  # Unicode's punctuation and symbols


def bare_words(sentence: str) -> list[str]:
    """A sentence's words, with no case or punctuation."""
    # Punctuation is removed by its category, since a pattern of letters would cut at the vowel signs of Hindi or Thai.
    characters = []
    for character in re.sub("['’]", "", sentence.casefold()):
        is_separator = unicodedata.category(character)[0] in _SEPARATING_CATEGORIES
        characters.append(" " if is_separator else character)
    return spacing.words("".join(characters))


def phrases(sentences: Sequence[str]) -> set[tuple[str, ...]]:
    """All runs of a few words in the sentences. A sentence that is shorter than a phrase counts as one."""
    runs = set()
    for sentence in sentences:
        words = bare_words(sentence)
        last_start = max(len(words) - _WORDS_OF_A_PHRASE, 0)
        for start in range(last_start + 1):
            runs.add(tuple(words[start : start + _WORDS_OF_A_PHRASE]))
    return runs


def _unigram_f1(first: Counter[str], second: Counter[str]) -> float:
    shared = (first & second).total()
    return 2 * shared / max(first.total() + second.total(), 1)


def consensus(sentences: Sequence[str], log_densities: Tensor) -> Tensor:
    """Each sentence's expected unigram F1 with the others, which count by their density: minimum Bayes risk."""
    bags = [Counter(bare_words(sentence)) for sentence in sentences]
    f1 = []  # [sentences, sentences]
    for bag in bags:
        f1.append([_unigram_f1(bag, other) for other in bags])
    # Log-densities are standardised first. As they are, one candidate would hold all of the weight.
    deviation = log_densities.std(correction=0).clamp(min=1e-9)
    densities = (log_densities / deviation).softmax(0)
    weights = densities * (1 - torch.eye(len(bags)))  # No sentence votes for itself.
    return (torch.tensor(f1) * weights).sum(1) / weights.sum(1).clamp(min=1e-30)
