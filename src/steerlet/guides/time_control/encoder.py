"""Time Control's sentence encoder as a guide: it maps sentences to latents, and scores how smoothly they move."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from steerlet.data.documents import Document
from steerlet.data.outline import Splitter, Unit
from steerlet.evaluation.report import Report
from steerlet.evaluation.request import Request
from steerlet.exports.cards import SCORE_COMMAND, card
from steerlet.exports.export import write_export
from steerlet.guide_base.saved import Guide, Spec, trained_on
from steerlet.guide_base.score import Jump, Score
from steerlet.guides.standardised import Standardised
from steerlet.guides.time_control.bridge import Dynamics
from steerlet.guides.time_control.sentence_features import SentenceReader
from steerlet.keys import digest
from steerlet.lm.loading import Model
from steerlet.models.pretrained import weights_fingerprint

MIN_SENTENCES = 3  # Two ends and a middle
# A transition is a jump when it is this many times a typical one.
_JUMP = 2.0


@dataclass(frozen=True)
class EncoderSpec(Spec):
    """What an encoder is, as steerlet.json holds it."""

    objective: str
    width: int
    hidden_size: int
    latent_size: int
    unit: Unit
    language: str
    max_tokens: int


class EncoderNetwork(nn.Module):
    """The MLP from a sentence's pooled features [..., width] to its latent z [..., d] (Wang et al., 2022)."""

    def __init__(self, width: int, hidden_size: int, latent_size: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.standardised = Standardised(width)
        self.body = nn.Sequential(
            nn.Dropout(dropout),
            nn.Linear(width, hidden_size),
            nn.GELU(),
            nn.Linear(hidden_size, hidden_size),
            nn.GELU(),
        )
        self.out = nn.Linear(hidden_size, latent_size)

    def hidden(self, features: Tensor) -> Tensor:
        return self.body(self.standardised(features))

    def forward(self, features: Tensor) -> Tensor:
        return self.out(self.hidden(features))


class Encoder(Guide):
    """A trained sentence encoder, with the dynamics of its training documents. Its MLP stays on the CPU."""

    kind = "bridge_encoder"
    title = "a bridge encoder"
    flag = "--coherence"
    spec_type = EncoderSpec

    def __init__(
        self, network: EncoderNetwork, dynamics: Dynamics, spec: EncoderSpec, lm: Model | None = None, **loading: Any
    ) -> None:
        self.network = network.eval().requires_grad_(False)
        self.dynamics = dynamics
        self.spec = spec
        self.splitter = Splitter(spec.unit, spec.language)
        self._lm = lm
        self._loading = loading

    @cached_property
    def reader(self) -> SentenceReader:
        """What gives sentences their features. Its LM is loaded only when a sentence has to be read."""
        lm = trained_on(self.spec, self.manifest, self._lm, **self._loading)
        return SentenceReader(lm, self.splitter, self.spec.max_tokens)

    @property
    def fingerprint(self) -> str:
        return digest([weights_fingerprint(self.network.state_dict().values()), self.spec.fingerprint])

    def latents(self, features: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return self.network(features.cpu())

    def encode(self, sentences: list[str]) -> Tensor:
        """Latents [sentences, d], on the CPU."""
        if not sentences:
            return torch.zeros(0, self.spec.latent_size)
        return self.latents(self.reader.features(sentences))

    def jumps(self, documents: Sequence[list[str]]) -> list[Tensor | None]:
        """For each document, each transition's share of the coherence score, which is their mean. None if too short."""
        all_sentences = []
        lengths = []
        for sentences in documents:
            if len(sentences) < MIN_SENTENCES:
                sentences = []
            all_sentences += sentences
            lengths.append(len(sentences))
        paths = self.encode(all_sentences).split(lengths)
        return [self.dynamics.jumps(path) if len(path) else None for path in paths]

    def score_documents(self, documents: Sequence[Document]) -> Iterator[Score]:
        """Each document's coherence score, with its jumps from the largest down."""
        split_documents = [self.splitter(document).sentences for document in documents]
        for sentences, transitions in zip(split_documents, self.jumps(split_documents), strict=True):
            if transitions is None:
                reason = f"coherence needs {MIN_SENTENCES} {self.spec.unit}s, and the text has {len(sentences)}"
                yield Score(None, reason)
                continue
            sizes = transitions.tolist()
            jumps = []
            for t, size in enumerate(sizes):
                if size >= _JUMP:
                    jumps.append(Jump(t + 1, size, sentences[t], sentences[t + 1]))
            jumps.sort(key=lambda jump: -jump.score)
            yield Score(float(transitions.mean()), None, sizes, jumps)

    def evaluate(self, request: Request) -> Report:
        from steerlet.guides.time_control.order import evaluate_encoders  # That imports this module.

        return evaluate_encoders(self, request)

    def card(self, manifest: dict[str, Any]) -> str:
        spec = manifest["bridge_encoder"]
        about = (
            f"It maps each {spec['unit']} to {spec['latent_size']} numbers. Its coherence score is near 1 for typical "
            "documents and higher for jumpy ones. The score is blind to reversal, and rewards repetition."
        )
        uses = [SCORE_COMMAND, "train --config bridge_decoder --model.encoder THIS_FOLDER --data.source YOUR_TEXTS"]
        return card(manifest, "A Time Control encoder", about, {"Objective": spec["objective"]}, uses)

    def save(self, folder: str | os.PathLike[str], training: dict[str, Any] | None = None) -> None:
        manifest = self.describe(training or {})
        weights = nn.ModuleDict({"network": self.network, "dynamics": self.dynamics}).state_dict()
        write_export(Path(folder), manifest, weights, self.card(manifest), {})

    @classmethod
    def build(cls, spec: EncoderSpec) -> nn.Module:  # type: ignore[override]
        with torch.random.fork_rng([]):  # Loading must not move the draws of whoever loads.
            network = EncoderNetwork(spec.width, spec.hidden_size, spec.latent_size)
        return nn.ModuleDict({"network": network, "dynamics": Dynamics(spec.latent_size)})

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any], **loading: Any) -> Self:
        spec = cls.read_spec(folder, manifest)
        parts = cls.read_network(folder, spec)
        return cls(parts["network"], parts["dynamics"], spec, **loading)
