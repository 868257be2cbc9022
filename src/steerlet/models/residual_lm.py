"""RALM, the energy paper's locally normalised baseline: a second LM whose logits are added to the frozen LM's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm
from steerlet.models import export


@dataclass(frozen=True)
class ResidualSpec:
    """The frozen LM that it was trained beside."""

    lm: str
    fingerprint: dict[str, str]


class ResidualLM(export.Exported):
    kind = "residual_lm"

    def __init__(self, second: FrozenLM, spec: ResidualSpec) -> None:
        self.second, self.spec = second, spec

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any], **loading: Any) -> Self:
        spec = cls.read_spec(ResidualSpec, folder, manifest)
        return cls(load_lm(folder, **loading), spec)
