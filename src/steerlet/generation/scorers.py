"""Guides that put a weight on a whole text: the one contract, and the scorers that are not trained here.

A user's own guide sees only text. It is a function `f(prompt, text)`, or an object with a method
`score(prompt, texts)`, which is given all of a prompt's candidates at once.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from steerlet.errors import SteerletError, UserError
from steerlet.lm.tokens import Ids, Tokens
from steerlet.models.classifier import Classifier
from steerlet.models.encoder import Encoder
from steerlet.models.marks import Marks


class Scorer(Protocol):
    @property
    def kind(self) -> str:
        """Its key among a sample's scores."""

    def weigh(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        """Scores [prompts, continuations]. Prompts have no BOS; a continuation that ended holds its EOS."""


@dataclass(frozen=True)
class Weighted:
    """A candidate's log-weight is the sum of weight × score."""

    scorer: Scorer
    weight: float = 1.0

    def scores(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        scores = self.scorer.weigh(tokens, prompts, continuations).double().cpu()
        if scores.isnan().any():
            raise SteerletError(f"the {self.scorer.kind} gave a score that is not a number, so its weights are broken.")
        return scores


@dataclass(frozen=True)
class TextScorer:
    kind: str
    score: Callable[[str, list[str]], Sequence[float]]
    network: nn.Module | None = None  # Where it is known

    @classmethod
    def of(cls, guide: Any) -> "TextScorer":
        name = str(getattr(guide, "name", None) or getattr(guide, "__name__", type(guide).__name__))
        if callable(getattr(guide, "score", None)):
            return cls(name, guide.score)
        if not callable(guide):
            raise UserError(f"{name} is no scorer. Give f(prompt, text), or an object with score(prompt, texts).")
        return cls(name, lambda prompt, texts: [guide(prompt, text) for text in texts])

    @classmethod
    def of_classifier(cls, classifier: Classifier, label: str | None) -> "TextScorer":
        """A label's log-probability, or the one output of a reward model."""
        index = classifier.index(label)

        def score(prompt: str, texts: list[str]) -> list[float]:
            logits = classifier.logits([prompt + text for text in texts])
            return (logits if len(classifier.labels) == 1 else logits.log_softmax(-1))[:, index].tolist()

        return cls(f"{classifier.name}:{label}" if label else classifier.name, score, classifier.model)

    def checked(self, prompt: str, texts: list[str]) -> list[float]:
        given = self.score(prompt, texts)
        try:
            scores = [float(value) for value in given]
        except (TypeError, ValueError):
            raise UserError(f"the scorer {self.kind} must give a number for each text, not {given!r:.80}.") from None
        if len(scores) != len(texts):
            raise UserError(f"the scorer {self.kind} gave {len(scores)} scores for {len(texts)} texts.")
        if not all(value < math.inf for value in scores):
            raise UserError(f"the scorer {self.kind} gave NaN or +inf. Give a number, or -inf to rule a text out.")
        return scores

    def weigh(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        rows = [
            self.checked(tokens.decode(prompt), [tokens.decode(ids, prompt) for ids in group])
            for prompt, group in zip(prompts, continuations, strict=True)
        ]
        return torch.tensor(rows, dtype=torch.float64)


def check_scorer(guide: Any) -> None:
    """Raise a UserError unless `guide` keeps the contract that resampling relies on.

    It must give one number for each text, empty and non-ASCII ones too, and the same number whenever it is asked and
    whichever other texts come with it.
    """
    scorer = TextScorer.of(guide)
    texts = [" went home.", "", " did not go to the café,\nand so on and so on", " went home.", " 東京"]
    for prompt in ("The mayor", ""):
        together = scorer.checked(prompt, list(texts))
        others = {
            "is asked again": scorer.checked(prompt, list(texts)),
            "comes in another order": scorer.checked(prompt, texts[::-1])[::-1],
            "comes alone": [scorer.checked(prompt, [text])[0] for text in texts],
        }
        for when, scores in others.items():
            for text, first, second in zip(texts, together, scores, strict=True):
                if not math.isclose(first, second, rel_tol=1e-3, abs_tol=1e-3):
                    raise UserError(f"{scorer.kind} scores {text!r} {first:g}, but {second:g} when it {when}.")


@dataclass(frozen=True)
class Coherence:
    """Lower is smoother, so its weight is negative. A text too short to score gets +inf, and so comes last."""

    encoder: Encoder
    marks: Marks | None
    kind: str = "coherence"

    def weigh(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        texts = [prompt + ids for prompt, group in zip(prompts, continuations, strict=True) for ids in group]
        if self.marks:
            documents = [self.marks.outline(ids).sentences for ids in texts]
        else:
            documents = [self.encoder.splitter.pieces(tokens.decode(ids)) for ids in texts]
        scores = [math.inf if jumps is None else float(jumps.mean()) for jumps in self.encoder.jumps(documents)]
        return torch.tensor(scores, dtype=torch.float64).view(len(prompts), -1)
