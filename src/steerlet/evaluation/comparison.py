"""Several ways of generating, on the same prompts and seed, in one table."""

import time
from collections.abc import Callable, Mapping

from steerlet.console import notice
from steerlet.errors import UserError
from steerlet.evaluation import judges, plots
from steerlet.evaluation.intervals import share
from steerlet.evaluation.measures import FORMATS, judged, measure
from steerlet.evaluation.report import Passage, Plot, Report, Table, Texts
from steerlet.evaluation.settings import FLUENCY_LM
from steerlet.generation.generator import Generator
from steerlet.generation.shifts import shaded
from steerlet.lm.loading import load_lm
from steerlet.networks.text_models import Embedder

PLAIN = "plain"
_PROMPTS_SHOWN = 4


def _hits(
    target: str | None, judge: str | None, topic: str | None, device: str | None
) -> Callable[[list[str]], list[bool]]:
    if target and topic:
        raise UserError("give a target for a classifier to judge, or a topic, not both.")
    if topic:
        by_topic = judges.TopicJudge(judge or judges.TOPIC_JUDGE, [topic], device)
        return lambda texts: [verdict == topic for verdict in by_topic.classify(texts)]
    if not target:
        if judge:
            raise UserError("say what the judge is to look for, with --target LABEL or --topic NAME.")
        return lambda texts: [False] * len(texts)
    by_class = judges.class_judge(judge or judges.SENTIMENT_JUDGE, None, device)
    label = judges.judged_label(by_class, target)
    return lambda texts: [verdict == label for verdict in by_class.classify(texts)]


def compare_generators(
    texts: list[str],
    generators: Mapping[tuple[str, float | None], Generator],
    device: str | None,
    target: str | None = None,
    topic: str | None = None,
    judge: str | None = None,
    fluency_lm: str = FLUENCY_LM,
    subject_judge: str | None = None,
) -> Report:
    """`generators` are by their name and strength, and the first is the plain LM's."""
    hits, fluency = _hits(target, judge, topic, device), load_lm(fluency_lm, device=device, precision="fp32")
    if any(fluency.fingerprint == generator.lm.fingerprint for generator in generators.values()):
        raise UserError(f"{fluency.name} cannot judge its own fluency. Give another LM with --fluency_lm.")

    embedder = Embedder(subject_judge, device) if subject_judge else None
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
        if embedder:
            prompts = [sample.prompt for sample in samples]
            stays = judges.stays_on_subject(embedder, prompts, [sample.answer for sample in samples])
            row.update(share("on_subject", ((prompt, [hit, 1]) for prompt, hit in zip(prompts, stays, strict=True))))
        rows.append({k: v for k, v in row.items() if target or topic or not k.startswith("on_target")})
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
    is_judged = bool(target or topic)
    figure = plots.trade_off(rows, PLAIN, "on_target" if is_judged else "dist_2")
    parts: list[Table | Plot | Texts] = [
        Table("Comparison", rows, formats, note),
        Plot(f"{'Control' if is_judged else 'Diversity'} against fluency", figure, "Points are labelled by strength."),
        Texts("First samples", groups, "A token is shaded by how much steering raised its probability."),
    ]
    facts = {"LM": generators[PLAIN, None].lm.name, "Prompts": len(texts), "Perplexity under": fluency_lm}
    return Report("Comparison", facts | ({"On target means": target or topic} if is_judged else {}), parts)
