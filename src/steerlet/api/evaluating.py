"""`evaluate`: the experiments of a guide's paper."""

import os
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

import torch

from steerlet.api.naming import Name
from steerlet.console import notice, quiet_repeats
from steerlet.errors import UserError
from steerlet.evaluation.report import Report
from steerlet.evaluation.request import Request
from steerlet.generation.saved import Guide, load_guide, manifest_of
from steerlet.guides.energy.guide import Energy
from steerlet.guides.energy.perplexity import evaluate_energy
from steerlet.guides.energy.settings import EnergyProtocol
from steerlet.guides.pplm.experiments import evaluate_steering
from steerlet.guides.pplm.head import Attribute
from steerlet.guides.time_control.decoder import Decoder
from steerlet.guides.time_control.encoder import Encoder
from steerlet.guides.time_control.order import evaluate_encoders
from steerlet.guides.time_control.structure import evaluate_decoders
from steerlet.lm.loading import sharing_lms
from steerlet.storage import local_path

_EXPERIMENTS: dict[str, Callable[[Any, Request], Report | None]] = {
    Energy.kind: evaluate_energy,
    Attribute.kind: lambda head, request: evaluate_steering(head, [], request),
    Encoder.kind: evaluate_encoders,
    Decoder.kind: evaluate_decoders,
}


@sharing_lms()
def evaluation(
    guide: Any = None, *, words: Sequence[Any] = (), trust_remote_code: bool = False, **arguments: Any
) -> Report | None:
    """`evaluate`'s report, which is None on every rank but the first."""
    if (guide is None) == (not words):
        raise UserError("give either a guide's folder or --words.")
    own = {field.name: arguments.pop(field.name) for field in fields(Request) if field.name in arguments}
    request = Request(guide, **own, settings=arguments)
    if request.device is None and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        request = replace(request, device=f"cuda:{os.environ['LOCAL_RANK']}")
    is_energy = guide is not None and manifest_of(guide).get("kind") == Energy.kind
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not is_energy:
        raise UserError("only an energy's evaluation is spread over ranks. Start this one without torchrun.")
    if guide is None:
        return evaluate_steering(None, words, request)
    if not isinstance(guide, Guide):
        precision = arguments.get("precision", EnergyProtocol.precision) if is_energy else None
        guide = load_guide(
            guide, device=request.device, precision=precision, trust_remote_code=trust_remote_code, lm=request.lm
        )
    return _EXPERIMENTS.get(guide.kind, type(guide).evaluate)(guide, request)


def rows_of(found: Report | None, report: Name | None) -> list[dict[str, Any]]:
    for warning in found.warnings if found else ():
        notice(warning)
    if found and report is not None:
        found.write(local_path(report, "report"))
    return found.rows if found else []


def evaluate(
    guide: Name | Guide | None = None, *, report: Name | None = None, **arguments: Any
) -> list[dict[str, Any]]:
    """Give the rows of every table, each with its `table`'s name.

    Args:
        guide: A head, an energy, an encoder or a decoder. Or give `words`, a list of word lists.
        report: Where to write an HTML report.
        compare: Other guides of the same kind for the same tables; beside an energy, LMs and residual LMs too.
        source: The corpus, which `reading` says how to read. By default the guide's own, or for a head none.
        targets: A head's "LABEL[:WEIGHT]" to steer to. By default both poles of a sentiment, or away from toxic.
        fine_tuned: An LM for each target, fine-tuned on it.
        prompts: For steering. By default the paper's prefixes.
        lm: The LM to steer or resample. By default the guide's.
        arguments: The command's other flags, such as samples, judge or candidates.
    """
    with quiet_repeats():
        return rows_of(evaluation(guide, **arguments), report)
