"""A voice's score: how far its log-ratio on a text lies from the LM's typical text, toward the writer's."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from steerlet.data.documents import Document
from steerlet.errors import UserError
from steerlet.evaluation.baselines import NO_CLICHES
from steerlet.evaluation.report import Report
from steerlet.evaluation.request import Request
from steerlet.evaluation.sweep import aims_of, sweep
from steerlet.guide_base.linear import LinearGuide
from steerlet.guide_base.saved import trained_on
from steerlet.guide_base.score import EMPTY, Score
from steerlet.guides.voice.prose import prose_of
from steerlet.guides.voice.words import spelled_words
from steerlet.lm.frozen import FrozenLM
from steerlet.tokenization.tokens import Ids

_WORDS_AGAINST = 10


class Likeness(LinearGuide):
    """Its spec has `poles`: its mean log-ratio on held-out replies of the LM, and on the writer's held-out texts."""

    _loading: dict[str, Any]

    def log_ratios(self, lm: FrozenLM, ids: Ids) -> list[float]:
        """log p(steered) − log p(plain), for each token of a text."""
        raise NotImplementedError

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any], **loading: Any) -> Self:
        guide = super().load(folder, manifest, **loading)
        guide._loading = loading
        return guide

    @cached_property
    def _reader(self) -> FrozenLM:
        """Only scoring needs it."""
        return trained_on(self.spec, self.manifest, **getattr(self, "_loading", {}))

    def score_with(self, lm: FrozenLM, text: str) -> Score:
        of_the_lm, of_the_writer = self.spec.poles
        if not of_the_writer > of_the_lm:
            raise UserError("this voice was never validated, so its score has no scale. Train a new one.")
        ids = lm.tokens.continuations([text.strip()])[0]
        if not ids:
            return EMPTY
        ratios = self.log_ratios(lm, ids)

        by_word: dict[str, float] = defaultdict(float)
        for word, place in spelled_words(lm.tokens, ids):
            by_word[word.casefold()] += sum(ratios[place])
        worst = sorted(by_word.items(), key=lambda pair: pair[1])[:_WORDS_AGAINST]
        against = [(word, nats) for word, nats in worst if nats < 0]

        mean = sum(ratios) / len(ratios)
        return Score((mean - of_the_lm) / (of_the_writer - of_the_lm), against=against)

    def sound_alike(self, lm: FrozenLM, texts: list[str]) -> list[bool]:
        """Whether each is nearer to the writer than to the LM."""
        scores = [self.score_with(lm, text).score for text in texts]
        return [isinstance(score, float) and score > 0.5 for score in scores]

    def evaluate(self, request: Request) -> Report:
        aims = []
        for aim in aims_of(self, request):
            instruction = None if aim.label else NO_CLICHES
            aims.append(replace(aim, own_judge=lambda lm: partial(self.sound_alike, lm), instruction=instruction))
        return sweep(self, aims, request)

    def score_documents(self, documents: Sequence[Document]) -> list[Score]:
        """Of what training would read: a conversation's last message, or a text's prose."""
        scores = []
        for document in documents:
            text = document.turns[-1]["content"] if document.turns else prose_of(document.text).text
            scores.append(self.score_with(self._reader, text))
        return scores
