"""Guides that are made of other things: functions, and Hugging Face classifiers."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steerlet.errors import UserError
from steerlet.generation.contract import AS_AN_ENERGY, SCORING, FunctionGuide, has, name_of
from steerlet.generation.prompts import Asked
from steerlet.imports import import_object, is_import_path
from steerlet.models.pretrained import weights_fingerprint
from steerlet.networks.text_models import Classifier
from steerlet.tokenization.tokens import Ids, Tokens


class TextScorer(FunctionGuide):
    """A function `f(prompt, text)` as a guide."""

    def score(self, prompt: str, texts: list[str]) -> list[float]:
        return [self.function(prompt, text) for text in texts]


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
                return self._of(self.classifier.reply_logits(prompt.chat.turns, list(map(tokens.decode, group))))
            return torch.tensor(self.score(tokens.decode(prompt), [tokens.decode(ids, prompt) for ids in group]))

        return torch.stack(list(map(row, prompts, continuations)))


def imported(given: Any) -> Any:
    """What an import path names, and an instance in place of a class. A model's folder with a label is no such path."""
    if isinstance(given, str) and given.endswith(".py"):
        raise UserError(f"name the guide in that file, as in {given}:NAME.")
    if isinstance(given, str) and is_import_path(given) and not Path(given.rpartition(":")[0], "config.json").exists():
        given = import_object(given)
    return given() if isinstance(given, type) else given


def text_scorer(given: Any, **loading: Any) -> Any:
    """From "MODEL[:LABEL]", a function `f(prompt, text)`, an object that scores, or the import path of either."""
    if isinstance(given := imported(given), str | os.PathLike):
        return ClassifierScorer(str(given), **loading)
    if has(given, *SCORING):
        return given
    if not callable(given):
        raise UserError(f"{name_of(given)} is no scorer. Give f(prompt, text), or an object with score(prompt, texts).")
    return TextScorer(given)
