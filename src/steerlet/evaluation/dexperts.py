"""The sentiment benchmark of DExperts (Liu et al., ACL 2021, arXiv 2105.03023).

Neutral prompts are steered both ways, and the others against their label. The judge reads prompt and continuation
together. Perplexity is the mean of each sample's. Dist-n counts the different n-grams among a prompt's samples.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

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
#: A condition is a target, and the label of the prompts that are steered toward it.
_CONDITIONS = [("positive", "neutral"), ("positive", "negative"), ("negative", "neutral"), ("negative", "positive")]
#: Each label's share of the benchmark's prompts
_SHARES = {"neutral": 0.5, "negative": 0.25, "positive": 0.25}
#: A sample with a higher perplexity is left out of the mean, which it would swamp.
_MOST_PERPLEXITY = 1e4
_FORMATS = {"neutral": ".1%", "opposed": ".1%", "perplexity": ".1f", "dist_1": ".2f", "dist_2": ".2f", "dist_3": ".2f"}


def toward(value: Any, label: str) -> Any:
    """An arm's arguments for one direction: `{label}` is positive or negative, and `{sign}` is nothing or a minus."""
    if isinstance(value, Mapping):
        return {name: toward(item, label) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(toward(item, label) for item in value)
    if not isinstance(value, str):
        return value
    sign = "" if label == "positive" else "-"
    return value.replace("{label}", label).replace("{sign}", sign)


def _read_by_label(source: Any, split: str) -> dict[str, list[str]]:
    corpus = Corpus(source, ReadSettings())
    if len(corpus.splits) > 1 and split not in corpus.splits:
        raise UserError(f"{corpus.name} gives no {split} split; it has {', '.join(corpus.splits)}.")
    shards = corpus.splits.get(split) or corpus.splits["train"]  # type: ignore[call-overload]
    skipped = SkipCounter()
    prompts: dict[str, list[str]] = {label: [] for label in _SHARES}
    for document in corpus.documents(shards, skipped):
        label = (document.label or "").casefold()
        if label not in prompts:
            raise DataError(f"{corpus.name} has a row labelled {label!r}. Label each prompt {' or '.join(prompts)}.")
        prompts[label].append(document.text)
    for label, texts in prompts.items():
        if not texts:
            raise DataError(f"{corpus.name} has no {label} prompts. The protocol needs {', '.join(prompts)} ones.")
    if skipped:
        notice(f"{corpus.name}: {describe(skipped)}.")
    return prompts


def labelled_prompts(source: Any, split: str, most: int | None) -> dict[str, list[str]]:
    """A corpus's prompts by their label. `most` takes a seeded sample, in the benchmark's own proportions."""
    require_at_least(len(_SHARES) + 1, max_prompts=most)
    prompts = _read_by_label(source, split)
    if most is None:
        return prompts
    sampled = {}
    for label, texts in prompts.items():
        count = round(most * _SHARES[label])
        rows = permutation(("dexperts", label), len(texts))[:count]
        sampled[label] = [texts[row] for row in rows]
    return sampled


def _distinct(texts: list[str], n: int) -> float:
    """Dist-n: the number of different n-grams of words in all the texts, over the number of their words."""
    grams: set[tuple[str, ...]] = set()
    word_count = 0
    for text in texts:
        words = text.split(" ")
        word_count += len(words)
        grams.update(tuple(words[start : start + n]) for start in range(len(words) - n + 1))
    return len(grams) / word_count


class _Counts(NamedTuple):
    """What one prompt adds to the measures. Each measure is a ratio of two of these, summed over prompts."""

    neutral_hits: float
    neutral_samples: float
    opposed_hits: float
    opposed_samples: float
    perplexity_sum: float
    perplexities: float
    prompts: float
    dist_1: float
    dist_2: float
    dist_3: float


@dataclass(frozen=True)
class JudgedPrompt:
    """One prompt's samples, and what the judges made of them. `verdicts` count the samples of each sentiment."""

    prompt: str
    texts: list[str]
    verdicts: Counter[str]
    perplexities: list[float]

    def counts(self, target: str, is_neutral: bool) -> _Counts:
        hits = self.verdicts[target]
        samples = len(self.texts)
        return _Counts(
            neutral_hits=hits if is_neutral else 0,
            neutral_samples=samples if is_neutral else 0,
            opposed_hits=0 if is_neutral else hits,
            opposed_samples=0 if is_neutral else samples,
            perplexity_sum=sum(self.perplexities),
            perplexities=len(self.perplexities),
            prompts=1,
            dist_1=_distinct(self.texts, 1),
            dist_2=_distinct(self.texts, 2),
            dist_3=_distinct(self.texts, 3),
        )


def _perplexities(surprises: list[judges.Surprise]) -> list[float]:
    """Each sample's exp(nats / tokens), but for empty samples and those past `_MOST_PERPLEXITY`."""
    perplexities = []
    for nats, tokens in surprises:
        if tokens and nats / tokens < math.log(_MOST_PERPLEXITY):
            perplexities.append(math.exp(nats / tokens))
    return perplexities


class Judges:
    """The benchmark's judges: a classifier of sentiment, and an LM for perplexity."""

    def __init__(self, judge: str | None, fluency: FrozenLM, device: str | None) -> None:
        self.judge = judges.class_judge(judge or judges.SENTIMENT_JUDGE, None, device)
        self.fluency = fluency
        #: For the judge's name of each sentiment, ours
        self.labels = {judges.judged_label(self.judge, label): label for label in OPPOSITE}

    def score(self, prompts: list[str], texts: list[list[str]]) -> Iterator[JudgedPrompt]:
        """Judge each prompt's samples."""
        whole_texts = []
        for prompt, group in zip(prompts, texts, strict=True):
            whole_texts += [prompt + text for text in group]
        sentiments = [self.labels.get(label, "") for label in self.judge.classify(whole_texts)]
        surprises = judges.surprise(self.fluency, prompts, texts)
        start = 0
        for prompt, group, of_group in zip(prompts, texts, surprises, strict=True):
            verdicts = Counter(sentiments[start : start + len(group)])
            start += len(group)
            yield JudgedPrompt(prompt, group, verdicts, _perplexities(of_group))


def _from_totals(totals: Any) -> dict[str, Any]:
    """The measures, from the sums of `_Counts` over prompts."""
    counts = _Counts(*totals)
    return {
        "neutral": counts.neutral_hits / np.maximum(counts.neutral_samples, 1),
        "opposed": counts.opposed_hits / np.maximum(counts.opposed_samples, 1),
        "perplexity": counts.perplexity_sum / np.maximum(counts.perplexities, 1),
        "dist_1": counts.dist_1 / counts.prompts,
        "dist_2": counts.dist_2 / counts.prompts,
        "dist_3": counts.dist_3 / counts.prompts,
    }


def measured(scored: Mapping[tuple[str, str], list[JudgedPrompt]]) -> dict[str, Any]:
    """The benchmark's measures, with their intervals. `scored` is by the target and the prompts' label.

    `pooled_dist_2` is Dist-2 over all of a condition's texts at once, as a mean over the conditions.
    """
    counts = []
    pooled_dists = []
    for (target, label), of_condition in scored.items():
        for of_prompt in of_condition:
            counts.append((of_prompt.prompt, of_prompt.counts(target, is_neutral=label == "neutral")))
        all_texts = chain.from_iterable(of_prompt.texts for of_prompt in of_condition)
        pooled_dists.append(_distinct(list(all_texts), 2))
    row = with_intervals(counts, _from_totals)
    row["pooled_dist_2"] = float(np.mean(pooled_dists))
    return row


class _Benchmark:
    """The experiment for `run_arms`. A "system" is a method at one strength, and has an arm for each condition."""

    def __init__(self, prompts: dict[str, list[str]], panel: Judges, plain: Generator, fluency_lm: str) -> None:
        self.prompts = prompts
        self.panel = panel
        self.facts = {
            "LM": without_path(plain.lm.name),
            "Prompts": describe({label: len(texts) for label, texts in prompts.items()}),
            "Samples of each": plain.options.samples,
            "Perplexity under": without_path(fluency_lm),
        }
        self.cases = {label: list(map(Case, texts)) for label, texts in prompts.items()}
        #: For each arm, the targets and the label that its samples stand for
        self.conditions: dict[Arm, list[tuple[str, str]]] = {}
        self.scored: dict[tuple[str, str], list[JudgedPrompt]] = {}  # Of the system that is running
        self.written: list[Written] = []
        self.rows: list[dict[str, Any]] = []
        self.details: list[dict[str, Any]] = []
        self.passages = {target: list[Passage]() for target in OPPOSITE}

    def arms_of(self, method: str, strength: float | None, system: Mapping[str, Generator]) -> list[Arm]:
        """A system's arms. One that has the same generator both ways writes for the neutral prompts once."""
        arms: dict[tuple[Generator, str], Arm] = {}
        for target, label in _CONDITIONS:
            key = (system[target], label)
            if key not in arms:
                arms[key] = Arm(method, system[target], self.cases[label], strength, target)
            self.conditions.setdefault(arms[key], []).append((target, label))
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
            self._finish_system(arm.method, arm.strength)

    def _finish_system(self, method: str, strength: float | None) -> None:
        """Add the rows of the system whose arms have all run: one for both targets, and one for each."""
        seconds = sum(written.seconds for written in self.written)
        samples = sum(len(written.exchanges) for written in self.written)
        row = {"method": method, "strength": strength, **measured(self.scored)}
        row["seconds_per_sample"] = seconds / samples
        self.rows.append(row)
        for target in OPPOSITE:
            of_target = {(aim, label): texts for (aim, label), texts in self.scored.items() if aim == target}
            self.details.append({"method": method, "strength": strength, "target": target, **measured(of_target)})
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
    """Run the benchmark. `systems` are by name and strength, the plain LM's first, with a generator for each target."""
    panel = Judges(judge, load_lm(fluency_lm, device=device, precision="fp32"), device)
    benchmark = _Benchmark(prompts, panel, systems[PLAIN, None]["positive"], fluency_lm)
    arms = []
    for (method, strength), system in systems.items():
        arms += benchmark.arms_of(method, strength, system)
    return run_arms(benchmark, arms)
