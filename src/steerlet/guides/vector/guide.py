"""The vector guide: h ← h + β v after one layer, at every position (Turner et al., 2023; Rimsky et al., 2024)."""

from contextlib import AbstractContextManager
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
from steerlet.guides.vector.probe import probe_judge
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


def _frozen_copy(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values.detach().float().clone(), requires_grad=False)


class Directions(nn.Module):
    """The weights of a vector guide, which are frozen.

    Attributes:
        vectors: [directions, 2, width]: what weight 1 adds, and what weight −1 adds.
        means: The same for the difference of means, untrained.
        probes: [directions, width + 1]: the weights and the bias of a linear judge of each direction.
    """

    def __init__(self, vectors: Tensor, means: Tensor, probes: Tensor) -> None:
        super().__init__()
        self.vectors = _frozen_copy(vectors)
        self.means = _frozen_copy(means)
        self.probes = _frozen_copy(probes)


class Vector(LinearGuide):
    """A trained steering vector. One with labels steers only once `toward` has chosen among them."""

    kind = "vector"
    title = "a steering vector"
    spec_type = VectorSpec
    #: The label that `toward` chose
    label: str | None = None

    @classmethod
    def build(cls, spec: VectorSpec) -> Directions:  # type: ignore[override]
        directions = len(spec.layers)
        zero_vectors = torch.zeros(directions, 2, spec.width)
        return Directions(zero_vectors, zero_vectors, torch.zeros(directions, spec.width + 1))

    @property
    def instruction(self) -> str | None:
        """The instruction that it learned from, if any, and if this is the machine or the run's folder that has it."""
        instruction = self.spec.instruction
        if instruction and private.is_reference(instruction):
            return None
        return instruction

    def _twin(self, network: Directions, spec: VectorSpec) -> Self:
        """A guide with this one's manifest."""
        twin = type(self)(network, spec)
        twin.manifest = self.manifest
        return twin

    def _along(self, direction: int, weight: float) -> Self:
        """The guide with no labels whose weight 1 is that direction's `weight`."""
        vectors = self.network.vectors[direction]  # [2, width]: for a positive weight, then for a negative one
        means = self.network.means[direction]
        probe = self.network.probes[direction]
        if weight < 0:
            vectors = vectors.flip(0)
            means = means.flip(0)
            probe = -probe
        network = Directions(abs(weight) * vectors[None], abs(weight) * means[None], probe[None])
        spec = replace(self.spec, layers=[self.spec.layers[direction]], labels=[], poles=[], numbered=None)
        return self._twin(network, spec)

    def _require_no_labels(self) -> None:
        if self.spec.labels:
            raise UserError(f"name a label, as in DIR:LABEL. This vector's labels are: {', '.join(self.spec.labels)}.")

    def toward(self, label: str | None) -> Self:
        """The guide whose weight 1 steers toward that label. It has no labels itself."""
        spec = self.spec
        if label is None:
            self._require_no_labels()
            return self
        if not spec.labels:
            raise UserError(f"this vector has no labels, so it takes no {label!r}. Give it as DIR or DIR:WEIGHT.")
        index = label_index(label, spec.labels, spec.numbered, "vector")
        direction, sign = spec.poles[index]
        twin = self._along(direction, sign)
        twin.label = spec.labels[index]
        return twin

    def times(self, weight: float) -> Self:
        """The guide whose weight 1 is this one's `weight`. Each sign has a vector of its own."""
        self._require_no_labels()
        return self._along(0, weight)

    def untrained(self) -> Self:
        """The difference of means that it started from, at the same layer and within the same budget of damage."""
        network = Directions(self.network.means, self.network.means, self.network.probes)
        return self._twin(network, self.spec)

    @property
    def fingerprint(self) -> Any:
        return [weights_fingerprint([self.network.vectors]), self.spec.layers]

    def attach(self, lm: FrozenLM, options: Options) -> None:
        super().attach(lm, options)
        self._require_no_labels()

    def vectors(self, batch: Batch | None = None) -> Vectors:
        """What weight 1 adds. A guide with no labels has one direction."""
        return {self.spec.layers[0]: self.network.vectors[0, 0]}

    def changes(self, activations: Activations) -> Changes:
        layer = self.spec.layers[0]
        return activations.adding_after(layer, self.vectors()[layer])

    def hook(self, model: Any) -> AbstractContextManager[Any]:
        return adding(model, self.vectors())

    def _aim(self, label: str, weight: float) -> Aim:
        """One target of `evaluate`. If the vector has no labels, `label` is only the judge's name for what it does."""
        has_labels = bool(self.spec.labels)
        aimed = self.toward(label if has_labels else None).times(weight)
        is_away = has_labels and weight < 0
        judge = partial(probe_judge, aimed.network.probes[0], self.spec.probe_layer, self.spec.chat)
        baselines = {"difference of means": aimed.untrained()}
        return Aim(aimed, label, is_away, judge, self.instruction, baselines)

    def evaluate(self, request: Request) -> Report:
        if not self.spec.labels:
            require_a_target(request)
        targets = targets_of(self.spec.labels, request.targets)
        if not targets:
            targets = [("", 1.0)]
        aims = [self._aim(label, weight) for label, weight in targets]
        report = sweep(self, aims, request)

        rows = self.manifest.get("training", {}).get("layers")
        if not rows:
            return report
        note = "From training: the difference of means at equal KL, on validation prompts, by the guide's own probe."
        formats = {"direction": "", "layer": "d", "kl": ".3f", "effect": ".2f"}
        plot = Plot("Effect over layers", over_layers(rows), note)
        table = Table("Layers", rows, formats, note, is_detail=True)
        return replace(report, parts=[*report.parts, plot, table])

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
        if self.label:
            return f"{source}, toward {quoted(self.label)}"
        return source

    def card(self, manifest: dict[str, Any]) -> str:
        spec = manifest["vector"]
        about = (
            "A vector that is added to an LM's residual stream, at the cost of plain sampling. Weight 1 is the "
            "strongest setting within a budget of damage, and a negative weight steers away. `effect` below is by "
            "the guide's own probe, which is no outside judge."
        )
        name = "THIS_FOLDER"
        facts = {}
        if spec["labels"]:
            name += ":LABEL"
            facts["Labels"] = ", ".join(map(quoted, spec["labels"]))
        if spec["instruction"]:
            facts["Learned from"] = "an instruction, which is not part of this folder"
        facts["After layer"] = ", ".join(map(str, spec["layers"]))
        uses = [generating(f"--guide {name}"), "evaluate THIS_FOLDER"]
        return card(manifest, "A steering vector", about, facts, uses)
