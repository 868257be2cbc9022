"""Several ways of generating, on the same prompts and seed, in one table."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from steerlet.console import notice, quiet_repeats
from steerlet.errors import UserError, require_at_least
from steerlet.evaluation import judges, plots
from steerlet.evaluation.measures import FORMATS, judged, measure
from steerlet.evaluation.report import Passage, Plot, Report, Table, Texts
from steerlet.evaluation.settings import FLUENCY_LM
from steerlet.generation.generate import Writer
from steerlet.generation.prompts import checked
from steerlet.generation.shifts import shaded
from steerlet.lm.devices import usual_precision
from steerlet.lm.loading import load_lm, sharing_lms
from steerlet.lm.variants import running_as
from steerlet.storage import local_path

_PLAIN = "plain"
_PROMPTS_SHOWN = 4


def _hits(
    target: str | None, judge: str | None, topic: str | None, device: str | None
) -> Callable[[list[str]], list[bool]]:
    if target and topic:
        raise UserError("give a target for a classifier to judge, or a topic, not both.")
    if topic:
        by_topic = judges.TopicJudge(judge or judges.TOPIC_JUDGE, [topic], device)
        return lambda texts: [verdict == topic for verdict in by_topic(texts)]
    if not target:
        if judge:
            raise UserError("say what the judge is to look for, with --target LABEL or --topic NAME.")
        return lambda texts: [False] * len(texts)
    by_class = judges.class_judge(judge or judges.SENTIMENT_JUDGE, None, device)
    label = judges.judged_label(by_class, target)
    return lambda texts: [verdict == label for verdict in by_class(texts)]


@sharing_lms()
def run_comparison(
    prompts: str | Sequence[str],
    arms: Mapping[str, Mapping[str, Any]],
    *,
    strengths: Sequence[float] = (),
    target: str | None = None,
    topic: str | None = None,
    judge: str | None = None,
    fluency_lm: str = FLUENCY_LM,
    **shared: Any,
) -> Report:
    texts, device = checked(prompts), shared.get("device")
    if not arms or not texts or _PLAIN in arms:
        raise UserError(f"give a prompt or more, and an arm or more to compare, under names other than {_PLAIN!r}.")
    for strength in strengths:
        require_at_least(0, strength=strength)
    writers: dict[tuple[str, float | None], Writer] = {}
    for name, arm in arms.items():
        given = {**shared, **arm}
        is_swept = strengths and (given.get("words") or given.get("attribute")) and given.get("strength") is None
        for own in strengths if is_swept else [given.get("strength")]:
            writer = writers[name, own] = Writer(**{**given, "strength": own})
            if not given.get("plan"):  # The arm's other strengths share its LM.
                given["lm"] = writer.guides.lm
    first = next(iter(writers.values()))
    common = ("samples", "top_k", "top_p", "temperature", "greedy", "seed", "chat")
    plain = {name: getattr(first.options, name) for name in common}
    plain["max_new_tokens"] = first.resampler.new_tokens
    lm = load_lm(first.guides.plan.lm_name, device=device) if first.guides.plan else first.guides.lm
    lm = lm.origin or lm
    if first.options.precision and lm.reload:  # It was loaded in that arm's own precision.
        lm = running_as(lm, usual_precision(lm.device))
    writers = {(_PLAIN, None): Writer(lm=lm, **plain), **writers}
    hits, fluency = _hits(target, judge, topic, device), load_lm(fluency_lm, device=device, precision="fp32")
    if any(fluency.fingerprint == writer.guides.lm.fingerprint for writer in writers.values()):
        raise UserError(f"{fluency.name} cannot judge its own fluency. Give another LM with --fluency_lm.")

    rows, groups = [], [list[Passage]() for _ in texts[:_PROMPTS_SHOWN]]
    for (name, own), writer in writers.items():
        label = name if own is None else f"{name}, strength {own:g}"
        notice(f"Writing: {label}")
        writer.guides.lm.prefill([writer.guides.lm.tokens.context([])])  # Weights are packed outside the timing.
        started = time.perf_counter()
        samples = list(writer.write(texts))
        speed = sum(len(sample.token_ids) for sample in samples) / (time.perf_counter() - started)
        row = {
            "method": name,
            "strength": own,
            "tokens_per_second": speed,
            **measure(judged(samples, "", hits, fluency)),
        }
        rows.append({k: v for k, v in row.items() if target or topic or not k.startswith("on_target")})
        for group, sample in zip(groups, samples[:: writer.options.samples], strict=False):
            group.append(Passage(label, sample.prompt, shaded(writer, sample)))
    formats = {"method": "", "strength": "g", "samples": ",", **FORMATS, "tokens_per_second": ",.0f"}
    note = "Brackets hold 95% intervals from resampling prompts. Repetition lowers perplexity, so read it beside Dist."
    is_judged = bool(target or topic)
    figure = plots.trade_off(rows, _PLAIN, "on_target" if is_judged else "dist_2")
    parts: list[Table | Plot | Texts] = [
        Table("Comparison", rows, formats, note),
        Plot(f"{'Control' if is_judged else 'Diversity'} against fluency", figure, "Points are labelled by strength."),
        Texts("First samples", groups, "A token is shaded by how much steering raised its probability."),
    ]
    facts = {"LM": lm.name, "Prompts": len(texts), "Perplexity under": fluency_lm}
    return Report("Comparison", facts | ({"On target means": target or topic} if is_judged else {}), parts)


def compare(
    prompts: str | Sequence[str],
    arms: Mapping[str, Mapping[str, Any]],
    *,
    report: str | os.PathLike[str] | None = None,
    **arguments: Any,
) -> list[dict[str, Any]]:
    """Give a row of control, fluency, diversity and speed for the plain LM and for each arm.

    Args:
        prompts: One text or many.
        arms: Each arm's name, and its arguments for `generate`.
        report: Where to write an HTML report.
        arguments: `strengths` for each steered arm to run at; the `topic`, or the `target` label of a `judge`, that
            counts as on target; `fluency_lm`; and any arguments of `generate` that all arms share.
    """
    with quiet_repeats():
        found = run_comparison(prompts, arms, **arguments)
    if report is not None:
        found.write(local_path(report, "report"))
    return found.rows
