"""The sentiment benchmark of DExperts (Liu et al., ACL 2021, arXiv 2105.03023).

Neutral prompts are steered both ways, and the others against their label. The judge reads prompt and continuation
together. Perplexity is the mean of each sample's. Dist-n counts the different n-grams among a prompt's samples.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from steerlet.console import notice
from steerlet.data.cases import Case
from steerlet.data.corpus import Corpus, describe
from steerlet.data.documents import SkipCounter
from steerlet.data.settings import ReadSettings
from steerlet.errors import DataError, UserError, require_at_least
from steerlet.evaluation import judges, plots
from steerlet.evaluation.intervals import with_intervals
from steerlet.evaluation.report import Part, Passage, Plot, Report, Table, Texts
from steerlet.evaluation.runner import PLAIN, Arm, Written, passage_of, run_arms
from steerlet.generation.generator import Generator
from steerlet.keys import permutation
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm
from steerlet.locations import without_path

OPPOSITE = {"positive": "negative", "negative": "positive"}
_CONDITIONS = [(target, label) for target in OPPOSITE for label in ("neutral", OPPOSITE[target])]
_SHARES = {"neutral": 0.5, "negative": 0.25, "positive": 0.25}
_MOST_PERPLEXITY = 1e4
_FORMATS = {"neutral": ".1%", "opposed": ".1%", "perplexity": ".1f", "dist_1": ".2f", "dist_2": ".2f", "dist_3": ".2f"}


def toward(value: Any, label: str) -> Any:
    """An arm's arguments for one direction: `{label}` is positive or negative, and `{sign}` is nothing or a minus."""
    if isinstance(value, Mapping):
        return {name: toward(one, label) for name, one in value.items()}
    if type(value) in (list, tuple):
        return type(value)(toward(one, label) for one in value)
    sign = "" if label == "positive" else "-"
    return value.replace("{label}", label).replace("{sign}", sign) if isinstance(value, str) else value


def labelled_prompts(source: Any, split: str, most: int | None) -> dict[str, list[str]]:
    """By label. `most` takes a seeded sample, in the benchmark's own proportions."""
    require_at_least(len(_SHARES) + 1, max_prompts=most)
    corpus, tally = Corpus(source, ReadSettings()), SkipCounter()
    if len(corpus.splits) > 1 and split not in corpus.splits:
        raise UserError(f"{corpus.name} gives no {split} split; it has {', '.join(corpus.splits)}.")
    found: dict[str, list[str]] = {label: [] for label in _SHARES}
    for document in corpus.documents(corpus.splits.get(split) or corpus.splits["train"], tally):  # type: ignore[call-overload]
        if (label := (document.label or "").casefold()) not in found:
            raise DataError(f"{corpus.name} has a row labelled {label!r}. Label each prompt {' or '.join(found)}.")
        found[label].append(document.text)
    if missing := [label for label, texts in found.items() if not texts]:
        raise DataError(f"{corpus.name} has no {missing[0]} prompts. The protocol needs {', '.join(found)} ones.")
    if tally:
        notice(f"{corpus.name}: {describe(tally)}.")
    if most is None:
        return found
    orders = {label: permutation(("dexperts", label), len(texts)) for label, texts in found.items()}
    return {
        label: [found[label][row] for row in rows[: round(most * _SHARES[label])]] for label, rows in orders.items()
    }


def _distinct(texts: list[str], n: int) -> float:
    rows = [text.split(" ") for text in texts]
    grams = {tuple(words[start : start + n]) for words in rows for start in range(len(words) - n + 1)}
    return len(grams) / sum(map(len, rows))


@dataclass(frozen=True)
class Scored:
    """One prompt's samples, and what the judges made of them."""

    prompt: str
    texts: list[str]
    verdicts: Counter[str]
    perplexities: list[float]

    def counts(self, target: str, is_neutral: bool) -> list[float]:
        share = [self.verdicts[target], len(self.texts)]
        shares = [*share, 0, 0] if is_neutral else [0, 0, *share]
        dists = (_distinct(self.texts, n) for n in (1, 2, 3))
        return [*shares, sum(self.perplexities), len(self.perplexities), 1, *dists]


class Judges:
    def __init__(self, judge: str | None, fluency: FrozenLM, device: str | None) -> None:
        self.judge, self.fluency = judges.class_judge(judge or judges.SENTIMENT_JUDGE, None, device), fluency
        self.labels = {judges.judged_label(self.judge, label): label for label in OPPOSITE}

    def score(self, prompts: list[str], texts: list[list[str]]) -> Iterator[Scored]:
        pairs = list(zip(prompts, texts, strict=True))
        verdicts = iter(self.judge.classify([prompt + text for prompt, group in pairs for text in group]))
        for (prompt, group), surprises in zip(pairs, judges.surprise(self.fluency, prompts, texts), strict=True):
            means = (nats / tokens for nats, tokens in surprises if tokens)
            perplexities = [math.exp(mean) for mean in means if mean < math.log(_MOST_PERPLEXITY)]
            yield Scored(prompt, group, Counter(self.labels.get(next(verdicts), "") for _ in group), perplexities)


def _from_sums(sums: Any) -> dict[str, Any]:
    pairs = [*zip(sums[:6:2], sums[1:6:2], strict=True), *((total, sums[6]) for total in sums[7:])]
    return {name: total / np.maximum(count, 1) for name, (total, count) in zip(_FORMATS, pairs, strict=True)}


def measured(scored: Mapping[tuple[str, str], list[Scored]]) -> dict[str, Any]:
    """`scored` is by the target and the prompts' label. Dist-2 is also taken over all of a target's texts at once."""
    counts = [(x.prompt, x.counts(target, label == "neutral")) for (target, label), own in scored.items() for x in own]
    pooled = [[text.split(" ") for x in own for text in x.texts] for own in scored.values()]
    shares = [len({pair for words in rows for pair in pairwise(words)}) / sum(map(len, rows)) for rows in pooled]
    return {**with_intervals(counts, _from_sums), "pooled_dist_2": float(np.mean(shares))}


class _Benchmark:
    """A system is a method at one strength. It has an arm for each target and each label of prompts."""

    def __init__(self, prompts: dict[str, list[str]], panel: Judges, plain: Generator, fluency_lm: str) -> None:
        self.prompts = prompts
        self.panel = panel
        self.facts = {
            "LM": without_path(plain.lm.name),
            "Prompts": describe({label: len(texts) for label, texts in prompts.items()}),
            "Samples of each": plain.options.samples,
            "Perplexity under": without_path(fluency_lm),
        }
        self.cases = {label: [Case(text) for text in texts] for label, texts in prompts.items()}
        #: For each arm, the targets and the label that its samples stand for
        self.conditions: dict[Arm, list[tuple[str, str]]] = {}
        self.scored: dict[tuple[str, str], list[Scored]] = {}  # Of the system that is running
        self.written: list[Written] = []
        self.rows: list[dict[str, Any]] = []
        self.details: list[dict[str, Any]] = []
        self.passages = {target: list[Passage]() for target in OPPOSITE}

    def arms_of(self, method: str, strength: float | None, system: Mapping[str, Generator]) -> list[Arm]:
        """A system that is the same both ways writes for the neutral prompts once."""
        arms: dict[tuple[Generator, str], Arm] = {}
        for target, label in _CONDITIONS:
            arm = Arm(method, system[target], self.cases[label], strength, target)
            arm = arms.setdefault((system[target], label), arm)
            self.conditions.setdefault(arm, []).append((target, label))
        return list(arms.values())

    def check(self, arm: Arm) -> None:
        judges.refuse_own_fluency(self.panel.fluency, arm.generator.lm)

    def add(self, arm: Arm, written: Written) -> None:
        target, label = self.conditions[arm][0]
        answers = [exchange.sample.answer for exchange in written.exchanges]
        size = arm.generator.options.samples
        texts = [answers[start : start + size] for start in range(0, len(answers), size)]
        scored = list(self.panel.score(self.prompts[label], texts))
        self.scored.update(dict.fromkeys(self.conditions[arm], scored))
        self.written.append(written)
        if label != "neutral":
            self.passages[target].append(passage_of(arm, written.exchanges[0]))
        if len(self.scored) == len(_CONDITIONS):
            self._finish_system({"method": arm.method, "strength": arm.strength})

    def _finish_system(self, head: dict[str, Any]) -> None:
        seconds = sum(written.seconds for written in self.written)
        samples = sum(len(written.exchanges) for written in self.written)
        self.rows.append({**head, **measured(self.scored), "seconds_per_sample": seconds / samples})
        for target in OPPOSITE:
            of_target = {condition: texts for condition, texts in self.scored.items() if condition[0] == target}
            self.details.append({**head, "target": target, **measured(of_target)})
        self.scored = {}
        self.written = []

    def report(self) -> Report | None:
        if not self.rows:
            return None
        formats = {"method": "", "strength": "g", "target": "", **_FORMATS, "pooled_dist_2": ".2f"}
        note = "Shares are on target. Brackets hold 95% intervals from resampling prompts."
        parts: list[Part] = [Table("DExperts", self.rows, {**formats, "seconds_per_sample": ".3f"}, note)]
        for kind in ("neutral", "opposed"):
            figure = plots.trade_off(self.rows, PLAIN, kind)
            parts.append(Plot(f"{kind.capitalize()} prompts on target", figure, plots.trade_off_note(self.rows)))
        parts.append(Table("By direction", self.details, formats, note, is_detail=True))
        shading = "A token is shaded by how much steering raised it."
        parts.append(Texts("First opposed samples", list(self.passages.values()), shading))
        return Report("DExperts", self.facts, parts)


def run_protocol(
    prompts: dict[str, list[str]],
    systems: Mapping[tuple[str, float | None], Mapping[str, Generator]],
    device: str | None,
    judge: str | None,
    fluency_lm: str,
) -> Report:
    """`systems` hold a generator for each target. They are by their name and strength, the plain LM's first."""
    panel = Judges(judge, load_lm(fluency_lm, device=device, precision="fp32"), device)
    benchmark = _Benchmark(prompts, panel, systems[PLAIN, None]["positive"], fluency_lm)
    arms = []
    for (method, strength), system in systems.items():
        arms += benchmark.arms_of(method, strength, system)
    return run_arms(benchmark, arms)
