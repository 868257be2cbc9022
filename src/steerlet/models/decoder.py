"""Time Control's decoder as a guide: a fine-tuned LM, what it is given beside its tokens, and its encoder."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from steerlet.data.outline import Splitter, Unit
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm
from steerlet.models import export
from steerlet.models.bridge import Dynamics
from steerlet.models.cards import decoder_card
from steerlet.models.conditioning import Conditioning, Kind
from steerlet.models.encoder import Encoder
from steerlet.models.lm_export import write_lm_export
from steerlet.models.marks import Marks
from steerlet.models.training_paths import TrainingPaths

_PLAN = "plan.safetensors"
_ENCODER = "encoder"


@dataclass(frozen=True)
class DecoderSpec:
    """What a decoder is, as steerlet.json holds it. The first of `sections` is the one that documents open with."""

    lm: str
    fingerprint: dict[str, str]
    conditioning: Kind
    latent_size: int
    sections: list[str]
    unit: Unit
    language: str
    keep_share: float
    max_tokens: int
    sentence_tokens: float


def write_decoder(
    folder: Path,
    model: Any,
    marks: Marks,
    parts: dict[str, nn.Module],
    encoder: Encoder | None,
    spec: DecoderSpec,
    training: dict[str, Any],
) -> None:
    """`parts` are the decoder's `conditioning` and `dynamics`, and with an encoder its `paths`."""
    if encoder:
        encoder.save(folder / _ENCODER, encoder.manifest.get("training", {}))
    export.save_weights(folder / _PLAN, nn.ModuleDict(parts).state_dict())
    manifest = {"kind": Decoder.kind, Decoder.kind: asdict(spec), "training": training}
    write_lm_export(folder, model, marks.tokens.tokenizer, manifest, decoder_card(manifest))


class Decoder(export.Exported):
    kind = "bridge_decoder"

    def __init__(self, lm: FrozenLM, spec: DecoderSpec, encoder: Encoder | None) -> None:
        self.lm, self.spec, self.encoder = lm, spec, encoder
        self.marks, self.splitter = Marks(lm.tokens, spec.sections), Splitter(spec.unit, spec.language)
        width = lm.model.get_input_embeddings().weight.shape[1]
        with torch.random.fork_rng([]):
            self.conditioning = Conditioning(spec.conditioning, self.marks, spec.latent_size, width)
        self.conditioning.requires_grad_(False).to(lm.device)
        self.dynamics, self.paths = Dynamics(spec.latent_size), TrainingPaths(spec.latent_size)

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any], **loading: Any) -> Self:
        spec = cls.read_spec(DecoderSpec, folder, manifest)
        encoder = None
        if spec.conditioning == "bridge":
            own = export.read_manifest(folder / _ENCODER)
            encoder = Encoder.load(folder / _ENCODER, own, **{**loading, "precision": None})
        decoder = cls(load_lm(folder, **loading), spec, encoder)
        parts = nn.ModuleDict({"conditioning": decoder.conditioning, "dynamics": decoder.dynamics})
        parts.update({"paths": decoder.paths} if encoder else {})
        export.load_weights(folder, parts, _PLAN)
        return decoder
