"""Time Control's decoder as a guide: a fine-tuned LM, what it is given beside its tokens, and its encoder."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import nn

from steerlet.data.documents import Document
from steerlet.data.outline import Splitter, Unit
from steerlet.evaluation.report import Report
from steerlet.evaluation.request import Request
from steerlet.exports import export
from steerlet.exports.cards import card, quoted
from steerlet.exports.export import write_lm_export
from steerlet.guide_base.saved import Guide, Spec, load_as
from steerlet.guide_base.score import Score
from steerlet.guides.time_control.bridge import Dynamics
from steerlet.guides.time_control.conditioning import Conditioning, Kind
from steerlet.guides.time_control.encoder import Encoder
from steerlet.guides.time_control.marks import Marks
from steerlet.guides.time_control.training_paths import TrainingPaths
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm

_PLAN = "plan.safetensors"
_ENCODER = "encoder"

G = TypeVar("G", bound=Guide)


@dataclass(frozen=True)
class DecoderSpec(Spec):
    """What a decoder is, as steerlet.json holds it. The first of `sections` is the one that documents open with."""

    conditioning: Kind
    latent_size: int
    sections: list[str]
    unit: Unit
    language: str
    keep_share: float
    max_tokens: int
    sentence_tokens: float
    has_outlines: bool = False


def _card(manifest: dict[str, Any]) -> str:
    spec = manifest["bridge_decoder"]
    about = (
        "An LM fine-tuned to write whole documents. Where it is given latents, its loss compares with no other LM's."
    )
    facts = {"Conditioning": spec["conditioning"], "Sections": ", ".join(map(quoted, spec["sections"]))}
    return card(manifest, "A Time Control decoder", about, facts, ["generate --plan THIS_FOLDER"])


def write_decoder(
    folder: Path,
    model: Any,
    marks: Marks,
    parts: dict[str, nn.Module],
    encoder: Encoder | None,
    spec: DecoderSpec,
    training: dict[str, Any],
) -> None:
    """Write a decoder's export. `parts` are its `conditioning` and `dynamics`, and any `paths` and `outlines`."""
    if encoder:
        encoder.save(folder / _ENCODER, encoder.manifest.get("training", {}))
    export.save_weights(folder / _PLAN, nn.ModuleDict(parts).state_dict())
    manifest = {"kind": Decoder.kind, Decoder.kind: asdict(spec), "training": training}
    write_lm_export(folder, model, marks.tokens.tokenizer, manifest, _card(manifest))


class Decoder(Guide):
    """A trained decoder. `Planner` makes a guide of it, with a call's options."""

    kind = "bridge_decoder"
    title = "a decoder"
    flag = "--plan"
    spec_type = DecoderSpec

    def __init__(self, lm: FrozenLM, spec: DecoderSpec, encoder: Encoder | None) -> None:
        self.lm = lm
        self.spec = spec
        self.encoder = encoder
        self.marks = Marks(lm.tokens, spec.sections)
        self.splitter = Splitter(spec.unit, spec.language)
        width = lm.model.get_input_embeddings().weight.shape[1]
        with torch.random.fork_rng([]):  # Loading must not move the draws of whoever loads.
            self.conditioning = Conditioning(spec.conditioning, self.marks, spec.latent_size, width)
        self.network = self.conditioning.requires_grad_(False).to(lm.device)
        self.dynamics = Dynamics(spec.latent_size)
        self.paths = TrainingPaths(spec.latent_size)
        self.outlines = TrainingPaths(1) if spec.has_outlines else None

    @property
    def _parts(self) -> dict[str, nn.Module]:
        """What an export holds beside the LM and the encoder."""
        parts: dict[str, nn.Module] = {"conditioning": self.conditioning, "dynamics": self.dynamics}
        if self.encoder:
            parts["paths"] = self.paths
        if self.outlines:
            parts["outlines"] = self.outlines
        return parts

    def serves_as(self, kind: type[G]) -> G | None:
        """Where an encoder is wanted, a decoder gives its own."""
        if isinstance(self, kind):
            return self
        return self.encoder.serves_as(kind) if self.encoder else None

    def score_documents(self, documents: Sequence[Document]) -> Iterator[Score]:
        return load_as(self, Encoder).score_documents(documents)

    def evaluate(self, request: Request) -> Report:
        from steerlet.guides.time_control.structure import evaluate_decoders  # That imports this module.

        return evaluate_decoders(self, request)

    def arms(self, request: Request) -> dict[str, dict[str, Any]]:
        """The one way of using it that `evaluate` judges. It writes the text itself, and so takes no LM."""
        return {self.name: {"guides": self}}

    def save(self, folder: str | os.PathLike[str], training: dict[str, Any] | None = None) -> None:
        write_decoder(Path(folder), self.lm.model, self.marks, self._parts, self.encoder, self.spec, training or {})

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any], lm: FrozenLM | None = None, **loading: Any) -> Self:
        spec = cls.read_spec(folder, manifest)
        encoder = None
        if spec.conditioning == "bridge":
            encoder_loading = dict(loading, precision=None)  # The precision that was asked for is the decoder's.
            encoder = load_as(folder / _ENCODER, Encoder, lm=lm, **encoder_loading)
        decoder = cls(load_lm(folder, **loading), spec, encoder)
        export.load_weights(folder, nn.ModuleDict(decoder._parts), _PLAN)
        return decoder
