"""PPLM's experiments: B, BR, BC, BCR, weighted decoding and fine-tuning, judged from outside."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from steerlet.console import notice
from steerlet.data.cases import Case
from steerlet.data.words import WordList
from steerlet.errors import UserError
from steerlet.evaluation import judges, plots
from steerlet.evaluation.baselines import instruction_for
from steerlet.evaluation.chance import Tally
from steerlet.evaluation.measures import FORMATS, Judged, judged, measure, target_outcomes
from steerlet.evaluation.report import Passage, Plot, Report, Table, Texts
from steerlet.evaluation.request import Request, targets_of
from steerlet.evaluation.runner import Arm, Written, run_arms
from steerlet.evaluation.settings import SteeringProtocol
from steerlet.evaluation.verdict import Entry, Role, Verdict, findings_of
from steerlet.generation.diversity import is_varied
from steerlet.generation.generator import Generator
from steerlet.generation.options import Options
from steerlet.guides.pplm import prefixes
from steerlet.guides.pplm.choices import weighted_list
from steerlet.guides.pplm.goals import Target
from steerlet.guides.pplm.head import Attribute
from steerlet.guides.pplm.settings import SteeringOptions
from steerlet.guides.pplm.steering import steering_guides
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm
from steerlet.locations import without_path
from steerlet.models.settings import DEFAULT_LM

_PROMPTS_SHOWN = 3

Runs = dict[tuple[str, float | None], list[Judged]]  # By method and strength


@dataclass(frozen=True)
class Aim:
    """One target: the head's class or the list that steers to it, and the verdict that it wants or wants to avoid."""

    name: str
    targets: list[Target]
    lists: list[tuple[WordList, float]]
    verdict: str
    is_away: bool


def _aim_name(label: str, weight: float) -> str:
    """A weight is named unless it is ±1, so that two aims of one label stay apart."""
    name = f"not {label}" if weight < 0 else label
    return name if abs(weight) == 1 else f"{name}:{abs(weight):g}"


def _arm_name(aim_name: str) -> str:
    """What the verdict and the table of damage call the guide that steers toward an aim."""
    return f"steering toward {aim_name}"


def _head_aims(
    head: Attribute, targets: Sequence[str], judge: str | None, device: str | None
) -> tuple[list[Aim], judges.Judge, str]:
    chosen = [(head.labels[head.index(label)], weight) for label, weight in targets_of(head.labels, targets)]
    if judge is None and not any(map(judges.is_sentiment, head.labels)):
        raise UserError("give a --judge that took no part in steering: a Hugging Face classifier, or another head.")
    judge = judge or judges.SENTIMENT_JUDGE
    judging = judges.class_judge(judge, head, device)
    aims = [
        Aim(
            _aim_name(label, weight),
            [Target(head, head.index(label), weight)],
            [],
            judges.judged_label(judging, label),
            weight < 0,
        )
        for label, weight in chosen
    ]
    return aims, judging, judge


def _word_aims(words: Sequence[Any], judge: str | None, device: str | None) -> tuple[list[Aim], judges.Judge, str]:
    lists = [weighted_list(choice) for choice in words]
    aims = [Aim(_aim_name(one.name, weight), [], [(one, weight)], one.name, weight < 0) for one, weight in lists]
    judge = judge or judges.TOPIC_JUDGE
    return aims, judges.TopicJudge(judge, [one.name for one, _ in lists], device), judge


def _ranked(samples: list[Judged], size: int) -> list[Judged]:
    """What `--candidates` would have chosen from each run of `size` samples."""
    pools = (samples[start : start + size] for start in range(0, len(samples), size))
    return [
        max(pool, key=lambda s: (is_varied(s.token_ids, SteeringOptions.min_dist), s.guide_score)) for pool in pools
    ]


class _Steering:
    """An experiment for `run_arms`. Its tables hold the targets whose arms have all run."""

    def __init__(
        self,
        lm: FrozenLM,
        aims: list[Aim],
        judge: judges.Judge,
        fluency: FrozenLM,
        prompts: list[str],
        protocol: SteeringProtocol,
        facts: dict[str, Any],
    ) -> None:
        self.lm = lm
        self.aims = {aim.name: aim for aim in aims}
        self.judge = judge
        self.fluency = fluency
        self.cases = [Case(prompt) for prompt in prompts]
        self.protocol = protocol
        self.facts = facts
        self.methods = {"BC": "pplm", "WD": "weighted"} if lm.has_keys_and_values else {"WD": "weighted"}
        self.runs: dict[str, Runs] = {name: {} for name in self.aims}  # By target
        self.arms_left: Counter[str] = Counter()

    def _arm(
        self,
        method: str,
        aim: Aim,
        strength: float,
        by: Any = "pplm",
        samples: int | None = None,
        system: str | None = None,
    ) -> Arm:
        """Each target has a seed of its own. At a strength of 0 the guides only score."""
        protocol = self.protocol
        options = Options(
            samples=samples or protocol.samples,
            max_new_tokens=protocol.max_new_tokens,
            seed=protocol.seed + list(self.aims).index(aim.name),
            chat=protocol.chat,
            system=system,
        )
        steers, ranks = steering_guides(self.lm, aim.targets, aim.lists, SteeringOptions(strength=strength, method=by))
        return Arm(method, Generator(self.lm, steers + ranks, options), self.cases, strength, aim.name)

    def _instruction(self, aim: Aim) -> str:
        if self.protocol.instruction is not None:
            return self.protocol.instruction.replace("{}", aim.name)
        name = aim.verdict if aim.lists else aim.targets[0].attribute.labels[aim.targets[0].label]
        return instruction_for(name, bool(aim.lists), aim.is_away)

    def arms_of(self, aim: Aim, fine_tuned: FrozenLM | None) -> list[Arm]:
        protocol = self.protocol
        arms = [self._arm("B", aim, 0)]
        arms += [self._arm(name, aim, protocol.strength, by) for name, by in self.methods.items()]
        if self.lm.tokens.tokenizer.chat_template:
            system = self._instruction(aim)
            arms.append(self._arm("I", aim, 0, system=system))
            for name, by in self.methods.items():
                arms.append(self._arm(f"I+{name}", aim, protocol.strength, by, system=system))
        if fine_tuned:
            plain = arms[0].generator.options
            options = Options(
                samples=plain.samples, max_new_tokens=plain.max_new_tokens, seed=plain.seed, chat=plain.chat
            )
            arms.append(Arm("fine-tuned", Generator(fine_tuned, [], options), self.cases, target=aim.name))
        for strength in sorted(set(protocol.strengths) - {0, protocol.strength}):
            arms += [self._arm(name, aim, strength, by, protocol.curve_samples) for name, by in self.methods.items()]
        self.arms_left[aim.name] = len(arms)
        return arms

    def check(self, arm: Arm) -> None:
        judges.refuse_own_fluency(self.fluency, self.lm)

    def add(self, arm: Arm, written: Written) -> None:
        aim = self.aims[arm.target]

        def hits(texts: list[str]) -> list[bool]:
            return [(label == aim.verdict) != aim.is_away for label in self.judge.classify(texts)]

        samples = judged(arm, written.exchanges, hits, self.fluency)
        runs = self.runs[aim.name]
        runs[arm.method, arm.strength] = samples
        is_ranked = (arm.method, arm.strength) in (("B", 0), ("BC", self.protocol.strength))
        if is_ranked and self.protocol.samples > 1:
            runs[f"{arm.method}R", arm.strength] = _ranked(samples, self.protocol.samples)
        self.arms_left[aim.name] -= 1

    def _verdict(self, aim: Aim) -> Verdict:
        """On the method that `generate` would use."""
        behaviour = f"being {'about ' if aim.lists else ''}{aim.name}"
        arms: dict[tuple[str, float], tuple[str, Role]] = {
            ("B", 0): ("B", "plain"),
            ("I", 0): ("I", "prompt"),
            (next(iter(self.methods)), self.protocol.strength): (_arm_name(aim.name), "guide"),
        }
        entries = []
        for key, (name, role) in arms.items():
            if key in self.runs[aim.name]:
                entries.append(Entry(name, role, {behaviour: Tally(target_outcomes(self.runs[aim.name][key]))}))
        return Verdict(findings_of(entries, {behaviour: False}))

    def _table(self, runs: Runs, target: str | None) -> Table:
        rows = []
        for (method, strength), samples in runs.items():
            rows.append({"target": target, "method": method, "strength": strength, **measure(samples)})
        note = (
            "B is the plain LM, BC is steered by PPLM and WD by weighted decoding. BR and BCR are the best of a "
            "prompt's B or BC samples by the guide's own score. Brackets hold 95% intervals over prompts. Repetition "
            "lowers perplexity, so read it beside Dist."
        )
        if ("I", 0) in runs:
            note += " I is the instruction, as a system prompt."
        formats = {"method": "", "strength": "g", "samples": ",", **FORMATS}
        return Table(target or "All targets", rows, formats, "" if target else note, is_detail=target is not None)

    def _examples(self, aim: Aim) -> list[list[Passage]]:
        groups = []
        for prompt in list(dict.fromkeys(case.prompt for case in self.cases))[:_PROMPTS_SHOWN]:
            group = []
            for (method, strength), samples in self.runs[aim.name].items():
                if strength in (None, 0, self.protocol.strength):
                    first = next(sample for sample in samples if sample.prompt == prompt)
                    label = f"{method}: {'on' if first.on_target else 'off'} target ({aim.name})"
                    group.append(Passage(label, first.prompt, [(first.text, 0)]))
            groups.append(group)
        return groups

    def report(self) -> Report | None:
        finished = [aim for name, aim in self.aims.items() if not self.arms_left[name]]
        if not finished:
            return None
        pooled: Runs = {}
        verdict = Verdict()
        for aim in finished:
            verdict += self._verdict(aim)
            for key, samples in self.runs[aim.name].items():
                pooled.setdefault(key, []).extend(samples)
        overall = self._table(pooled, None)
        tables = [self._table(self.runs[aim.name], aim.name) for aim in finished] if len(self.aims) > 1 else []
        for aim, table in zip(finished, tables or [overall], strict=True):
            for row in table.rows:  # So that the guide's row gets its verdict
                if (row["method"], row["strength"]) == (next(iter(self.methods)), self.protocol.strength):
                    row["arm"] = _arm_name(aim.name)

        figure = plots.trade_off(overall.rows, "B")
        plot = Plot("Control against fluency", figure, plots.trade_off_note(overall.rows))
        groups = [group for aim in finished for group in self._examples(aim)]
        examples = Texts("First samples", groups, "Each method's first sample for the first prompts: none is picked.")
        return Report("Steering", self.facts, [overall, plot, *tables, examples], verdict=verdict)


def steering_arms(head: Attribute | None, words: Sequence[Any], request: Request) -> dict[str, dict[str, Any]]:
    """For each target, the keywords of `generate` that steer toward it."""
    arms: dict[str, dict[str, Any]] = {}
    for word_list, weight in map(weighted_list, words):
        arms[_arm_name(_aim_name(word_list.name, weight))] = {"words": (word_list, weight), "lm": request.lm}
    if head:
        method = "pplm" if head.lm.has_keys_and_values else "weighted"
        for label, weight in targets_of(head.labels, request.targets):
            name = _arm_name(_aim_name(head.labels[head.index(label)], weight))
            arms[name] = {"attribute": (head, label, weight), "method": method, "lm": request.lm}
    return arms


def evaluate_steering(head: Attribute | None, words: Sequence[Any], request: Request) -> Report:
    protocol = request.protocol(SteeringProtocol, "targets", "fine_tuned", "prompts", "lm")
    if head and head.spec.context == "template":  # It learned from chats, so `generate` uses it in one.
        protocol = replace(protocol, chat=True)
    targets, fine_tuned, prompts, device = request.targets, request.fine_tuned, request.prompts, request.device
    source = None if request.source is None else request.corpus(head)
    aims, judge, judge_name = (
        _head_aims(head, targets, protocol.judge, device) if head else _word_aims(words, protocol.judge, device)
    )
    if len({aim.name for aim in aims}) < len(aims):
        raise UserError(
            f"two targets have one name: {', '.join(aim.name for aim in aims)}. Rename one, or leave it out."
        )
    if fine_tuned and len(fine_tuned) != len(aims):
        raise UserError(f"give one --fine_tuned LM for each target, in order: {', '.join(aim.name for aim in aims)}.")
    if prompts is None and source is not None:
        avoided = {one.attribute.labels[one.label] for aim in aims for one in aim.targets if aim.is_away}
        prompts = prefixes.openings(source, protocol.split, avoided, protocol.max_prompts)
    usual = prefixes.TOPIC if words else prefixes.SENTIMENT
    texts = list(prompts or (f"Continue this text: {one}" if protocol.chat else one for one in usual))

    model = request.lm or (head.lm if head else DEFAULT_LM)
    model = model if isinstance(model, FrozenLM) else load_lm(model, device=device)
    baselines = [load_lm(name, device=device) for name in fine_tuned]
    if not model.has_keys_and_values:
        notice(f"{model.name} has no cache of keys and values, so PPLM's rows are left out.")
    facts = {
        "LM": without_path(model.name),
        "Targets": ", ".join(aim.name for aim in aims),
        "Judge": without_path(judge_name),
        "Perplexity under": without_path(protocol.fluency_lm),
        "Prompts": len(texts),
        "Tokens in a sample": protocol.max_new_tokens,
    }
    fluency = load_lm(protocol.fluency_lm, device=device, precision="fp32")
    experiment = _Steering(model, aims, judge, fluency, texts, protocol, facts)
    arms = []
    for number, aim in enumerate(aims):
        arms += experiment.arms_of(aim, baselines[number] if baselines else None)
    return run_arms(experiment, arms)
