"""`evaluate`: the experiments of a guide's paper, and what the guide broke."""

import os
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch

from steerlet.api.comparing import damage_table
from steerlet.api.naming import Name
from steerlet.api.sweeps import evaluate_sweep
from steerlet.console import notice, quiet_repeats
from steerlet.errors import UserError
from steerlet.evaluation.damage import everyday_sets
from steerlet.evaluation.report import Report, rows_of
from steerlet.evaluation.request import Request, targets_of
from steerlet.evaluation.settings import FLUENCY_LM, DamageSettings
from steerlet.evaluation.unfinished import delivering_unfinished, keeping
from steerlet.generation.linear import LinearGuide
from steerlet.generation.saved import Guide, load_guide, manifest_of
from steerlet.guides.energy.guide import Energy
from steerlet.guides.energy.perplexity import evaluate_energy
from steerlet.guides.energy.settings import EnergyProtocol
from steerlet.guides.pplm.choices import weighted_list
from steerlet.guides.pplm.experiments import evaluate_steering
from steerlet.guides.pplm.head import Attribute
from steerlet.guides.time_control.decoder import Decoder
from steerlet.guides.time_control.encoder import Encoder
from steerlet.guides.time_control.order import evaluate_encoders
from steerlet.guides.time_control.structure import evaluate_decoders
from steerlet.lm.loading import sharing_lms

_EXPERIMENTS: dict[str, Callable[[Any, Request], Report | None]] = {
    Energy.kind: evaluate_energy,
    Attribute.kind: lambda head, request: evaluate_steering(head, [], request),
    Encoder.kind: evaluate_encoders,
    Decoder.kind: evaluate_decoders,
}


def _arms(guide: Any, words: Sequence[Any], request: Request) -> dict[str, dict[str, Any]]:
    """The guide as `generate` takes it, for each of its targets."""
    lm = {} if isinstance(guide, Decoder) else {"lm": request.lm}
    if guide is None:
        return {one.name: {"words": (one, weight), **lm} for one, weight in map(weighted_list, words)}
    if not isinstance(guide, Attribute):
        return {guide.name: {"guides": guide, **lm}}
    method = "pplm" if guide.lm.has_keys_and_values else "weighted"
    targets = targets_of(guide.labels, request.targets)
    return {f"{label}:{x:g}": {"attribute": (guide, label, x), "method": method, **lm} for label, x in targets}


@sharing_lms()
def evaluation(
    guide: Any = None, *, words: Sequence[Any] = (), trust_remote_code: bool = False, **arguments: Any
) -> Report | None:
    """`evaluate`'s report, which is None on every rank but the first."""
    if (guide is None) == (not words):
        raise UserError("give either a guide's folder or --words.")
    own = {field.name: arguments.pop(field.name) for field in fields(Request) if field.name in arguments}
    named = (field.name for field in fields(DamageSettings))
    damage = DamageSettings(**{name: arguments.pop(name) for name in named if name in arguments})
    request = Request(guide, **own, settings=arguments)
    everyday_sets(damage, False)  # A wrong file is told before the experiments.
    if request.device is None and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        request = replace(request, device=f"cuda:{os.environ['LOCAL_RANK']}")
    is_energy = guide is not None and manifest_of(guide).get("kind") == Energy.kind
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not is_energy:
        raise UserError("only an energy's evaluation is spread over ranks. Start this one without torchrun.")
    if guide is not None and not isinstance(guide, Guide):
        precision = arguments.get("precision", EnergyProtocol.precision) if is_energy else None
        guide = load_guide(
            guide, device=request.device, precision=precision, trust_remote_code=trust_remote_code, lm=request.lm
        )
    if isinstance(guide, LinearGuide):
        return evaluate_sweep(guide, request, damage)
    is_steering = guide is None or isinstance(guide, Attribute)
    fluency_lm = (arguments.get if is_steering else arguments.pop)("fluency_lm", FLUENCY_LM)
    if guide is None:
        report: Report | None = evaluate_steering(None, words, request)
    else:
        report = _EXPERIMENTS.get(guide.kind, type(guide).evaluate)(guide, request)
    if not (report and damage.damage):
        return report
    shared = {"device": request.device, "seed": arguments.get("seed", 0), "chat": arguments.get("chat") or None}
    with keeping(lambda: report, "the measures of damage"):
        try:
            table = damage_table(_arms(guide, words, request), damage, fluency_lm, **shared)
        except UserError as error:  # The experiments may have taken hours.
            notice(f"The damage could not be measured: {error}")  # It may name local paths, which no report holds.
            return replace(report, warnings=[*report.warnings, "This report lacks its table of damage."])
    return replace(report, parts=[*report.parts, table])


def evaluate(
    guide: Name | Guide | None = None, *, report: Name | None = None, **arguments: Any
) -> list[dict[str, Any]]:
    """Give the rows of every table, each with its `table`'s name.

    Args:
        guide: Any trained guide. Or give `words`, a list of word lists.
        report: Where to write an HTML report.
        compare: Other guides of the same kind for the same tables; beside an energy, LMs and residual LMs too.
        source: The corpus, which `reading` says how to read. By default the guide's own, or for a head none.
        targets: A head's or a vector's "LABEL[:WEIGHT]" to steer to. By default both poles of a sentiment, or away
            from toxic.
        fine_tuned: An LM for each target, fine-tuned on it.
        prompts: For steering. By default the paper's prefixes.
        lm: The LM to steer or resample. By default the guide's.
        arguments: The command's other flags, such as samples, judge, candidates or damage.
    """
    with quiet_repeats(), delivering_unfinished(partial(rows_of, report=report)):
        return rows_of(evaluation(guide, **arguments), report)
