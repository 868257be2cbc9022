"""PPLM's experiments: B, BR, BC, BCR, weighted decoding and fine-tuning, judged from outside."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from steerlet.console import notice, quiet_repeats
from steerlet.data.settings import ReadSettings
from steerlet.errors import UserError
from steerlet.evaluation import judges, prefixes
from steerlet.evaluation.measures import Judged, measure
from steerlet.evaluation.report import write_report
from steerlet.evaluation.settings import Protocol
from steerlet.generation.diversity import is_varied
from steerlet.generation.generate import generate
from steerlet.generation.guides import Name, gather, split_weight, weighted_list
from steerlet.generation.options import Options
from steerlet.lm.frozen import FrozenLM, load_lm
from steerlet.models.attribute import Attribute
from steerlet.models.guides import load


@dataclass(frozen=True)
class Aim:
    """One target: the arguments of `generate` that steer to it, and the verdict that it wants or wants to avoid."""

    name: str
    guide: dict[str, Any]
    verdict: str
    is_away: bool


def _head_aims(
    name: Name | Attribute, targets: Sequence[str], judge: str | None, device: str | None
) -> tuple[list[Aim], judges.Judge, str]:
    head = name if isinstance(name, Attribute) else load(name, device=device)
    if not isinstance(head, Attribute):
        raise UserError(f"{name} is an {head.kind}, and `evaluate` takes heads and word lists. See its results.json.")
    labels = head.spec.labels
    poles = [
        max(graded, key=len)
        for end in ("positive", "negative")
        if (graded := [x for x in labels if x.casefold().endswith(end)])
    ]
    toxic = [f"{label}:-1" for label in labels if label.casefold() == "toxic"]
    chosen = [split_weight(target) for target in targets or poles or toxic or labels]
    chosen = [(labels[head.index(label)], weight) for label, weight in chosen]
    if judge is None and not poles:
        raise UserError("give a --judge that took no part in steering: a Hugging Face classifier, or another head.")
    judge = judge or judges.SENTIMENT_JUDGE
    judging = judges.class_judge(judge, head, device)
    aims = [
        Aim(
            f"{'not ' * (weight < 0)}{label}",
            {"attribute": (head, label, weight)},
            judges.judged_label(judging, label),
            weight < 0,
        )
        for label, weight in chosen
    ]
    return aims, judging, judge


def _word_aims(words: Sequence[Any], judge: str | None, device: str | None) -> tuple[list[Aim], judges.Judge, str]:
    lists = [weighted_list(choice) for choice in words]
    aims = [
        Aim(f"{'not ' * (weight < 0)}{one.name}", {"words": (one, weight)}, one.name, weight < 0)
        for one, weight in lists
    ]
    judge = judge or judges.TOPIC_JUDGE
    return aims, judges.TopicJudge(judge, [one.name for one, _ in lists], device), judge


def _ranked(samples: list[Judged], size: int) -> list[Judged]:
    """What `--candidates` would have chosen from each run of `size` samples."""
    pools = (samples[start : start + size] for start in range(0, len(samples), size))
    return [max(pool, key=lambda s: (is_varied(s.token_ids, Options().min_dist), s.guide_score)) for pool in pools]


@dataclass(frozen=True)
class _Bench:
    lm: FrozenLM
    judge: judges.Judge
    fluency: FrozenLM
    prompts: list[str]
    protocol: Protocol

    def run(self, aim: Aim, first_seed: int, **arguments: Any) -> list[Judged]:
        p = self.protocol
        given = {"lm": self.lm, "samples": p.samples, "max_new_tokens": p.max_new_tokens, **arguments}
        samples = generate(self.prompts, seed=p.seed + first_seed, **given)
        verdicts = self.judge([sample.text for sample in samples])
        surprises = [
            found
            for prompt, group in groupby(samples, key=lambda sample: sample.prompt)
            for found in judges.surprise(self.fluency, prompt, [sample.text for sample in group])
        ]
        return [
            # An empty text has said nothing, so it is never on target.
            Judged(
                aim.name,
                s.prompt,
                s.text,
                s.token_ids,
                sum(s.scores.values()),
                bool(s.text.strip()) and (verdict == aim.verdict) != aim.is_away,
                *found,
            )
            for s, verdict, found in zip(samples, verdicts, surprises, strict=True)
        ]


def evaluate(
    guide: Name | Attribute | None = None,
    *,
    words: Sequence[Any] = (),
    targets: Sequence[str] = (),
    fine_tuned: Sequence[Name] = (),
    prompts: Sequence[str] | None = None,
    source: str | None = None,
    reading: ReadSettings | None = None,
    lm: Name | FrozenLM | None = None,
    report: str | os.PathLike[str] | None = None,
    device: str | None = None,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Give a row of measures for each method, over all targets and for each.

    Args:
        guide: A head. Or give `words`, a list of word lists.
        targets: The head's "LABEL[:WEIGHT]" to steer to. By default both poles of a sentiment, or away from toxic.
        fine_tuned: An LM for each target, fine-tuned on it.
        prompts: By default the paper's prefixes, or openings cut from `source` as `reading` says.
        lm: The LM to steer. By default the head's.
        report: Where to write an HTML report.
        settings: The command's other flags, such as samples, strength and judge.
    """
    protocol = Protocol(**settings)
    if (guide is None) == (not words):
        raise UserError("give either a head's folder or --words.")
    aims, judge, judge_name = (
        _word_aims(words, protocol.judge, device)
        if guide is None
        else _head_aims(guide, targets, protocol.judge, device)
    )
    if fine_tuned and len(fine_tuned) != len(aims):
        raise UserError(f"give one --fine_tuned LM for each target, in order: {', '.join(aim.name for aim in aims)}.")
    if prompts is None and source is not None:
        avoided = {aim.guide["attribute"][1] for aim in aims if aim.is_away and "attribute" in aim.guide}
        prompts = prefixes.openings(source, reading or ReadSettings(), protocol.split, avoided, protocol.max_prompts)
    texts = list(prompts or (prefixes.TOPIC if words else prefixes.SENTIMENT))

    runs: dict[tuple[str, float | None], list[Judged]] = {}
    with quiet_repeats():
        model = gather(lm, None, aims[0].guide.get("attribute"), aims[0].guide.get("words"), device=device).lm
        baselines = [load_lm(name, device=device) for name in fine_tuned]
        bench = _Bench(model, judge, load_lm(protocol.fluency_lm, device=device), texts, protocol)
        if bench.fluency.fingerprint == model.fingerprint:
            raise UserError(f"{model.name} cannot judge its own fluency. Give another LM with --fluency_lm.")
        for number, aim in enumerate(aims):
            notice(f"Target {number + 1} of {len(aims)}: {aim.name}")
            plain = bench.run(aim, number, **aim.guide, strength=0)
            steered = bench.run(aim, number, **aim.guide, strength=protocol.strength)
            found: dict[tuple[str, float | None], list[Judged]] = {
                ("B", 0): plain,
                ("BR", 0): _ranked(plain, protocol.samples),
                ("BC", protocol.strength): steered,
                ("BCR", protocol.strength): _ranked(steered, protocol.samples),
                ("WD", protocol.strength): bench.run(
                    aim, number, **aim.guide, strength=protocol.strength, method="weighted"
                ),
            }
            if baselines:
                found["fine-tuned", None] = bench.run(aim, number, lm=baselines[number])
            for strength in sorted(set(protocol.strengths) - {0, protocol.strength}):
                for name, method in {"BC": "pplm", "WD": "weighted"}.items():
                    few = {"strength": strength, "method": method, "samples": protocol.curve_samples}
                    found[name, strength] = bench.run(aim, number, **aim.guide, **few)
            for key, samples in found.items():
                runs.setdefault(key, []).extend(samples)

    rows = [
        {
            "target": target,
            "method": method,
            "strength": strength,
            **measure([s for s in samples if target in (None, s.target)]),
        }
        for target in [None, *(aim.name for aim in aims if len(aims) > 1)]
        for (method, strength), samples in runs.items()
    ]
    if report is not None:
        facts = {"LM": model.name, "Targets": ", ".join(aim.name for aim in aims), "Judge": judge_name}
        facts.update(
            {
                "Perplexity under": protocol.fluency_lm,
                "Prompts": str(len(texts)),
                "Tokens in a sample": str(protocol.max_new_tokens),
            }
        )
        examples = {
            method: samples for (method, strength), samples in runs.items() if strength in (None, 0, protocol.strength)
        }
        write_report(Path(report).expanduser(), facts, rows, examples)
    return rows
