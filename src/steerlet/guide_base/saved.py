"""Guides that save themselves as exports, and are found again from an export's kind."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from importlib.metadata import entry_points
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeVar

from torch import nn

from steerlet.errors import UserError
from steerlet.exports import export
from steerlet.exports.cards import card, generating
from steerlet.exports.peft_folder import holds_adapter
from steerlet.generation.options import Options
from steerlet.imports import import_object, path_of
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.identity import difference
from steerlet.lm.loading import Model, load_lm
from steerlet.models.devices import pick_device
from steerlet.models.names import pinned
from steerlet.models.pretrained import weights_fingerprint

if TYPE_CHECKING:
    from steerlet.evaluation.report import Report
    from steerlet.evaluation.request import Request

G = TypeVar("G", bound="Guide")
_KINDS: dict[str, type["Guide"]] = {}


@dataclass(frozen=True)
class Spec:
    """What a guide is, as steerlet.json holds it: the LM that it was trained on, and whatever a subclass adds."""

    lm: str
    fingerprint: dict[str, str]


class NamesAnLm(Protocol):
    """A guide's spec. An energy's is no subclass of `Spec`, but has its two fields."""

    @property
    def lm(self) -> str: ...

    @property
    def fingerprint(self) -> dict[str, str]: ...


def lm_name(spec: NamesAnLm, manifest: Mapping[str, Any]) -> str:
    """The LM that a guide was trained on, at the Hub commit of that time."""
    return pinned(spec.lm, manifest.get("training", {}).get("commits", {}))


def trained_on(spec: NamesAnLm, manifest: Mapping[str, Any], lm: Model | None = None, **loading: Any) -> FrozenLM:
    """The LM whose states a guide reads. It is loaded by the guide's name for it unless `lm` is or names that one."""
    if lm is not None and not isinstance(lm, FrozenLM):
        lm = load_lm(lm, **loading)
    if lm is None or difference(spec.fingerprint, lm.fingerprint):
        other = f" {lm.name} is another model." if lm else ""
        try:
            lm = load_lm(lm_name(spec, manifest), **loading)
        except UserError as error:
            raise UserError(
                f"this guide reads the states of {spec.lm}. Say where that is with --lm.{other}\n{error}"
            ) from error
    part = difference(spec.fingerprint, lm.fingerprint)
    if part:
        raise UserError(
            f"this guide reads the states of {spec.lm} as it was in training, but that name now holds another model, "
            f"which differs in its {part}. Put the first one back, give it as --lm, or train a new guide."
        )
    return lm


class Guide:
    """A trained guide. A subclass names its `kind`, builds its network from its spec, and has methods of the contract.

    Attributes:
        kind: Its name in exports. Defining the class makes it known.
        spec_type: The dataclass of its `spec`.
        title: What messages call it.
        flag: The flag of `generate` that takes it.
        manifest: The steerlet.json that it was loaded from, if it was.
        evaluation_precision: That in which `evaluate` loads it, where the default is not exact enough.
        is_evaluated_on_ranks: Whether the ranks of torchrun share its experiments.
    """

    kind: ClassVar[str]
    spec_type: ClassVar[type] = Spec
    title: ClassVar[str] = "a guide"
    flag: ClassVar[str] = "--guide"
    manifest: Mapping[str, Any] = MappingProxyType({})
    evaluation_precision: ClassVar[str | None] = None
    is_evaluated_on_ranks: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            _KINDS[cls.kind] = cls

    def __init__(self, network: nn.Module, spec: NamesAnLm) -> None:
        # Each kind has classes of its own for both, which a user's need not declare.
        self.network: Any = network
        self.spec: Any = spec

    @classmethod
    def build(cls, spec: NamesAnLm) -> nn.Module:
        """The network, with any weights."""
        raise NotImplementedError(f"{cls.__name__} needs build(spec), which gives its network.")

    @property
    def name(self) -> str:
        return self.kind

    @property
    def fingerprint(self) -> Any:
        return weights_fingerprint(self.network.parameters())

    @property
    def lm_name(self) -> str:
        return lm_name(self.spec, self.manifest)

    def attach(self, lm: FrozenLM, options: Options) -> None:
        """Refuse any LM but the one that it was trained on, and move to that LM's device."""
        part = difference(self.spec.fingerprint, lm.fingerprint)
        if part:
            raise UserError(
                f"the guide {self.name} was trained on {self.spec.lm}, and {lm.name} is another model: it differs in "
                f"its {part}."
            )
        self.network.to(lm.device)

    def serves_as(self, kind: type[G]) -> G | None:
        """The guide of that kind which this one is, or holds. None if there is none."""
        return self if isinstance(self, kind) else None

    def evaluate(self, request: "Request") -> "Report | None":
        """The report of its own experiments. It is None on every rank but the first."""
        raise UserError(f"the guide {self.name} has no experiments of its own. Give --checks and --prompts.")

    def arms(self, request: "Request") -> dict[str, dict[str, Any]]:
        """By name, the keywords of `generate` for each way of using it that `evaluate` is to judge."""
        return {self.name: {"guides": self, "lm": request.lm}}

    def card(self, manifest: dict[str, Any]) -> str:
        """The README of its export."""
        about = (type(self).__doc__ or "").strip().partition("\n")[0]
        return card(manifest, f"A steerlet guide: {self.kind}", about, {}, [generating("--guide THIS_FOLDER")])

    def describe(self, training: dict[str, Any]) -> dict[str, Any]:
        """Its manifest. `training` says what it learned from, and how well."""
        manifest = {"kind": self.kind, self.kind: asdict(self.spec), "training": training}
        is_built_in = type(self).__module__.startswith("steerlet.")
        if not is_built_in:  # So that it can be found again
            manifest["class_path"] = path_of(_KINDS[self.kind])
        return manifest

    def save(self, folder: str | os.PathLike[str], training: dict[str, Any] | None = None) -> None:
        manifest = self.describe(training or {})
        export.write_export(Path(folder), manifest, self.network.state_dict(), self.card(manifest), {})

    @classmethod
    def read_spec(cls, folder: Path, manifest: dict[str, Any]) -> Any:
        try:
            return cls.spec_type(**manifest[cls.kind])
        except (KeyError, TypeError) as error:
            raise export.damaged(folder / export.MANIFEST, error) from error

    @classmethod
    def read_network(cls, folder: Path, spec: NamesAnLm) -> Any:
        try:
            network = cls.build(spec)
        except (TypeError, RuntimeError) as error:
            raise export.damaged(folder / export.MANIFEST, error) from error
        export.load_weights(folder, network)
        return network.eval().requires_grad_(False)

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any], **loading: Any) -> Self:
        """The guide in an export's folder. `loading` holds the keywords of `steerlet.load`."""
        spec = cls.read_spec(folder, manifest)
        network = cls.read_network(folder, spec)
        device = pick_device(loading.get("device"))
        return cls(network.to(device), spec)


def class_of(manifest: Mapping[str, Any], name: str | os.PathLike[str], trust_remote_code: bool = False) -> type[Guide]:
    """The class of an export's guide. An export may come from anyone, so one that it names is imported on trust."""
    kind = str(manifest.get("kind"))
    path = manifest.get("class_path")
    if kind == "language_model":
        if not holds_adapter(export.find_export(name)):
            raise UserError(f"{name} is a language model, not a guide. Give it with --lm.")
        kind = "adapter"
    if kind not in _KINDS:
        for plug_in in entry_points(group="steerlet.guides", name=kind):
            plug_in.load()
    if kind not in _KINDS and path and trust_remote_code:
        import_object(str(path))
    if kind not in _KINDS:
        fix = f"Import {path} first, or add --trust_remote_code to let it be imported" if path else "Upgrade it"
        raise UserError(f"{name} holds a guide of kind {kind!r}; this steerlet knows {', '.join(_KINDS)}. {fix}.")
    return _KINDS[kind]


def load_guide(name: str | os.PathLike[str], trust_remote_code: bool = False, **loading: Any) -> Guide:
    folder = export.find_export(name)
    manifest = export.read_manifest(folder)
    kind = class_of(manifest, name, trust_remote_code)
    guide = kind.load(folder, manifest, trust_remote_code=trust_remote_code, **loading)
    guide.manifest = manifest
    return guide


def manifest_of(guide: "Guide | str | os.PathLike[str]") -> Mapping[str, Any]:
    """The steerlet.json of a guide, from its name or already loaded."""
    if isinstance(guide, Guide):
        return {"kind": guide.kind, **guide.manifest}
    return export.read_manifest(export.find_export(guide))


def load_as(name: "Guide | str | os.PathLike[str]", kind: type[G], **loading: Any) -> G:
    """A guide of one kind, from its name or already loaded."""
    if isinstance(name, Guide):
        guide = name
        name = "this guide"
    else:
        guide = load_guide(name, **loading)
    of_that_kind = guide.serves_as(kind)
    if of_that_kind is None:
        raise UserError(
            f"{name} is {guide.title}, not {kind.title}. `generate` takes it with {guide.flag}. "
            f"To train {kind.title}: steerlet train --config {kind.kind}"
        )
    return of_that_kind
