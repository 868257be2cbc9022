"""PPLM's experiments: B, BR, BC, BCR, weighted decoding and fine-tuning, judged from outside."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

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
from steerlet.evaluation.source import Source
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


class MethodAtStrength(NamedTuple):
    """What names a row of the tables: the paper's name of a method, and its strength."""

    method: str
    strength: float | None


Runs = dict[MethodAtStrength, list[Judged]]
Algorithm = Literal["pplm", "weighted"]

_PLAIN_RUN = MethodAtStrength("B", 0)
_INSTRUCTED_RUN = MethodAtStrength("I", 0)


@dataclass(frozen=True)
class SteeringTarget:
    """One target: the head's class or the list that steers to it, and the judge's label that it wants or avoids."""

    name: str
    targets: list[Target]
    lists: list[tuple[WordList, float]]
    judges_label: str
    is_away: bool


class _JudgedAims(NamedTuple):
    """An evaluation's targets, and the judge of whether a text meets them."""

    aims: list[SteeringTarget]
    judge: judges.Judge
    judge_name: str


def _aim_name(label: str, weight: float) -> str:
    """A target's name. It holds any weight but ±1, so that two aims of one label stay apart."""
    name = f"not {label}" if weight < 0 else label
    return name if abs(weight) == 1 else f"{name}:{abs(weight):g}"


def _arm_name(aim_name: str) -> str:
    """What the verdict and the table of damage call the guide that steers toward an aim."""
    return f"steering toward {aim_name}"


def _weighted_labels(head: Attribute, targets: Sequence[str]) -> list[tuple[str, float]]:
    """Each target's label, as the head spells it, and its weight."""
    return [(head.labels[head.index(label)], weight) for label, weight in targets_of(head.labels, targets)]


def _head_aims(head: Attribute, targets: Sequence[str], judge_name: str | None, device: str | None) -> _JudgedAims:
    """What to steer to with a head, for each "LABEL[:WEIGHT]" of `targets`, and the judge of whether that worked."""
    weighted_labels = _weighted_labels(head, targets)
    if not judge_name and not any(map(judges.is_sentiment, head.labels)):
        raise UserError("give a --judge that took no part in steering: a Hugging Face classifier, or another head.")
    if not judge_name:
        judge_name = judges.SENTIMENT_JUDGE
    judge = judges.class_judge(judge_name, head, device)
    aims = []
    for label, weight in weighted_labels:
        head_class = Target(head, head.index(label), weight)
        aim = SteeringTarget(
            name=_aim_name(label, weight),
            targets=[head_class],
            lists=[],
            judges_label=judges.judged_label(judge, label),
            is_away=weight < 0,
        )
        aims.append(aim)
    return _JudgedAims(aims, judge, judge_name)


def _word_aims(words: Sequence[Any], judge_name: str | None, device: str | None) -> _JudgedAims:
    aims = []
    for choice in words:
        word_list, weight = weighted_list(choice)
        name = _aim_name(word_list.name, weight)
        aims.append(SteeringTarget(name, [], [(word_list, weight)], word_list.name, is_away=weight < 0))
    if not judge_name:
        judge_name = judges.TOPIC_JUDGE
    topics = [aim.judges_label for aim in aims]
    return _JudgedAims(aims, judges.TopicJudge(judge_name, topics, device), judge_name)


def _rank(sample: Judged) -> tuple[bool, float]:
    """The paper's order among samples: repetitive ones come last, and otherwise the guide's score decides."""
    return is_varied(sample.token_ids, SteeringOptions.min_dist), sample.guide_score


def _best_of_each_pool(samples: list[Judged], size: int) -> list[Judged]:
    """What `--candidates` would have chosen from each run of `size` samples."""
    return [max(samples[start : start + size], key=_rank) for start in range(0, len(samples), size)]


class _Steering:
    """An experiment for `run_arms`. Its tables hold the targets whose arms have all run."""

    def __init__(
        self,
        lm: FrozenLM,
        aims: list[SteeringTarget],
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
        self.methods: dict[str, Algorithm] = {"BC": "pplm", "WD": "weighted"}
        if not lm.has_keys_and_values:
            del self.methods["BC"]
        # The verdict is on the method that `generate` would use.
        self.judged_run = MethodAtStrength(next(iter(self.methods)), protocol.strength)
        self.runs: dict[str, Runs] = {name: {} for name in self.aims}  # By target
        self.arms_left: Counter[str] = Counter()

    def _arm(
        self,
        method: str,
        aim: SteeringTarget,
        strength: float,
        algorithm: Algorithm = "pplm",
        samples: int | None = None,
        system: str | None = None,
    ) -> Arm:
        """One method's arm for a target, each of which has a seed of its own. At strength 0 the guides only score."""
        protocol = self.protocol
        options = Options(
            samples=protocol.samples if samples is None else samples,
            max_new_tokens=protocol.max_new_tokens,
            seed=protocol.seed + list(self.aims).index(aim.name),
            chat=protocol.chat,
            system=system,
        )
        guides = steering_guides(self.lm, aim.targets, aim.lists, SteeringOptions(strength=strength, method=algorithm))
        generator = Generator(self.lm, guides.steering + guides.ranking, options)
        return Arm(method, generator, self.cases, strength, aim.name)

    def _instruction(self, aim: SteeringTarget) -> str:
        """The system prompt that asks for a target."""
        if self.protocol.instruction is not None:
            return self.protocol.instruction.replace("{}", aim.name)
        if aim.lists:
            return instruction_for(aim.judges_label, is_topic=True, is_away=aim.is_away)
        target = aim.targets[0]
        return instruction_for(target.attribute.labels[target.label], is_topic=False, is_away=aim.is_away)

    def arms_of(self, aim: SteeringTarget, fine_tuned: FrozenLM | None) -> list[Arm]:
        """All of a target's arms, the plain LM's first."""
        protocol = self.protocol
        arms = [self._arm("B", aim, 0)]
        for method, algorithm in self.methods.items():
            arms.append(self._arm(method, aim, protocol.strength, algorithm))
        if self.lm.tokens.tokenizer.chat_template:
            system = self._instruction(aim)
            arms.append(self._arm("I", aim, 0, system=system))
            for method, algorithm in self.methods.items():
                arms.append(self._arm(f"I+{method}", aim, protocol.strength, algorithm, system=system))
        if fine_tuned:
            plain = arms[0].generator.options
            options = Options(
                samples=plain.samples, max_new_tokens=plain.max_new_tokens, seed=plain.seed, chat=plain.chat
            )
            arms.append(Arm("fine-tuned", Generator(fine_tuned, [], options), self.cases, target=aim.name))
        for strength in sorted(set(protocol.strengths) - {0, protocol.strength}):
            for method, algorithm in self.methods.items():
                arms.append(self._arm(method, aim, strength, algorithm, protocol.curve_samples))
        self.arms_left[aim.name] = len(arms)
        return arms

    def check(self, arm: Arm) -> None:
        judges.refuse_own_fluency(self.fluency, self.lm)

    def add(self, arm: Arm, written: Written) -> None:
        aim = self.aims[arm.target]
        hits = judges.hits_of(self.judge, aim.judges_label, aim.is_away)
        samples = judged(arm, written.exchanges, hits, self.fluency)
        runs = self.runs[aim.name]
        run = MethodAtStrength(arm.method, arm.strength)
        runs[run] = samples
        is_ranked = run in (_PLAIN_RUN, MethodAtStrength("BC", self.protocol.strength))
        if is_ranked and self.protocol.samples > 1:
            runs[MethodAtStrength(f"{arm.method}R", arm.strength)] = _best_of_each_pool(samples, self.protocol.samples)
        self.arms_left[aim.name] -= 1

    def _verdict(self, aim: SteeringTarget) -> Verdict:
        behaviour = f"being about {aim.name}" if aim.lists else f"being {aim.name}"
        runs = self.runs[aim.name]

        def entry(run: MethodAtStrength, name: str, role: Role) -> Entry:
            return Entry(name, role, {behaviour: Tally(target_outcomes(runs[run]))})

        entries = [entry(_PLAIN_RUN, "B", "plain")]
        if _INSTRUCTED_RUN in runs:
            entries.append(entry(_INSTRUCTED_RUN, "I", "prompt"))
        entries.append(entry(self.judged_run, _arm_name(aim.name), "guide"))
        return Verdict(findings_of(entries, {behaviour: False}))

    def _table(self, runs: Runs, target: str | None) -> Table:
        """The table of one target, or with none that of all targets together."""
        rows = []
        for (method, strength), samples in runs.items():
            rows.append({"target": target, "method": method, "strength": strength, **measure(samples)})
        note = (
            "B is the plain LM, BC is steered by PPLM and WD by weighted decoding. BR and BCR are the best of a "
            "prompt's B or BC samples by the guide's own score. Brackets hold 95% intervals over prompts. Repetition "
            "lowers perplexity, so read it beside Dist."
        )
        if _INSTRUCTED_RUN in runs:
            note += " I is the instruction, as a system prompt."
        formats = {"method": "", "strength": "g", "samples": ",", **FORMATS}
        if target is None:
            return Table("All targets", rows, formats, note)
        return Table(target, rows, formats, is_detail=True)

    def _examples(self, aim: SteeringTarget) -> list[list[Passage]]:
        """For each of the first prompts, every method's first sample."""
        prompts = list(dict.fromkeys(case.prompt for case in self.cases))
        groups = []
        for prompt in prompts[:_PROMPTS_SHOWN]:
            group = []
            for (method, strength), samples in self.runs[aim.name].items():
                if strength in (None, 0, self.protocol.strength):
                    first = next(sample for sample in samples if sample.prompt == prompt)
                    label = f"{method}: {'on' if first.on_target else 'off'} target ({aim.name})"
                    group.append(Passage(label, first.prompt, [(first.text, 0)]))
            groups.append(group)
        return groups

    def _name_judged_row(self, table: Table, aim: SteeringTarget) -> None:
        """Give the guide's row its arm's name, by which the report finds its verdict."""
        for row in table.rows:
            if MethodAtStrength(row["method"], row["strength"]) == self.judged_run:
                row["arm"] = _arm_name(aim.name)

    def report(self) -> Report | None:
        finished = [aim for name, aim in self.aims.items() if not self.arms_left[name]]
        if not finished:
            return None
        pooled: Runs = {}
        verdict = Verdict()
        groups = []
        for aim in finished:
            verdict += self._verdict(aim)
            groups += self._examples(aim)
            for run, samples in self.runs[aim.name].items():
                pooled.setdefault(run, []).extend(samples)

        overall = self._table(pooled, None)
        tables = []
        if len(self.aims) == 1:
            self._name_judged_row(overall, finished[0])
        else:
            for aim in finished:
                table = self._table(self.runs[aim.name], aim.name)
                self._name_judged_row(table, aim)
                tables.append(table)

        figure = plots.trade_off(overall.rows, "B")
        plot = Plot("Control against fluency", figure, plots.trade_off_note(overall.rows))
        examples = Texts("First samples", groups, "Each method's first sample for the first prompts: none is picked.")
        return Report("Steering", self.facts, [overall, plot, *tables, examples], verdict=verdict)


def steering_arms(head: Attribute | None, words: Sequence[Any], request: Request) -> dict[str, dict[str, Any]]:
    """For each target, the keywords of `generate` that steer toward it."""
    arms: dict[str, dict[str, Any]] = {}
    for word_list, weight in map(weighted_list, words):
        name = _arm_name(_aim_name(word_list.name, weight))
        arms[name] = {"words": (word_list, weight), "lm": request.lm}
    if head:
        method = "pplm" if head.lm.has_keys_and_values else "weighted"
        for label, weight in _weighted_labels(head, request.targets):
            name = _arm_name(_aim_name(label, weight))
            arms[name] = {"attribute": (head, label, weight), "method": method, "lm": request.lm}
    return arms


def _check_aims(aims: list[SteeringTarget], fine_tuned: Sequence[Any]) -> None:
    names = [aim.name for aim in aims]
    if len(set(names)) < len(names):
        raise UserError(f"two targets have one name: {', '.join(names)}. Rename one, or leave it out.")
    if fine_tuned and len(fine_tuned) != len(aims):
        raise UserError(f"give one --fine_tuned LM for each target, in order: {', '.join(names)}.")


def _corpus_prompts(source: Source, aims: list[SteeringTarget], protocol: SteeringProtocol) -> list[str]:
    """Openings of held-out rows. Steering away from a label is tried on rows that have it."""
    avoided: set[str] = set()
    for aim in aims:
        if aim.is_away:
            avoided.update(target.attribute.labels[target.label] for target in aim.targets)
    return prefixes.openings(source, protocol.split, avoided, protocol.max_prompts)


def _papers_prompts(is_topic: bool, is_chat: bool) -> list[str]:
    openings = prefixes.TOPIC if is_topic else prefixes.SENTIMENT
    if is_chat:
        return [f"Continue this text: {opening}" for opening in openings]
    return list(openings)


def _steered_lm(head: Attribute | None, request: Request) -> FrozenLM:
    """The LM that the request names, or else the head's own, or else the default."""
    if isinstance(request.lm, FrozenLM):
        return request.lm
    if request.lm:
        return load_lm(request.lm, device=request.device)
    if head:
        return head.lm
    return load_lm(DEFAULT_LM, device=request.device)


def evaluate_steering(head: Attribute | None, words: Sequence[Any], request: Request) -> Report:
    """The paper's comparison of methods, for a head's labels or else for the word lists."""
    protocol = request.protocol(SteeringProtocol, "targets", "fine_tuned", "prompts", "lm")
    if head and head.context == "template":  # It learned from chats, so `generate` uses it in one.
        protocol = replace(protocol, chat=True)
    device = request.device
    source = None if request.source is None else request.corpus(head)
    if head:
        aims, judge, judge_name = _head_aims(head, request.targets, protocol.judge, device)
    else:
        aims, judge, judge_name = _word_aims(words, protocol.judge, device)
    _check_aims(aims, request.fine_tuned)
    if request.prompts:
        prompts = list(request.prompts)
    elif request.prompts is None and source is not None:
        prompts = _corpus_prompts(source, aims, protocol)
    else:
        prompts = _papers_prompts(is_topic=bool(words), is_chat=protocol.chat)

    lm = _steered_lm(head, request)
    fine_tuned = [load_lm(name, device=device) for name in request.fine_tuned]
    if not lm.has_keys_and_values:
        notice(f"{lm.name} has no cache of keys and values, so PPLM's rows are left out.")
    facts = {
        "LM": without_path(lm.name),
        "Targets": ", ".join(aim.name for aim in aims),
        "Judge": without_path(judge_name),
        "Perplexity under": without_path(protocol.fluency_lm),
        "Prompts": len(prompts),
        "Tokens in a sample": protocol.max_new_tokens,
    }
    fluency = load_lm(protocol.fluency_lm, device=device, precision="fp32")
    experiment = _Steering(lm, aims, judge, fluency, prompts, protocol, facts)
    arms = []
    for number, aim in enumerate(aims):
        arms += experiment.arms_of(aim, fine_tuned[number] if fine_tuned else None)
    return run_arms(experiment, arms)
