"""Time Control's sentence encoder as a guide: it maps sentences to latents, and scores how smoothly they move."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from steerlet.data.outline import Splitter, Unit
from steerlet.errors import UserError
from steerlet.keys import digest
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm
from steerlet.lm.pretrained import weights_fingerprint
from steerlet.models import export
from steerlet.models.bridge import Dynamics
from steerlet.models.cards import encoder_card
from steerlet.models.sentence_features import SentenceReader
from steerlet.models.standardised import Standardised

MIN_SENTENCES = 3


@dataclass(frozen=True)
class EncoderSpec:
    """What an encoder is, as steerlet.json holds it."""

    lm: str
    fingerprint: dict[str, str]
    objective: str
    width: int
    hidden_size: int
    latent_size: int
    unit: Unit
    language: str
    max_tokens: int


class EncoderNetwork(nn.Module):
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


class Encoder(export.Exported):
    kind = "bridge_encoder"

    def __init__(
        self, network: EncoderNetwork, dynamics: Dynamics, spec: EncoderSpec, lm: FrozenLM | None = None, **loading: Any
    ) -> None:
        self.network, self.dynamics, self.spec = network.eval().requires_grad_(False), dynamics, spec
        self.splitter = Splitter(spec.unit, spec.language)
        self._lm, self._loading = lm, loading

    @cached_property
    def reader(self) -> SentenceReader:
        """Its LM is loaded only when a sentence has to be read."""
        lm = self._lm or load_lm(self.lm_name, **self._loading)
        if lm.fingerprint != self.spec.fingerprint:
            raise UserError(
                f"this encoder reads the states of {self.spec.lm} as it was in training ({self.spec.fingerprint}), but "
                f"that name now holds another model ({lm.fingerprint}). Put the first one back, or train a new encoder."
            )
        return SentenceReader(lm, self.splitter, self.spec.max_tokens)

    @property
    def fingerprint(self) -> str:
        return digest([weights_fingerprint(self.network.state_dict().values()), self.spec.fingerprint])

    def latents(self, features: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return self.network(features.cpu())

    def encode(self, sentences: list[str]) -> Tensor:
        """Latents [sentences, d], on the CPU."""
        return self.latents(self.reader.features(sentences)) if sentences else torch.zeros(0, self.spec.latent_size)

    def jumps(self, documents: Sequence[list[str]]) -> list[Tensor | None]:
        """Each transition's share of the coherence score, which is their mean. A short document has none."""
        scored = [sentences if len(sentences) >= MIN_SENTENCES else [] for sentences in documents]
        paths = self.encode([sentence for sentences in scored for sentence in sentences]).split(list(map(len, scored)))
        return [self.dynamics.jumps(path) if len(path) else None for path in paths]

    def save(self, folder: Path, training: dict[str, Any]) -> None:
        manifest = {"kind": self.kind, self.kind: asdict(self.spec), "training": training}
        weights = nn.ModuleDict({"network": self.network, "dynamics": self.dynamics}).state_dict()
        export.write_export(folder, manifest, weights, encoder_card(manifest), {})

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any], **loading: Any) -> Self:
        spec = cls.read_spec(EncoderSpec, folder, manifest)
        try:
            with torch.random.fork_rng([]):  # Loading must not move the draws of whoever loads.
                network = EncoderNetwork(spec.width, spec.hidden_size, spec.latent_size)
            dynamics = Dynamics(spec.latent_size)
        except (TypeError, RuntimeError) as error:
            raise export.damaged(folder / export.MANIFEST, error) from error
        export.load_weights(folder, nn.ModuleDict({"network": network, "dynamics": dynamics}))
        encoder = cls(network, dynamics, spec, **loading)
        encoder.manifest = manifest
        return encoder
