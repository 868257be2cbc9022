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
    """Lower is smoother, so its weight is negative. With a decoder's `marks`, they say where sentences end."""

    encoder: Encoder
    marks: Marks | None
    tell: Once = field(default_factory=Once)
    name = "coherence"
    preferences = Preferences(candidates=10)

    @property
    def fingerprint(self) -> str:
        return self.encoder.fingerprint

    def weigh(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        texts = [prompt + ids for prompt, group in zip(prompts, continuations, strict=True) for ids in group]
        if self.marks:
            documents = [self.marks.outline(ids).sentences for ids in texts]
        else:
            documents = [self.encoder.splitter.pieces(tokens.decode(ids)) for ids in texts]
        scores = [math.inf if jumps is None else float(jumps.mean()) for jumps in self.encoder.jumps(documents)]
        return torch.tensor(scores, dtype=torch.float64).view(len(prompts), -1)

    def finish(self, sample: Sample, prompt: Prompt) -> Sample:
        if self.name not in sample.scores:
            self.tell("No candidate had three sentences, so coherence could not choose. Raise --max_new_tokens.")
        return sample
