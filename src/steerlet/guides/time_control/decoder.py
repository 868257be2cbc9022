"""Time Control's decoder as a guide: a fine-tuned LM, what it is given beside its tokens, and its encoder."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from steerlet.data.documents import Document
from steerlet.data.outline import Splitter, Unit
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
    """`parts` are the decoder's `conditioning` and `dynamics`, and any `paths` and `outlines`."""
    if encoder:
        encoder.save(folder / _ENCODER, encoder.manifest.get("training", {}))
    export.save_weights(folder / _PLAN, nn.ModuleDict(parts).state_dict())
    manifest = {"kind": Decoder.kind, Decoder.kind: asdict(spec), "training": training}
    write_lm_export(folder, model, marks.tokens.tokenizer, manifest, _card(manifest))


class Decoder(Guide):
    """It becomes a guide once it is given a call's options: see planner.py."""

    kind, title, flag, spec_type = "bridge_decoder", "a decoder", "--plan", DecoderSpec

    def __init__(self, lm: FrozenLM, spec: DecoderSpec, encoder: Encoder | None) -> None:
        self.lm, self.spec, self.encoder = lm, spec, encoder
        self.marks, self.splitter = Marks(lm.tokens, spec.sections), Splitter(spec.unit, spec.language)
        width = lm.model.get_input_embeddings().weight.shape[1]
        with torch.random.fork_rng([]):
            self.conditioning = Conditioning(spec.conditioning, self.marks, spec.latent_size, width)
        self.network = self.conditioning.requires_grad_(False).to(lm.device)
        self.dynamics, self.paths = Dynamics(spec.latent_size), TrainingPaths(spec.latent_size)
        self.outlines = TrainingPaths(1) if spec.has_outlines else None

    @property
    def _parts(self) -> dict[str, nn.Module]:
        return {
            "conditioning": self.conditioning,
            "dynamics": self.dynamics,
            **({"paths": self.paths} if self.encoder else {}),
            **({"outlines": self.outlines} if self.outlines else {}),
        }

    def serves_as(self, kind: Any) -> Any:
        return super().serves_as(kind) or (self.encoder and self.encoder.serves_as(kind))

    def score_documents(self, documents: Sequence[Document]) -> Iterator[Score]:
        return load_as(self, Encoder).score_documents(documents)

    def evaluate(self, request: Any) -> Any:
        from steerlet.guides.time_control.structure import evaluate_decoders  # That imports this module.

        return evaluate_decoders(self, request)

    def arms(self, request: Any) -> dict[str, dict[str, Any]]:
        """It writes the text itself, and so takes no LM."""
        return {self.name: {"guides": self}}

    def save(self, folder: Any, training: dict[str, Any] | None = None) -> None:
        write_decoder(Path(folder), self.lm.model, self.marks, self._parts, self.encoder, self.spec, training or {})

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any], lm: FrozenLM | None = None, **loading: Any) -> Self:
        spec, encoder = cls.read_spec(folder, manifest), None
        if spec.conditioning == "bridge":
            encoder = load_as(folder / _ENCODER, Encoder, **{**loading, "precision": None}, lm=lm)
        decoder = cls(load_lm(folder, **loading), spec, encoder)
        export.load_weights(folder, nn.ModuleDict(decoder._parts), _PLAN)
        return decoder
