"""`evaluate`: the experiments of a guide's paper, and what the guide broke."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from steerlet.api.comparing import comparison, damage_report, take_fields
from steerlet.api.naming import Name
from steerlet.console import notice, quiet_repeats
from steerlet.errors import UserError
from steerlet.evaluation.damage import everyday_sets
from steerlet.evaluation.panels import Judging
from steerlet.evaluation.report import Report, rows_of
from steerlet.evaluation.request import Request
from steerlet.evaluation.settings import FLUENCY_LM, DamageSettings
from steerlet.evaluation.unfinished import delivering_unfinished, keeping_finished
from steerlet.guide_base.saved import Guide, class_of, load_guide, manifest_of
from steerlet.guides.pplm.experiments import evaluate_steering, steering_arms
from steerlet.lm.loading import sharing_lms

#: The settings that an evaluation by a user's rules takes
_WITH_CHECKS = {"samples", "max_new_tokens", "strength", "strengths", "fluency_lm", "chat", "seed", "instruction"}


def _request(guide: Name | Guide | None, arguments: dict[str, Any]) -> Request:
    """The keywords of `evaluate`, sorted. What no `Request` or `DamageSettings` names is for the guide's protocol."""
    damage = DamageSettings(**take_fields(arguments, DamageSettings))
    named = take_fields(arguments, Request)
    request = Request(guide, **named, settings=arguments, damage=damage)
    everyday_sets(request.damage, False)  # A wrong file is told before the experiments.
    if request.device is None and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        return replace(request, device=f"cuda:{os.environ['LOCAL_RANK']}")
    return request


def _by_rules(arms: dict[str, dict[str, Any]], request: Request, **keywords: Any) -> Report:
    """`compare`'s page, in place of the guide's own experiments."""
    if not request.prompts:
        raise UserError("rules are checked on replies to your own prompts. Give those too.")
    strays = list(request.settings.keys() - _WITH_CHECKS)
    strays += [name for name in ("compare", "fine_tuned", "source") if getattr(request, name)]
    if strays:
        raise UserError(f"{min(strays)} is for a guide's own experiments. Leave out it, or the checks.")
    return comparison(
        request.prompts, arms, device=request.device, **request.settings, **asdict(request.damage), **keywords
    )


def _with_damage(report: Report, arms: dict[str, dict[str, Any]], request: Request) -> Report:
    """The report, followed by the table of what the arms broke."""
    settings = request.settings
    judging = Judging(fluency_lm=settings.get("fluency_lm", FLUENCY_LM), damage=request.damage, device=request.device)
    shared = {"device": request.device, "seed": settings.get("seed", 0), "chat": settings.get("chat") or None}
    with keeping_finished(lambda: report, "the measures of damage"):
        try:
            return report.followed_by(damage_report(arms, judging, **shared))
        except UserError as error:  # The experiments may have taken hours.
            notice(f"The damage could not be measured: {error}")  # It may name local paths, which no report holds.
            return replace(report, warnings=[*report.warnings, "This report lacks its table of damage."])


def _kind_of(guide: Name | Guide | None, trust_remote_code: bool) -> type[Guide]:
    """A guide's class, found without loading it. Word lists, which come as None, get the base class."""
    if guide is None:
        return Guide
    if isinstance(guide, Guide):
        return type(guide)
    return class_of(manifest_of(guide), guide, trust_remote_code)


@sharing_lms()
def evaluation(
    guide: Name | Guide | None = None,
    *,
    words: Sequence[Any] = (),
    checks: Any = None,
    turns: str | None = None,
    trust_remote_code: bool = False,
    **arguments: Any,
) -> Report | None:
    """`evaluate`'s report, which is None on every rank but the first."""
    if (guide is None) == (not words):
        raise UserError("give either a guide's folder or --words.")
    if turns and not checks:
        raise UserError("turns goes with checks. For conversations with no rules, use `compare`.")
    request = _request(guide, arguments)
    kind = _kind_of(guide, trust_remote_code)
    has_ranks = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if has_ranks and (checks or not kind.is_evaluated_on_ranks):
        raise UserError("only an energy's own experiments are spread over ranks. Start this without torchrun.")
    if guide is not None and not isinstance(guide, Guide):
        precision = None
        if kind.evaluation_precision:
            precision = request.settings.get("precision", kind.evaluation_precision)
        guide = load_guide(guide, trust_remote_code, device=request.device, precision=precision, lm=request.lm)

    arms_of = guide.arms if guide else partial(steering_arms, None, words)
    if checks:
        return _by_rules(arms_of(request), request, checks=checks, turns=turns, trust_remote_code=trust_remote_code)
    report = guide.evaluate(request) if guide else evaluate_steering(None, words, request)
    if report is None or report.verdict.costs or not request.damage.damage:  # It may have measured the damage itself.
        return report
    return _with_damage(report, arms_of(request), request)


def evaluate(
    guide: Name | Guide | None = None, *, report: Name | None = None, **arguments: Any
) -> list[dict[str, Any]]:
    """Give the rows of every table, each with its `table`'s name.

    Args:
        guide: Any trained guide. Or give `words`, a list of word lists.
        report: Where to write an HTML report.
        checks: A file of rules. The guide is then judged by those on `prompts`, as in `compare`, with its `turns`.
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
