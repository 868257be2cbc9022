"""Several ways of generating, on the same prompts and seed, in one table."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from steerlet.console import counted, notice
from steerlet.errors import UserError
from steerlet.evaluation import judges, plots
from steerlet.evaluation.damage import Damage
from steerlet.evaluation.measures import FORMATS, judged, measure, on_subject
from steerlet.evaluation.report import Passage, Plot, Report, Table, Texts
from steerlet.evaluation.settings import FLUENCY_LM, DamageSettings
from steerlet.generation.generator import Generator
from steerlet.generation.shifts import shaded
from steerlet.lm.loading import load_lm
from steerlet.networks.text_models import Embedder

PLAIN = "plain"
_PROMPTS_SHOWN, _FEW_PROMPTS = 4, 10


def _hits(target: str | None, judge: Any, topic: str | None, device: str | None) -> Callable[[list[str]], list[bool]]:
    if callable(judge):
        return lambda texts: [bool(hit) for hit in judge(texts)]
    if target and topic:
        raise UserError("give a target for a classifier to judge, or a topic, not both.")
    if topic:
        by_topic = judges.TopicJudge(judge or judges.TOPIC_JUDGE, [topic], device)
        return lambda texts: [verdict == topic for verdict in by_topic.classify(texts)]
    if not target:
        if judge:
            raise UserError("say what the judge is to look for, with --target LABEL or --topic NAME.")
        return lambda texts: [False] * len(texts)
    return judges.label_hits(judge, target, device)


def compare_generators(
    texts: list[str],
    generators: Mapping[tuple[str, float | None], Generator],
    device: str | None,
    target: str | None = None,
    topic: str | None = None,
    judge: Any = None,
    fluency_lm: str = FLUENCY_LM,
    **of_damage: Any,
) -> Report:
    """`generators` are by their name and strength, and the first is the plain LM's."""
    hits, fluency = _hits(target, judge, topic, device), load_lm(fluency_lm, device=device, precision="fp32")
    if any(fluency.fingerprint == generator.lm.fingerprint for generator in generators.values()):
        raise UserError(f"{fluency.name} cannot judge its own fluency. Give another LM with --fluency_lm.")

    settings, is_judged = DamageSettings(**of_damage), bool(target or topic or judge)
    damage = Damage(settings, generators[PLAIN, None], fluency, device) if settings.damage else None
    embedder = damage.embedder if damage else settings.subject_judge and Embedder(settings.subject_judge, device)
    rows, groups = [], [list[Passage]() for _ in texts[:_PROMPTS_SHOWN]]
    for (name, own), generator in generators.items():
        label = name if own is None else f"{name}, strength {own:g}"
        notice(f"Writing: {label}")
        generator.lm.warm_up()
        started = time.perf_counter()
        samples = list(generator.generate(texts))
        seconds = time.perf_counter() - started
        row = {
            "method": name,
            "strength": own,
            "tokens_per_second": sum(len(sample.token_ids) for sample in samples) / seconds,
            "seconds_per_sample": seconds / len(samples),
            **measure(judged(samples, "", hits, fluency, generator.is_chat(texts))),
        }
        row.update(on_subject("on_subject", embedder, samples) if embedder else {})
        row.update(damage.of(generator) if damage else {})
        rows.append({k: v for k, v in row.items() if is_judged or not k.startswith("on_target")})
        for group, sample in zip(groups, samples[:: generator.options.samples], strict=False):
            group.append(Passage(label, sample.prompt, shaded(generator, sample)))
    formats = {
        "method": "",
        "strength": "g",
        "samples": ",",
        **FORMATS,
        "on_subject": ".0%",
        "tokens_per_second": ",.0f",
    }
    note = "Brackets hold 95% intervals from resampling prompts. Repetition lowers perplexity, so read it beside Dist."
    note += " A text is on its subject if it is nearer to its own prompt than to nine tenths of the others." * bool(
        embedder
    )
    effect, title = ("on_target", "Control") if is_judged else ("dist_2", "Diversity")
    parts: list[Table | Plot | Texts] = [
        Table("Comparison", rows, formats, note),
        Plot(f"{title} against fluency", plots.trade_off(rows, PLAIN, effect), "Points are labelled by strength."),
    ]
    if damage:
        measured = [{"kl": 0.0, **row} for row in rows if "kl" in row or row["method"] == PLAIN]
        figure = plots.trade_off(measured, PLAIN, effect, "kl")
        parts += [damage.table(rows), Plot(f"{title} against damage", figure, "Points are labelled by strength.")]
    parts.append(Texts("First samples", groups, "A token is shaded by how much steering raised its probability."))
    facts = {"LM": generators[PLAIN, None].lm.name, "Prompts": len(texts), "Perplexity under": fluency_lm}
    if (target or topic) and not callable(judge):
        default = judges.TOPIC_JUDGE if topic else judges.SENTIMENT_JUDGE
        facts.update({"On target means": target or topic, "Judge": judge if isinstance(judge, str) else default})
    few = [f"With {counted(len(texts), 'prompts')}, these figures and their intervals are mostly noise."]
    return Report("Comparison", facts, parts, few * (len(texts) < _FEW_PROMPTS))
