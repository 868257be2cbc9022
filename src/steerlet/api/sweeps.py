"""`evaluate` for linear guides: their effect against their damage, over strengths and over layers."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from steerlet.api.comparing import comparison
from steerlet.data.everyday import everyday_prompts
from steerlet.errors import UserError
from steerlet.evaluation import judges, plots
from steerlet.evaluation.instructions import NO_CLICHES, instruction_for
from steerlet.evaluation.report import Plot, Report, Table
from steerlet.evaluation.request import Request, targets_of
from steerlet.evaluation.settings import DamageSettings
from steerlet.evaluation.unfinished import keeping
from steerlet.generation.linear import LinearGuide
from steerlet.generation.saved import trained_on
from steerlet.guides.pplm.settings import SteeringProtocol
from steerlet.guides.vector.guide import Vector
from steerlet.guides.vector.probe import own_judge
from steerlet.guides.voice.likeness import Likeness
from steerlet.lm.frozen import FrozenLM
from steerlet.locations import without_path

_OWN_JUDGE = (
    "Where no --judge is given, the guide itself says what is on target, by a vector's probe or a voice's score. So "
    "those shares are too high. Publish only an outside judge's."
)


def _aims(guide: LinearGuide, request: Request, judge: str | None, lm: FrozenLM) -> Iterator[tuple[str, Any, Any]]:
    """Each target's name, the guide that steers toward it, and `compare`'s keywords for judging that."""
    labels = guide.spec.labels if isinstance(guide, Vector) else []
    if judge and not (labels or request.targets):
        raise UserError("say which of the judge's labels this guide steers toward, with --target LABEL[:WEIGHT].")
    for label, weight in targets_of(labels, request.targets) or [("", 1.0)]:
        name, judging = f"{'not ' * (weight < 0 and bool(labels))}{label}", dict[str, Any]()
        aimed = (guide.toward(label if labels else None) if isinstance(guide, Vector) else guide).times(weight)
        if judge or judges.is_sentiment(label):
            judging = {"judge": judges.label_hits(judge, label, request.device, is_away=name != label)}
        elif isinstance(aimed, Vector):
            judging = {"judge": own_judge(aimed, lm)}
        elif isinstance(voice := guide, Likeness):
            judging = {"judge": partial(voice.sound_alike, lm)}
        yield name, aimed, judging


def _layers(guide: LinearGuide) -> list[Table | Plot]:
    if not (rows := guide.manifest.get("training", {}).get("layers")):
        return []
    note = "From training: the difference of means at equal KL, on validation prompts, by the guide's own probe."
    formats = {"direction": "", "layer": "d", "kl": ".3f", "effect": ".2f"}
    return [Plot("Effect over layers", plots.over_layers(rows), note), Table("Layers", rows, formats, note, True)]


def evaluate_sweep(guide: LinearGuide, request: Request, damage: DamageSettings) -> Report:
    p = request.protocol(SteeringProtocol, "targets", "prompts", "lm")
    if request.source is not None:
        raise UserError("this guide's evaluation reads no corpus. Give --prompts in place of --data.source.")
    lm, is_chat = trained_on(guide.spec, guide.manifest, request.lm, device=request.device), p.chat or guide.spec.chat
    shared: dict[str, Any] = {
        "lm": lm,
        "chat": is_chat,
        "seed": p.seed,
        "max_new_tokens": p.max_new_tokens,
        "device": request.device,
    }
    shared.update(samples=request.settings.get("samples", p.curve_samples), fluency_lm=p.fluency_lm, **asdict(damage))
    prompts, parts, warnings = request.prompts or everyday_prompts(is_chat, p.split), [], []
    earlier: Report | None = None
    for name, aimed, judging in _aims(guide, request, p.judge, lm):
        arms: dict[str, Any] = {guide.name: {"guides": aimed}}
        if isinstance(aimed, Vector):
            arms["difference of means"] = {"guides": aimed.untrained(), "strength": p.strength}
        if isinstance(aimed, Vector | Likeness) and not (p.judge or judges.is_sentiment(name)):
            warnings.append(_OWN_JUDGE)
        asked = p.instruction and p.instruction.replace("{}", name)
        usual = name and instruction_for(name.removeprefix("not "), False, name.startswith("not "))
        instruction = (
            asked
            or getattr(guide, "instruction", None)
            or usual
            or (NO_CLICHES if isinstance(guide, Likeness) else None)
        )
        strengths = sorted({p.strength, *p.strengths})
        with keeping(lambda: earlier, f"the target {name!r}"):  # noqa: B023  It is called within this turn of the loop.
            report = comparison(prompts, arms, strengths=strengths, instruction=instruction, **judging, **shared)
        parts += [replace(part, title=f"{part.title}: {name}" if name else part.title) for part in report.parts]
        earlier = Report(guide.title.capitalize(), report.facts, parts, warnings[:1])
    outside = p.judge or (judges.SENTIMENT_JUDGE if judges.is_sentiment(name) else None)
    facts = {**report.facts, **({"Judge": without_path(outside)} if outside else {})}
    return Report(guide.title.capitalize(), facts, [*parts, *_layers(guide)], [*warnings[:1], *report.warnings])
