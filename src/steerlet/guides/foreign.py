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
    """A Hugging Face classifier as a guide. A score is a label's log-probability, or a reward model's one output."""

    preferences = replace(AS_AN_ENERGY, scores_prefixes=True)

    def __init__(self, name: str, **loading: Any) -> None:
        """`name` is MODEL[:LABEL]."""
        model, colon, label = name.rpartition(":")
        if not colon or Path(name).exists():  # A folder's own name may hold a colon.
            model = name
            label = ""
        self.name = name
        self.classifier = Classifier(model, **loading)
        self.index = self.classifier.index(label or None)
        self.fingerprint = weights_fingerprint(self.classifier.model.parameters())

    def _scores(self, logits: Tensor) -> Tensor:
        """[texts], from `logits` [texts, labels]."""
        is_reward = logits.shape[1] == 1
        if is_reward:
            return logits[:, self.index]
        return logits.log_softmax(-1)[:, self.index]

    def score(self, prompt: str, texts: list[str]) -> list[float]:
        logits = self.classifier.logits([prompt + text for text in texts])
        return self._scores(logits).tolist()

    def weigh(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        """[prompts, continuations]: the scores. In a chat, the classifier is given the turns and the reply."""
        rows = []
        for prompt, group in zip(prompts, continuations, strict=True):
            if isinstance(prompt, Asked):
                replies = [tokens.decode(ids) for ids in group]
                rows.append(self._scores(self.classifier.reply_logits(prompt.chat.turns, replies)))
            else:
                texts = [tokens.decode(ids, prompt) for ids in group]
                rows.append(torch.tensor(self.score(tokens.decode(prompt), texts)))
        return torch.stack(rows)


def _is_model_with_label(text: str) -> bool:
    """Whether the text is FOLDER:LABEL, which may look like an import path."""
    folder, _, _ = text.rpartition(":")
    return Path(folder, "config.json").exists()


def imported(choice: Any) -> Any:
    """The object that an import path names, and an instance in place of a class. Anything else is left as it is."""
    if isinstance(choice, str):
        if choice.endswith(".py"):
            raise UserError(f"name the guide in that file, as in {choice}:NAME.")
        if is_import_path(choice) and not _is_model_with_label(choice):
            choice = import_object(choice)
    if isinstance(choice, type):
        return choice()
    return choice


def text_scorer(choice: Any, **loading: Any) -> Any:
    """A scorer, from "MODEL[:LABEL]", a function `f(prompt, text)`, an object that scores, or either's import path."""
    scorer = imported(choice)
    if isinstance(scorer, str | os.PathLike):
        return ClassifierScorer(str(scorer), **loading)
    if has(scorer, *SCORING):
        return scorer
    if not callable(scorer):
        raise UserError(
            f"{name_of(scorer)} is no scorer. Give f(prompt, text), or an object with score(prompt, texts)."
        )
    return TextScorer(scorer)
