"""Loading a guide of any kind."""

import os

from steerlet.errors import UserError
from steerlet.models.attribute import Attribute
from steerlet.models.energy import Energy
from steerlet.models.export import find_export, read_manifest

Guide = Energy | Attribute
_KINDS: dict[str, type[Guide]] = {Energy.kind: Energy, Attribute.kind: Attribute}


def load(name: str | os.PathLike[str], *, device: str | None = None, trust_remote_code: bool = False) -> Guide:
    """Load a trained guide.

    Args:
        name: A run folder, its export folder, or the Hub id of an export.
        device: Where it runs. By default, a CUDA GPU if there is one.
        trust_remote_code: Let code that comes with its models run.
    """
    folder = find_export(name)
    manifest = read_manifest(folder)
    kind = str(manifest.get("kind"))
    if kind == "language_model":
        raise UserError(f"{name} is a language model, not a guide. Give it with --lm.")
    if kind not in _KINDS:
        raise UserError(
            f"{folder} holds a guide of kind {kind!r}; this steerlet knows {', '.join(_KINDS)}. Upgrade it."
        )
    return _KINDS[kind].load(folder, manifest, device, trust_remote_code)
