"""The vector guide: h ← h + β v after one layer, at every position (Turner et al., 2023; Rimsky et al., 2024)."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from steerlet import private
from steerlet.data.labels import label_index
from steerlet.errors import UserError
from steerlet.evaluation.plots import over_layers
from steerlet.evaluation.report import Plot, Report, Table
from steerlet.evaluation.request import Request, targets_of
from steerlet.evaluation.sweep import Aim, require_a_target, sweep
from steerlet.exports.cards import card, generating, quoted
from steerlet.generation.contract import Batch
from steerlet.generation.options import Options
from steerlet.guide_base.linear import LinearGuide
from steerlet.guide_base.saved import Spec
from steerlet.guides.vector.probe import own_judge
from steerlet.lm.activations import Activations
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.low_rank import Changes
from steerlet.lm.residual import Vectors, adding
from steerlet.models.pretrained import weights_fingerprint


@dataclass(frozen=True)
class VectorSpec(Spec):
    """What a vector guide is, as steerlet.json holds it.

    Attributes:
        layers: For each direction, the layer after which it is added, counted from 0.
        labels: They are empty where it learned from pairs or from an instruction. It then has one direction.
        poles: For each label, its direction, and 1 or −1 for its end of that.
        numbered: The labels by the numbers that its corpus stored them as, which name them too.
        probe_layer: The layer whose mean states the probes read.
    """

    width: int
    layers: list[int]
    labels: list[str]
    poles: list[list[int]]
    probe_layer: int = 0
    chat: bool = False
    instruction: str | None = None
    opposite: str | None = None
    numbered: list[str] | None = None


class Directions(nn.Module):
    """All is frozen.

    Attributes:
        vectors: [directions, 2, width]: what weight 1 adds, and what weight −1 adds.
        means: The same for the difference of means, untrained.
        probes: [directions, width + 1]: the weights and the bias of a linear judge of each direction.
    """

    def __init__(self, vectors: Tensor, means: Tensor, probes: Tensor) -> None:
        super().__init__()
        parts = (nn.Parameter(part.detach().float().clone(), False) for part in (vectors, means, probes))
        self.vectors, self.means, self.probes = parts


class Vector(LinearGuide):
    kind, title, spec_type = "vector", "a steering vector", VectorSpec
    #: The one that `toward` chose
    label: str | None = None

    @classmethod
    def build(cls, spec: VectorSpec) -> Directions:
        count = len(spec.layers)
        empty = torch.zeros(count, 2, spec.width)
        return Directions(empty, empty, torch.zeros(count, spec.width + 1))

    @property
    def instruction(self) -> str | None:
        """The one that it learned from, if any, and if this is the machine or the run's folder that has it."""
        instruction = self.spec.instruction
        return None if instruction and private.is_reference(instruction) else instruction

    def _like(self, vectors: Tensor, means: Tensor, probes: Tensor, **changes: Any) -> Self:
        twin = type(self)(Directions(vectors, means, probes), replace(self.spec, **changes))
        twin.manifest = self.manifest
        return twin

    def _one(self, direction: int, weight: float) -> Self:
        own, sides = slice(direction, direction + 1), [0, 1] if weight >= 0 else [1, 0]
        vectors, means = (abs(weight) * part[own, sides] for part in (self.network.vectors, self.network.means))
        probes = self.network.probes[own] * (1 if weight >= 0 else -1)
        return self._like(vectors, means, probes, layers=self.spec.layers[own], labels=[], poles=[], numbered=None)

    def toward(self, label: str | None) -> Self:
        """The guide whose weight 1 steers toward that label. It has no labels itself."""
        spec = self.spec
        if label is None and spec.labels:
            raise UserError(f"name a label, as in DIR:LABEL. This vector's labels are: {', '.join(spec.labels)}.")
        if label is not None and not spec.labels:
            raise UserError(f"this vector has no labels, so it takes no {label!r}. Give it as DIR or DIR:WEIGHT.")
        if label is None:
            return self
        twin = self._one(*spec.poles[index := label_index(label, spec.labels, spec.numbered, "vector")])
        twin.label = spec.labels[index]
        return twin

    def times(self, weight: float) -> Self:
        """Each sign has a strength of its own."""
        return self.toward(None)._one(0, weight)

    def untrained(self) -> Self:
        """The difference of means that it started from, at the same layer and within the same budget of damage."""
        return self._like(self.network.means, self.network.means, self.network.probes)

    @property
    def fingerprint(self) -> Any:
        return [weights_fingerprint([self.network.vectors]), self.spec.layers]

    def attach(self, lm: FrozenLM, options: Options) -> None:
        super().attach(lm, options)
        self.toward(None)

    def vectors(self, batch: Batch | None = None) -> Vectors:
        return {self.spec.layers[0]: self.network.vectors[0, 0]}

    def changes(self, activations: Activations) -> Changes:
        ((index, vector),) = self.vectors().items()
        return activations.adding_after(index, vector)

    def hook(self, model: Any) -> Any:
        return adding(model, self.vectors())

    def _aim(self, label: str, weight: float) -> Aim:
        """With no labels of its own, `label` is only the judge's name for what the vector does at that weight."""
        aimed = self.toward(label if self.spec.labels else None).times(weight)
        is_away = weight < 0 and bool(self.spec.labels)
        others = {"difference of means": aimed.untrained()}
        return Aim(aimed, label, is_away, partial(own_judge, aimed), self.instruction, others)

    def evaluate(self, request: Request) -> Report:
        if not self.spec.labels:
            require_a_target(request)
        targets = targets_of(self.spec.labels, request.targets) or [("", 1.0)]
        report = sweep(self, [self._aim(label, weight) for label, weight in targets], request)
        rows = self.manifest.get("training", {}).get("layers")
        if not rows:
            return report
        note = "From training: the difference of means at equal KL, on validation prompts, by the guide's own probe."
        formats = {"direction": "", "layer": "d", "kl": ".3f", "effect": ".2f"}
        plot = Plot("Effect over layers", over_layers(rows), note)
        return replace(report, parts=[*report.parts, plot, Table("Layers", rows, formats, note, is_detail=True)])

    def arms(self, request: Request) -> dict[str, dict[str, Any]]:
        if not self.spec.labels:
            return super().arms(request)
        arms = {}
        for label, weight in targets_of(self.spec.labels, request.targets):
            arms[f"vector:{label}:{weight:g}"] = {"guides": (self, label, weight), "lm": request.lm}
        return arms

    @property
    def about(self) -> str:
        source = "an instruction" if self.spec.instruction else super().about
        return source + (f", toward {quoted(self.label)}" if self.label else "")

    def card(self, manifest: dict[str, Any]) -> str:
        spec = manifest["vector"]
        about = (
            "A vector that is added to an LM's residual stream, at the cost of plain sampling. Weight 1 is the "
            "strongest setting within a budget of damage, and a negative weight steers away. `effect` below is by "
            "the guide's own probe, which is no outside judge."
        )
        facts = {"Labels": ", ".join(map(quoted, spec["labels"]))} if spec["labels"] else {}
        if spec["instruction"]:
            facts["Learned from"] = "an instruction, which is not part of this folder"
        facts["After layer"] = ", ".join(map(str, spec["layers"]))
        name = "THIS_FOLDER" + ":LABEL" * bool(spec["labels"])
        return card(
            manifest, "A steering vector", about, facts, [generating(f"--guide {name}"), "evaluate THIS_FOLDER"]
        )
