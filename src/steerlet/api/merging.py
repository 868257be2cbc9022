"""`merge`: from the names of guides to one checked file."""

from pathlib import Path
from typing import Any

from steerlet.api.naming import Name, lm_name_of, sorted_arguments
from steerlet.arguments import Arguments
from steerlet.console import notice
from steerlet.errors import UserError
from steerlet.guide_base.linear import LinearGuide
from steerlet.models.names import portable_name
from steerlet.shipping.base import Format
from steerlet.shipping.card import findings
from steerlet.shipping.merge import Merge, Merged
from steerlet.shipping.model import Dtype
from steerlet.storage import local_path


def linear_arguments(guides: Any) -> Arguments:
    """Sorted arguments that hold those guides, which must all be linear in the LM's weights."""
    unsorted = Arguments(guides=guides, device="cpu")
    arguments = sorted_arguments(unsorted)
    linear_guides = [guide for guide, _ in arguments.guides if isinstance(guide, LinearGuide)]
    if not linear_guides or len(linear_guides) != len(unsorted.listed("guides")):
        raise UserError(
            "give vectors, voices, value guides or adapters. Any other guide needs steerlet's own "
            "`generate`, or must first be made an adapter by: steerlet train --config distil"
        )
    return arguments


def _description(guide: LinearGuide, weight: float) -> dict[str, Any]:
    """What a merged file's record says of one guide."""
    description = {"kind": guide.name, "about": guide.about, "weight": weight}
    verdict = guide.manifest.get("training", {}).get("verdict")
    if verdict:
        description["verdict"] = verdict
    return description


def _report(merged: Merged, lm_name: str, path: Path) -> None:
    """Tell the user what the check found, and how to run the file on this machine."""
    notice("\n".join(f"{heading}: {finding}" for heading, finding in findings(merged.record).items()))
    commands = merged.shipment.commands(lm_name, str(path))
    notice("\n".join(f"{engine}: {command}" for engine, command in commands.items()))
    for note in merged.record["notes"]:
        notice(note)


def merge(
    guides: Any,
    out: Name,
    *,
    format: Format = "model",
    lm: Name | None = None,
    dtype: Dtype | None = None,
    output_layer: bool | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Write vectors, voices, value guides and adapters as one file that needs no steerlet, and check it.

    Args:
        guides: One or a list. Each is "DIR[:LABEL][:WEIGHT]", what `load` gave, or a tuple of those.
        out: A new or empty folder, or for llama.cpp a new .gguf file. An earlier merge is replaced, unless it
            was edited.
        format: `model` is a whole Hugging Face model, `adapter` a PEFT folder, `gguf` an adapter for llama.cpp, and
            `control-vector` a control vector for it, which holds only vectors.
        lm: Where the guides' LM is, if it has moved, or if they are control vectors, which name none.
        dtype: Of a model: float32, bfloat16 or float16. By default, the one that the LM is stored in.
        output_layer: Whether the file may change the output layer. By default, only where engines keep that.
        device: Where the LM runs meanwhile. By default, a CUDA GPU if there is one.
        trust_remote_code: Let code that comes with the model run.
    """
    path = local_path(out, "--out")
    weighted = linear_arguments(guides).guides
    if not lm:
        lm = lm_name_of([guide for guide, _ in weighted])
    lm_name = portable_name(lm)

    scaled = []
    descriptions = []
    for guide, weight in weighted:
        if weight:
            scaled.append(guide.times(weight))
            descriptions.append(_description(guide, weight))
    if not scaled:
        raise UserError("every weight is 0, so there is nothing to merge.")

    merged = Merge(scaled, descriptions, lm_name, format, dtype, output_layer, device, trust_remote_code).write(path)
    _report(merged, lm_name, path)
    return path
