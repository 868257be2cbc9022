"""The words that candidate sentences share, with the text so far and with each other."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from steerlet import spacing

_WORDS_OF_A_PHRASE = 3


def bare_words(sentence: str) -> list[str]:
    """With no case or punctuation. A pattern of letters would cut at the vowel signs of Hindi or Thai."""
    plain = re.sub("['’]", "", sentence.casefold())
    return spacing.words("".join(" " if unicodedata.category(x)[0] in "PS" else x for x in plain))


def phrases(sentences: Sequence[str]) -> set[tuple[str, ...]]:
    """A sentence that is shorter than a phrase counts as one."""
    each = map(bare_words, sentences)
    return {
        tuple(x[at : at + _WORDS_OF_A_PHRASE]) for x in each for at in range(max(len(x) - _WORDS_OF_A_PHRASE, 0) + 1)
    }


def consensus(sentences: Sequence[str], log_densities: Tensor) -> Tensor:
    """Minimum Bayes risk: each one's expected unigram F1 with the others, which count by their density.

    Log-densities are standardised first. As they are, one candidate would hold all of the weight.
    """
    bags = [Counter(bare_words(sentence)) for sentence in sentences]
    f1 = torch.tensor([[2 * (a & b).total() / max(a.total() + b.total(), 1) for a in bags] for b in bags])
    weights = (log_densities / log_densities.std(correction=0).clamp(min=1e-9)).softmax(0) * (1 - torch.eye(len(bags)))
    return (f1 * weights).sum(1) / weights.sum(1).clamp(min=1e-30)
