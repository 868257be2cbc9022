"""Loading a guide of any kind."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

from steerlet.errors import UserError
from steerlet.lm.settings import Precision
from steerlet.models.attribute import Attribute
from steerlet.models.decoder import Decoder
from steerlet.models.encoder import Encoder
from steerlet.models.energy import Energy
from steerlet.models.export import find_export, read_manifest
from steerlet.models.residual_lm import ResidualLM

Guide = Energy | Attribute | Encoder | Decoder | ResidualLM
G = TypeVar("G", bound=Guide)

# Each kind, what it is called, and the flag of `generate` that takes it.
_KINDS: dict[Any, tuple[str, str]] = {
    Energy: ("an energy", "--energy"),
    Attribute: ("an attribute", "--attribute"),
    Encoder: ("a bridge encoder", "--coherence"),
    Decoder: ("a decoder", "--plan"),
    ResidualLM: ("a residual LM", "--residual"),
}


def load(
    name: str | os.PathLike[str],
    *,
    device: str | None = None,
    precision: Precision | None = None,
    trust_remote_code: bool = False,
) -> Guide:
    """Load a trained guide.

    Args:
        name: A run folder, its export folder, or the Hub id of an export.
        device: Where it runs. By default, a CUDA GPU if there is one.
        precision: Of the LM that it holds or reads, as in `load_lm`.
        trust_remote_code: Let code that comes with its models run.
    """
    folder = find_export(name)
    manifest = read_manifest(folder)
    kind, known = str(manifest.get("kind")), {guide.kind: guide for guide in _KINDS}
    if kind == "language_model":
        raise UserError(f"{name} is a language model, not a guide. Give it with --lm.")
    if kind not in known:
        raise UserError(f"{folder} holds a guide of kind {kind!r}; this steerlet knows {', '.join(known)}. Upgrade it.")
    guide = known[kind].load(folder, manifest, device=device, precision=precision, trust_remote_code=trust_remote_code)
    guide.manifest = manifest
    return guide


def manifest_of(given: Any) -> Mapping[str, Any]:
    return given.manifest if isinstance(given, Guide) else read_manifest(find_export(given))


def load_as(given: Any, kind: type[G], **loading: Any) -> G:
    """A guide of one kind, from its name or already loaded. A decoder that holds an encoder serves as one."""
    guide: Any = given if isinstance(given, Guide) else load(given, **loading)
    if kind is Encoder and isinstance(guide, Decoder) and guide.encoder:
        guide = guide.encoder
    if not isinstance(guide, kind):
        (what, flag), name = _KINDS[type(guide)], "this guide" if guide is given else given
        raise UserError(
            f"{name} is {what}, not {_KINDS[kind][0]}. `generate` takes it with {flag}. "
            f"To train {_KINDS[kind][0]}: steerlet train --config {kind.kind}"
        )
    return guide
