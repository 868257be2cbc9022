"""PPLM's experiments: B, BR, BC, BCR, weighted decoding and fine-tuning, judged from outside."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from steerlet.console import notice
from steerlet.data.words import WordList
from steerlet.errors import UserError
from steerlet.evaluation import judges, plots
from steerlet.evaluation.instructions import instruction_for
from steerlet.evaluation.measures import FORMATS, Judged, judged, measure
from steerlet.evaluation.report import Passage, Plot, Report, Table, Texts
from steerlet.evaluation.request import Request, targets_of
from steerlet.evaluation.unfinished import keeping
from steerlet.generation.diversity import is_varied
from steerlet.generation.generator import Generator
from steerlet.generation.options import Options
from steerlet.guides.pplm import prefixes
from steerlet.guides.pplm.choices import weighted_list
from steerlet.guides.pplm.goals import Target
from steerlet.guides.pplm.head import Attribute
from steerlet.guides.pplm.settings import SteeringOptions, SteeringProtocol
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
            f"{'not ' * (weight < 0)}{label}",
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
    aims = [
        Aim(f"{'not ' * (weight < 0)}{one.name}", [], [(one, weight)], one.name, weight < 0) for one, weight in lists
    ]
    judge = judge or judges.TOPIC_JUDGE
    return aims, judges.TopicJudge(judge, [one.name for one, _ in lists], device), judge


def _ranked(samples: list[Judged], size: int) -> list[Judged]:
    """What `--candidates` would have chosen from each run of `size` samples."""
    pools = (samples[start : start + size] for start in range(0, len(samples), size))
    return [
        max(pool, key=lambda s: (is_varied(s.token_ids, SteeringOptions.min_dist), s.guide_score)) for pool in pools
    ]


@dataclass(frozen=True)
class _Bench:
    lm: FrozenLM
    judge: judges.Judge
    fluency: FrozenLM
    prompts: list[str]
    protocol: SteeringProtocol

    def run(
        self,
        aim: Aim,
        seed: int,
        lm: FrozenLM | None = None,
        samples: int = 0,
        system: str | None = None,
        **steering: Any,
    ) -> list[Judged]:
        p, lm = self.protocol, lm or self.lm
        options = Options(
            samples=samples or p.samples,
            max_new_tokens=p.max_new_tokens,
            seed=p.seed + seed,
            chat=p.chat,
            system=system,
        )
        steers, ranks = steering_guides(lm, aim.targets, aim.lists, SteeringOptions(**steering))
        written = list(Generator(lm, steers + ranks, options).generate(self.prompts))

        def hits(texts: list[str]) -> list[bool]:
            return [(verdict == aim.verdict) != aim.is_away for verdict in self.judge.classify(texts)]

        return judged(written, aim.name, hits, self.fluency, options.is_chat)

    def methods(self, aim: Aim, seed: int, fine_tuned: FrozenLM | None) -> Runs:
        p = self.protocol
        plain = self.run(aim, seed, strength=0)
        found: Runs = {("B", 0): plain, ("BR", 0): _ranked(plain, p.samples)}
        methods = {**({"BC": "pplm"} if self.lm.has_keys_and_values else {}), "WD": "weighted"}
        for name, method in methods.items():
            found[name, p.strength] = self.run(aim, seed, strength=p.strength, method=method)
            if name == "BC":
                found["BCR", p.strength] = _ranked(found[name, p.strength], p.samples)
        if self.lm.tokens.tokenizer.chat_template:
            usual = instruction_for(
                aim.verdict if aim.lists else aim.name.removeprefix("not "), bool(aim.lists), aim.is_away
            )
            system = usual if p.instruction is None else p.instruction.replace("{}", aim.name)
            found["I", 0] = self.run(aim, seed, system=system, strength=0)
            for name, method in methods.items():
                found[f"I+{name}", p.strength] = self.run(aim, seed, system=system, strength=p.strength, method=method)
        if p.samples == 1:  # There is nothing to rank.
            found = {key: samples for key, samples in found.items() if key[0] not in ("BR", "BCR")}
        if fine_tuned:
            found["fine-tuned", None] = self.run(replace(aim, targets=[], lists=[]), seed, lm=fine_tuned)
        for strength in sorted(set(p.strengths) - {0, p.strength}):
            for name, method in methods.items():
                few: Any = {"strength": strength, "method": method, "samples": p.curve_samples}
                found[name, strength] = self.run(aim, seed, **few)
        return found


def _table(runs: Runs, target: str | None) -> Table:
    rows = [
        {
            "target": target,
            "method": method,
            "strength": strength,
            **measure([s for s in own if target in (None, s.target)]),
        }
        for (method, strength), own in runs.items()
    ]
    note = (
        "B is the plain LM, BC is steered by PPLM and WD by weighted decoding. BR and BCR are the best of a prompt's B "
        "or BC samples by the guide's own score. Brackets hold 95% intervals from resampling prompts. Repetition "
        "lowers perplexity, so read it beside Dist."
    )
    note += " I is the instruction, as a system prompt." * (("I", 0) in runs)
    formats = {"method": "", "strength": "g", "samples": ",", **FORMATS}
    return Table(target or "All targets", rows, formats, "" if target else note, is_detail=target is not None)


def _examples(runs: Runs, aims: list[Aim], prompts: list[str], strength: float) -> Texts:
    def first(method: str, samples: list[Judged], aim: Aim, prompt: str) -> Passage:
        s = next(s for s in samples if (s.target, s.prompt) == (aim.name, prompt))
        return Passage(f"{method}: {'on' if s.on_target else 'off'} target ({aim.name})", prompt, [(s.text, 0)])

    groups = [
        [first(method, own, aim, prompt) for (method, used), own in runs.items() if used in (None, 0, strength)]
        for aim in aims
        for prompt in list(dict.fromkeys(prompts))[:_PROMPTS_SHOWN]
    ]
    return Texts("First samples", groups, "Each method's first sample for the first prompts: none is picked.")


def evaluate_steering(head: Attribute | None, words: Sequence[Any], request: Request) -> Report:
    protocol = request.protocol(SteeringProtocol, "targets", "fine_tuned", "prompts", "lm")
    if head and head.spec.context == "template":  # It learned from chats, so `generate` uses it in one.
        protocol = replace(protocol, chat=True)
    targets, fine_tuned, prompts, device = request.targets, request.fine_tuned, request.prompts, request.device
    source = None if request.source is None else request.corpus(head)
    aims, judge, judge_name = (
        _head_aims(head, targets, protocol.judge, device) if head else _word_aims(words, protocol.judge, device)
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
    bench = _Bench(model, judge, load_lm(protocol.fluency_lm, device=device, precision="fp32"), texts, protocol)
    if bench.fluency.fingerprint == model.fingerprint:
        raise UserError(f"{model.name} cannot judge its own fluency. Give another LM with --fluency_lm.")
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
    runs: Runs = {}
    finished: list[Aim] = []

    def report() -> Report:
        overall = _table(runs, None)
        plot = Plot("Control against fluency", plots.trade_off(overall.rows, "B"), "Points are labelled by strength.")
        each = [_table(runs, aim.name) for aim in finished if len(aims) > 1]
        return Report("Steering", facts, [overall, plot, *each, _examples(runs, finished, texts, protocol.strength)])

    for number, aim in enumerate(aims):
        notice(f"Target {number + 1} of {len(aims)}: {aim.name}")
        with keeping(lambda: report() if finished else None, f"the target {aim.name!r}"):
            of_aim = bench.methods(aim, number, baselines[number] if baselines else None)
        for key, samples in of_aim.items():
            runs.setdefault(key, []).extend(samples)
        finished.append(aim)
    return report()
