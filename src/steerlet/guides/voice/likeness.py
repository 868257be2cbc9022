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
from steerlet.tokenization.tokens import Ids, Tokens

_WORDS_AGAINST = 10
#: A score above this is nearer to the writer's 1 than to the LM's 0.
_HALFWAY = 0.5


def _words_against(tokens: Tokens, ids: Ids, log_ratios: list[float]) -> list[tuple[str, float]]:
    """The words of a text that the voice lowers the most, each with its log-ratio summed over all its uses."""
    by_word: dict[str, float] = defaultdict(float)
    for word, places in spelled_words(tokens, ids):
        by_word[word.casefold()] += sum(log_ratios[places])
    lowest = sorted(by_word, key=lambda word: by_word[word])[:_WORDS_AGAINST]
    return [(word, by_word[word]) for word in lowest if by_word[word] < 0]


class Likeness(LinearGuide):
    """A guide that also scores how much a text is like a writer's, from 0 for the LM's own text to 1 for theirs.

    Its spec has `poles`: its mean log-ratio on held-out replies of the LM, and on the writer's held-out texts.
    """

    #: The keywords that it was loaded with, which its LM is then loaded with too
    _loading: dict[str, Any]

    def log_ratios(self, lm: FrozenLM, ids: Ids) -> list[float]:
        """log q − log p for each token of a text, where q is the guided LM and p the plain one."""
        raise NotImplementedError

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any], **loading: Any) -> Self:
        guide = super().load(folder, manifest, **loading)
        guide._loading = loading
        return guide

    @cached_property
    def _reader(self) -> FrozenLM:
        """The LM that the voice was trained on. Only scoring needs it."""
        return trained_on(self.spec, self.manifest, **getattr(self, "_loading", {}))

    def score_with(self, lm: FrozenLM, text: str) -> Score:
        """A text's score: (its mean log-ratio − the LM's pole) / (the writer's pole − the LM's pole)."""
        lm_pole, writer_pole = self.spec.poles
        if not writer_pole > lm_pole:
            raise UserError("this voice was never validated, so its score has no scale. Train a new one.")
        ids = lm.tokens.continuations([text.strip()])[0]
        if not ids:
            return EMPTY
        log_ratios = self.log_ratios(lm, ids)
        mean = sum(log_ratios) / len(log_ratios)
        score = (mean - lm_pole) / (writer_pole - lm_pole)
        return Score(score, against=_words_against(lm.tokens, ids, log_ratios))

    def sound_alike(self, lm: FrozenLM, texts: list[str]) -> list[bool]:
        """Whether each text is nearer to the writer than to the LM. An empty one is not."""
        scores = [self.score_with(lm, text).score for text in texts]
        return [isinstance(score, float) and score > _HALFWAY for score in scores]

    def evaluate(self, request: Request) -> Report:
        """A sweep in which the voice is its own judge, and its rival is an instruction against clichés."""
        aims = []
        for aim in aims_of(self, request):
            instruction = None if aim.label else NO_CLICHES
            aims.append(replace(aim, probe_judge=lambda lm: partial(self.sound_alike, lm), instruction=instruction))
        return sweep(self, aims, request)

    def score_documents(self, documents: Sequence[Document]) -> list[Score]:
        """The score of what training would read of each document: a conversation's last message, or a text's prose."""
        scores = []
        for document in documents:
            text = document.turns[-1]["content"] if document.turns else prose_of(document.text).text
            scores.append(self.score_with(self._reader, text))
        return scores
