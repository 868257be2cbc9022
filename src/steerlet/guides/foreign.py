"""Guides that are made of other things: functions, Hugging Face classifiers and `transformers`' logits processors."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from steerlet.errors import UserError
from steerlet.generation.contract import AS_AN_ENERGY, Preferences, has, name_of
from steerlet.lm.pretrained import weights_fingerprint
from steerlet.lm.text_models import Classifier


@dataclass(frozen=True)
class TextScorer:
    name: str
    score: Callable[[str, list[str]], Sequence[float]]
    fingerprint: Any = None
    preferences: Preferences = AS_AN_ENERGY


def _classifier(given: str, **loading: Any) -> TextScorer:
    """A label's log-probability, or the one output of a reward model."""
    name, colon, label = given.rpartition(":")
    name, label = (name, label) if colon and not Path(given).exists() else (given, "")
    classifier = Classifier(name, **loading)
    index = classifier.index(label or None)

    def score(prompt: str, texts: list[str]) -> list[float]:
        logits = classifier.logits([prompt + text for text in texts])
        return (logits if len(classifier.labels) == 1 else logits.log_softmax(-1))[:, index].tolist()

    fingerprint = weights_fingerprint(classifier.model.parameters())
    return TextScorer(given, score, fingerprint, replace(AS_AN_ENERGY, scores_prefixes=True))


def text_scorer(given: Any, **loading: Any) -> TextScorer:
    """From "MODEL[:LABEL]", a function `f(prompt, text)`, or an object with `score(prompt, texts)`."""
    if isinstance(given, str | os.PathLike):
        return _classifier(str(given), **loading)
    if has(given, "score"):
        return TextScorer(name_of(given), given.score)
    if not callable(given):
        raise UserError(f"{name_of(given)} is no scorer. Give f(prompt, text), or an object with score(prompt, texts).")
    return TextScorer(name_of(given), lambda prompt, texts: [given(prompt, text) for text in texts])


@dataclass(frozen=True)
class Processor:
    """A `LogitsProcessor`, or a list of them. It is given whole texts, with BOS and no padding."""

    processor: Callable[[Tensor, Tensor], Tensor]

    @property
    def name(self) -> str:
        return name_of(self.processor)

    def adjust(self, logits: Tensor, tokens: Tensor, hidden: Tensor) -> Tensor:
        return self.processor(tokens, logits)
