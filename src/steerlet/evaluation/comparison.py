"""Several ways of generating, on the same prompts and seed, in one table."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from steerlet.console import counted, notice
from steerlet.errors import UserError
from steerlet.evaluation import judges, plots
from steerlet.evaluation.damage import Damage
from steerlet.evaluation.measures import FORMATS, judged, measure, on_subject
from steerlet.evaluation.report import Passage, Plot, Report, Table, Texts
from steerlet.evaluation.settings import FLUENCY_LM, DamageSettings
from steerlet.evaluation.unfinished import keeping
from steerlet.generation.generator import Generator
from steerlet.generation.shifts import shaded
from steerlet.lm.loading import load_lm
from steerlet.locations import without_path
from steerlet.networks.text_models import Embedder

PLAIN = "plain"
_PROMPTS_SHOWN, _FEW_PROMPTS = 4, 10
_FORMATS = {"method": "", "strength": "g", "samples": ",", **FORMATS, "on_subject": ".0%", "tokens_per_second": ",.0f"}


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


def arm_label(name: str, strength: float | None) -> str:
    return name if strength is None else f"{name}, strength {strength:g}"


@contextmanager
def naming_arm(name: str) -> Iterator[None]:
    """A mistake that is found meanwhile says whose it is."""
    try:
        yield
    except UserError as error:
        raise UserError(f"in the arm {name!r}: {error}") from error


def check_arm(generator: Generator, prompts: list[str]) -> None:
    """Refuse now what would otherwise fail only in this arm's turn, after the others have run."""
    generator.prompts(prompts)
    if generator.resampler.server:
        generator.resampler.server.check()


class _Comparison:
    """The judges, and the rows of the arms that they have judged so far."""

    def __init__(
        self,
        texts: list[str],
        plain: Generator,
        device: str | None,
        target: str | None = None,
        topic: str | None = None,
        judge: Any = None,
        fluency_lm: str = FLUENCY_LM,
        **of_damage: Any,
    ) -> None:
        self.texts = texts
        self.hits = _hits(target, judge, topic, device)
        self.is_judged = bool(target or topic or judge)
        self.fluency = load_lm(fluency_lm, device=device, precision="fp32")

        settings = DamageSettings(**of_damage)
        self.damage: Damage | None = None
        self.embedder: Embedder | None = None
        if settings.damage:
            self.damage = Damage(settings, plain, self.fluency, device)
            self.embedder = self.damage.embedder
        elif settings.subject_judge:
            self.embedder = Embedder(settings.subject_judge, device)

        self.facts: dict[str, Any] = {
            "LM": without_path(plain.lm.name),
            "Prompts": len(texts),
            "Perplexity under": without_path(fluency_lm),
        }
        if (target or topic) and not callable(judge):
            usual_judge = judges.TOPIC_JUDGE if topic else judges.SENTIMENT_JUDGE
            self.facts["On target means"] = target or topic
            self.facts["Judge"] = without_path(judge or usual_judge)
        self.rows: list[dict[str, Any]] = []
        self.passages = [list[Passage]() for _ in texts[:_PROMPTS_SHOWN]]  # For each prompt, every arm's first sample

    def check(self, generator: Generator) -> None:
        if self.fluency.fingerprint == generator.lm.fingerprint:
            raise UserError(f"{self.fluency.name} cannot judge its own fluency. Give another LM with --fluency_lm.")
        check_arm(generator, self.texts)
        if self.damage:
            self.damage.check(generator)

    def add(self, name: str, strength: float | None, generator: Generator) -> None:
        """Run one arm."""
        generator.lm.warm_up()
        started = time.perf_counter()
        samples = list(generator.generate(self.texts))
        seconds = time.perf_counter() - started
        row = {
            "method": name,
            "strength": strength,
            "tokens_per_second": sum(len(sample.token_ids) for sample in samples) / seconds,
            "seconds_per_sample": seconds / len(samples),
            **measure(judged(samples, "", self.hits, self.fluency, generator.is_chat(self.texts))),
        }
        if not self.is_judged:
            row = {column: value for column, value in row.items() if not column.startswith("on_target")}
        if self.embedder:
            row.update(on_subject("on_subject", self.embedder, samples))
        if self.damage:
            row.update(self.damage.of(generator))
        first_samples = samples[:: generator.options.samples]
        for group, sample in zip(self.passages, first_samples, strict=False):
            group.append(Passage(arm_label(name, strength), sample.prompt, shaded(generator, sample)))
        self.rows.append(row)

    def finished(self) -> Report | None:
        return self.report() if self.rows else None

    def report(self) -> Report:
        note = "Brackets hold 95% intervals from resampling prompts. "
        note += "Repetition lowers perplexity, so read it beside Dist."
        if self.embedder:
            note += " A text is on its subject if it is nearer to its own prompt than to nine tenths of the others."
        effect, title = ("on_target", "Control") if self.is_judged else ("dist_2", "Diversity")
        figure = plots.trade_off(self.rows, PLAIN, effect)
        parts: list[Table | Plot | Texts] = [
            Table("Comparison", self.rows, _FORMATS, note),
            Plot(f"{title} against fluency", figure, "Points are labelled by strength."),
        ]
        if self.damage:
            measured = [{"kl": 0.0, **row} for row in self.rows if "kl" in row or row["method"] == PLAIN]
            figure = plots.trade_off(measured, PLAIN, effect, "kl")
            parts.append(self.damage.table(self.rows))
            parts.append(Plot(f"{title} against damage", figure, "Points are labelled by strength."))
        shading = "A token is shaded by how much steering raised its probability."
        parts.append(Texts("First samples", self.passages, shading))
        warnings = []
        if len(self.texts) < _FEW_PROMPTS:
            prompts = counted(len(self.texts), "prompts")
            warnings.append(f"With {prompts}, these figures and their intervals are mostly noise.")
        return Report("Comparison", self.facts, parts, warnings)


def compare_generators(
    texts: list[str], generators: Mapping[tuple[str, float | None], Generator], device: str | None, **judging: Any
) -> Report:
    """`generators` are by their name and strength, and the first is the plain LM's."""
    comparison = _Comparison(texts, generators[PLAIN, None], device, **judging)
    return run_arms(comparison, generators)


Arm = TypeVar("Arm", contravariant=True)


class Trial(Protocol[Arm]):
    """What judges arms one after another."""

    def check(self, arm: Arm, /) -> None: ...

    def add(self, name: str, strength: float | None, arm: Arm, /) -> None: ...

    def finished(self) -> Report | None: ...

    def report(self) -> Report: ...


def run_arms(trial: Trial[Arm], arms: Mapping[tuple[str, float | None], Arm]) -> Report:
    """Check every arm before the first one runs. If one fails later, the report of those that finished is kept."""
    for (name, _), arm in arms.items():
        with naming_arm(name):
            trial.check(arm)
    for (name, strength), arm in arms.items():
        label = arm_label(name, strength)
        notice(f"Writing: {label}")
        with keeping(trial.finished, f"the arm {label!r}"):
            trial.add(name, strength, arm)
    return trial.report()
