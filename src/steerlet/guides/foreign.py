"""Guides that are made of other things: functions, Hugging Face classifiers and `transformers`' logits processors."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steerlet.errors import UserError
from steerlet.generation.contract import AS_AN_ENERGY, has, name_of
from steerlet.generation.prompts import Asked
from steerlet.lm.pretrained import weights_fingerprint
from steerlet.lm.text_models import Classifier
from steerlet.lm.tokens import Ids, Tokens


@dataclass(frozen=True)
class TextScorer:
    name: str
    score: Callable[[str, list[str]], Sequence[float]]


class ClassifierScorer:
    """From MODEL[:LABEL]: a label's log-probability, or the one output of a reward model."""

    preferences = replace(AS_AN_ENERGY, scores_prefixes=True)

    def __init__(self, given: str, **loading: Any) -> None:
        name, colon, label = given.rpartition(":")
        name, label = (name, label) if colon and not Path(given).exists() else (given, "")
        self.name, self.classifier = given, Classifier(name, **loading)
        self.index = self.classifier.index(label or None)
        self.fingerprint = weights_fingerprint(self.classifier.model.parameters())

    def _of(self, logits: Tensor) -> Tensor:
        return (logits if logits.shape[1] == 1 else logits.log_softmax(-1))[:, self.index]

    def score(self, prompt: str, texts: list[str]) -> list[float]:
        return self._of(self.classifier.logits([prompt + text for text in texts])).tolist()

    def weigh(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        def row(prompt: Ids, group: list[Ids]) -> Tensor:
            if isinstance(prompt, Asked):
                return self._of(self.classifier.reply_logits(prompt.turns, list(map(tokens.decode, group))))
            return torch.tensor(self.score(tokens.decode(prompt), [tokens.decode(ids, prompt) for ids in group]))

        return torch.stack(list(map(row, prompts, continuations)))


def text_scorer(given: Any, **loading: Any) -> TextScorer | ClassifierScorer:
    """From "MODEL[:LABEL]", a function `f(prompt, text)`, or an object with `score(prompt, texts)`."""
    if isinstance(given, str | os.PathLike):
        return ClassifierScorer(str(given), **loading)
    if isinstance(given, ClassifierScorer):
        return given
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
