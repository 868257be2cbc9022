"""An encoder as a guide that prefers smooth texts."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from steerlet.console import Once
from steerlet.generation.contract import Preferences
from steerlet.generation.generator import Sample
from steerlet.generation.prompts import Prompt
from steerlet.guides.time_control.encoder import Encoder
from steerlet.guides.time_control.marks import Marks
from steerlet.tokenization.tokens import Ids, Tokens


@dataclass(frozen=True)
class Coherence:
    """Scores texts by an encoder's coherence. Lower is smoother, so its weight is negative.

    Where a decoder writes the texts, its `marks` say where their sentences end.
    """

    encoder: Encoder
    marks: Marks | None
    tell: Once = field(default_factory=Once)
    name = "coherence"
    preferences = Preferences(candidates=10)

    @property
    def fingerprint(self) -> str:
        return self.encoder.fingerprint

    def _sentences(self, tokens: Tokens, ids: Ids) -> list[str]:
        if self.marks:
            return self.marks.outline(ids).sentences
        return self.encoder.splitter.pieces(tokens.decode(ids))

    def weigh(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        """The score of each prompt with each of its continuations. It is +inf where they have too few sentences."""
        documents = []
        for prompt, group in zip(prompts, continuations, strict=True):
            documents += [self._sentences(tokens, prompt + ids) for ids in group]
        scores = [math.inf if jumps is None else float(jumps.mean()) for jumps in self.encoder.jumps(documents)]
        return torch.tensor(scores, dtype=torch.float64).view(len(prompts), -1)

    def finish(self, sample: Sample, prompt: Prompt) -> Sample:
        if self.name not in sample.scores:
            self.tell("No candidate had three sentences, so coherence could not choose. Raise --max_new_tokens.")
        return sample
