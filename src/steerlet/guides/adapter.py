"""An adapter: a LoRA on the maps that write to the residual stream. Its export is a guide, and a PEFT folder too.

With s = log q − log p as the residual energy of an adapted LM q over the plain LM p, the joint model p · exp s is q
itself. So an adapter needs no candidates, and every engine loads all of it.
"""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from steerlet import private
from steerlet.errors import UserError
from steerlet.evaluation.report import Report
from steerlet.evaluation.request import Request
from steerlet.evaluation.sweep import aims_of, sweep
from steerlet.exports.cards import card, generating, quoted
from steerlet.exports.export import damaged
from steerlet.exports.peft_folder import read_adapter, write_adapter
from steerlet.generation.contract import Batch, Start
from steerlet.generation.options import Options
from steerlet.guide_base.linear import LinearGuide, LowRankSteering
from steerlet.guide_base.saved import Spec
from steerlet.lm.activations import Activations
from steerlet.lm.decoding import DecodeState
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.low_rank import Changes, named_for
from steerlet.models.devices import pick_device
from steerlet.networks.lora import Lora
from steerlet.storage import MANIFEST


@dataclass(frozen=True)
class AdapterSpec(Spec):
    """What an adapter is, as steerlet.json holds it.

    Attributes:
        modules: The inputs and outputs of each map that it changes, by name.
        is_transposed: Whether the LM stores its maps as GPT-2 does.
        teachers: The names of the guides or rewards that it learned from.
        system: A system prompt that it learned to do without.
        recipe: The one that trained it.
    """

    modules: dict[str, list[int]]
    rank: int
    is_transposed: bool
    teachers: list[str]
    system: str | None = None
    chat: bool = False
    recipe: str = "distil"


class Adapter(LinearGuide):
    """A trained LoRA as a guide. Its weight multiplies the change to each map."""

    kind = "adapter"
    title = "an adapter"
    spec_type = AdapterSpec

    @classmethod
    def build(cls, spec: AdapterSpec) -> Lora:  # type: ignore[override]
        with torch.random.fork_rng([]):  # Loading a guide must not move the caller's random numbers.
            return Lora(spec.modules, spec.rank)

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any], **loading: Any) -> Self:
        if manifest["kind"] == "language_model":
            return cls._from_peft_folder(folder, manifest, loading.get("device"))
        return super().load(folder, manifest, **loading)

    @classmethod
    def _from_peft_folder(cls, folder: Path, manifest: dict[str, Any], device: str | None) -> Self:
        """The LoRA of the `language_model` recipe, which exports it as a PEFT folder alone."""
        changes, is_transposed = read_adapter(folder)
        modules = {name: [len(down), len(up)] for name, (down, up) in changes.items()}
        rank = max(change.rank for change in changes.values())
        try:
            origin = manifest["language_model"]  # The LM's name and fingerprint, and whether it learned from chats
            spec = AdapterSpec(
                **origin, modules=modules, rank=rank, is_transposed=is_transposed, teachers=[], recipe="language_model"
            )
        except (KeyError, TypeError) as error:
            raise damaged(folder / MANIFEST, error) from error
        network = Lora.holding(changes).to(pick_device(device))
        return cls(network, spec)

    @property
    def name(self) -> str:
        return self.spec.recipe

    def times(self, weight: float) -> Self:
        network = Lora.holding(self.network.times(weight))
        scaled = type(self)(network, self.spec)
        scaled.manifest = self.manifest
        return scaled

    def attach(self, lm: FrozenLM, options: Options) -> None:
        super().attach(lm, options)
        modules = dict(lm.model.named_modules())
        for name in named_for(lm.model, self.network.changes):
            if name not in modules:  # As in a stored adapter on the fused weights of experts
                raise UserError(f"this adapter changes {name}, which is no linear map of {lm.name}.")

    def steer(self, batch: Batch, start: Start) -> DecodeState:
        return LowRankSteering(self.network.changes).steer(batch, start)

    def hook(self, model: Any) -> AbstractContextManager[Any]:
        return LowRankSteering(self.network.changes).hook(model)

    def changes(self, activations: Activations) -> Changes:
        return named_for(activations.lm.model, self.network.changes)

    def evaluate(self, request: Request) -> Report:
        return sweep(self, aims_of(self, request), request)

    def _taught_by(self) -> str:
        """The adapter's teachers, as its card lists them."""
        teachers = [quoted(name) for name in self.spec.teachers]
        if self.spec.system:
            teachers.append("a system prompt")
        return ", ".join(teachers)

    @staticmethod
    def _about_its_ban(training: dict[str, Any]) -> str:
        """A sentence on how often the adapter broke the ban that it learned from. It is empty if there was none."""
        metrics = training.get("test")
        if not metrics:
            metrics = training.get("validation") or {}
        if "banned" not in metrics:
            return ""
        return (
            f"The ban is likely, not certain: {metrics['banned']:.1%} of its replies to {metrics['rows']:.0f} held-out "
            f"prompts broke it, and {metrics['banned_plain']:.1%} of the plain LM's."
        )

    @property
    def about(self) -> str:
        teachers = self._taught_by()
        if not teachers:
            return super().about
        about_its_ban = self._about_its_ban(self.manifest.get("training", {}))
        return f"{teachers}. {about_its_ban}".strip()

    def save(self, folder: str | os.PathLike[str], training: dict[str, Any] | None = None) -> None:
        """Write the guide's own files, and beside them those that PEFT loads."""
        base_name = private.withheld(self.spec.lm, Path(folder))
        write_adapter(Path(folder), self.network.changes, base_name, self.spec.is_transposed)
        super().save(folder, training)

    def card(self, manifest: dict[str, Any]) -> str:
        about = (
            "A LoRA adapter that was taught by the guides or rewards below, and has their biases. It costs no more "
            f"than plain sampling. This folder is also one that PEFT loads. {self._about_its_ban(manifest['training'])}"
        )
        uses = [generating("--guide THIS_FOLDER"), "merge --guide THIS_FOLDER --format gguf --out steered.gguf"]
        facts = {"Taught by": self._taught_by(), "Rank": self.spec.rank}
        return card(manifest, "An adapter", about.strip(), facts, uses)
