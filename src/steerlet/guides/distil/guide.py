"""A distilled adapter. Its export is a guide, and a PEFT folder too."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from steerlet import private
from steerlet.generation.cards import card, generating, quoted
from steerlet.generation.contract import Batch, Start
from steerlet.generation.linear import LinearGuide, LowRankSteering
from steerlet.generation.saved import Spec
from steerlet.lm.activations import Activations
from steerlet.lm.decoding import DecodeState
from steerlet.lm.low_rank import Changes, Factors
from steerlet.shipping.adapter import write_adapter


@dataclass(frozen=True)
class DistilledSpec(Spec):
    """What a distilled adapter is, as steerlet.json holds it. `modules` has each map's inputs and outputs, by name."""

    modules: dict[str, list[int]]
    rank: int
    is_transposed: bool
    teachers: list[str]
    system: str | None = None
    chat: bool = False


class Adapter(nn.Module):
    """LoRA (Hu et al., 2022). It starts as no change."""

    def __init__(self, spec: DistilledSpec) -> None:
        super().__init__()
        self.names, shapes = list(spec.modules), spec.modules.values()
        self.downs = nn.ParameterList(torch.randn(inputs, spec.rank) / inputs**0.5 for inputs, _ in shapes)
        self.ups = nn.ParameterList(torch.zeros(outputs, spec.rank) for _, outputs in shapes)

    @property
    def changes(self) -> Changes:
        return dict(zip(self.names, map(Factors, self.downs, self.ups), strict=True))


class Distilled(LinearGuide):
    kind, title, spec_type = "distil", "a distilled adapter", DistilledSpec

    @classmethod
    def build(cls, spec: DistilledSpec) -> Adapter:
        with torch.random.fork_rng([]):
            return Adapter(spec)

    def times(self, weight: float) -> Self:
        network = self.build(self.spec).requires_grad_(False)
        network.load_state_dict(dict(self.network.named_parameters()))  # Under FSDP, `state_dict` would shard them.
        for up in network.ups:
            up *= weight
        twin = type(self)(network, self.spec)
        twin.manifest = self.manifest
        return twin

    def steer(self, batch: Batch, start: Start) -> DecodeState:
        return LowRankSteering(self.network.changes).steer(batch, start)

    def hook(self, model: Any) -> Any:
        return LowRankSteering(self.network.changes).hook(model)

    def changes(self, activations: Activations) -> Changes:
        return self.network.changes

    def _taught_by(self) -> str:
        return ", ".join([*map(quoted, self.spec.teachers), *["a system prompt"] * bool(self.spec.system)])

    @staticmethod
    def _ban(training: dict[str, Any]) -> str:
        found = training.get("test") or training.get("validation") or {}
        if "banned" not in found:
            return ""
        return (
            f"The ban is likely, not certain: {found['banned']:.1%} of its replies to {found['rows']:.0f} held-out "
            f"prompts broke it, and {found['banned_plain']:.1%} of the plain LM's."
        )

    @property
    def about(self) -> str:
        return f"{self._taught_by()}. {self._ban(self.manifest.get('training', {}))}".strip()

    def save(self, folder: str | os.PathLike[str], training: dict[str, Any] | None = None) -> None:
        base = private.withheld(self.spec.lm, Path(folder))
        write_adapter(Path(folder), self.network.changes, base, self.spec.is_transposed)
        super().save(folder, training)

    def card(self, manifest: dict[str, Any]) -> str:
        about = (
            "A LoRA adapter that was taught to write as its LM does under the guides below, at the cost of plain "
            f"sampling. This folder is also one that PEFT loads. {self._ban(manifest['training'])}"
        )
        uses = [generating("--guide THIS_FOLDER"), "merge --guide THIS_FOLDER --format gguf --out steered.gguf"]
        facts = {"Taught by": self._taught_by(), "Rank": self.spec.rank}
        return card(manifest, "A distilled adapter", about.strip(), facts, uses)
