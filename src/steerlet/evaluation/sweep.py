"""The evaluation of a linear guide: its effect against its damage, over strengths, beside a system prompt."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from steerlet.data.cases import as_cases
from steerlet.data.everyday import everyday_prompts
from steerlet.errors import UserError
from steerlet.evaluation import judges
from steerlet.evaluation.baselines import baselines, instruction_for
from steerlet.evaluation.comparison import Comparison, Panel
from steerlet.evaluation.measures import Hits
from steerlet.evaluation.panels import Judging
from steerlet.evaluation.report import Report
from steerlet.evaluation.request import Request, targets_of
from steerlet.evaluation.runner import Arm, run_arms
from steerlet.evaluation.settings import SteeringProtocol
from steerlet.evaluation.unfinished import keeping_finished
from steerlet.generation.contract import Weighted
from steerlet.generation.generator import Generator
from steerlet.generation.options import Options
from steerlet.guide_base.linear import LinearGuide
from steerlet.guide_base.saved import trained_on
from steerlet.lm.frozen import FrozenLM
from steerlet.locations import without_path

_OWN_JUDGE = (
    "Where no --judge is given, the guide itself says what is on target, by a vector's probe or a voice's score. So "
    "those shares are too high. Publish only an outside judge's."
)


@dataclass(frozen=True)
class Aim:
    """One target of a guide.

    Attributes:
        guide: At weight 1, it steers toward `label`, or away from it.
        label: An outside judge's name for the target. It is empty where there is none.
        own_judge: How the guide itself judges an LM's texts, for want of an outside judge.
        instruction: The system prompt that would stand in for the guide.
        others: More guides to show beside it, by name.
    """

    guide: LinearGuide
    label: str = ""
    is_away: bool = False
    probe_judge: Callable[[FrozenLM], Hits] | None = None
    instruction: str | None = None
    others: Mapping[str, LinearGuide] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"not {self.label}" if self.is_away else self.label


def require_a_target(request: Request) -> None:
    """Refuse a judge with no target to look for, where the guide has no labels of its own."""
    if request.settings.get("judge") and not request.targets:
        raise UserError("say which of the judge's labels this guide steers toward, with --target LABEL[:WEIGHT].")


def aims_of(guide: LinearGuide, request: Request) -> list[Aim]:
    """The aims of a guide that has no labels of its own. A target's weight is the guide's, toward a judge's label."""
    require_a_target(request)
    if not request.targets:
        return [Aim(guide)]
    return [Aim(guide.times(weight), label) for label, weight in targets_of([], request.targets)]


class _Sweep:
    """What all of a guide's aims share: the LM, the prompts, and the judges of fluency and damage."""

    def __init__(self, guide: LinearGuide, request: Request) -> None:
        self.guide = guide
        self.request = request
        protocol = request.protocol(SteeringProtocol, "targets", "prompts", "lm")
        self.protocol = protocol
        if request.source is not None:
            raise UserError("this guide's evaluation reads no corpus. Give --prompts in place of --data.source.")
        self.lm = trained_on(guide.spec, guide.manifest, request.lm, device=request.device)
        is_chat = protocol.chat or guide.spec.chat
        prompts = request.prompts
        if not prompts:
            prompts = everyday_prompts(is_chat, protocol.split)
        self.cases = as_cases(prompts, [])
        samples = request.settings.get("samples", protocol.curve_samples)
        options = Options(chat=is_chat, seed=protocol.seed, max_new_tokens=protocol.max_new_tokens, samples=samples)
        self.plain = Generator(self.lm, [], options)
        judging = Judging(fluency_lm=protocol.fluency_lm, damage=request.damage, device=request.device)
        self.panel = judging.panel(self.plain)

    def _outside_judge(self, aim: Aim) -> str | None:
        """The name of the classifier that judges an aim, if there is one."""
        if self.protocol.judge:
            return self.protocol.judge
        if judges.is_sentiment(aim.label):
            return judges.SENTIMENT_JUDGE
        return None

    def _panel(self, aim: Aim) -> Panel:
        """The shared judges, and one of whether a text meets the aim."""
        target = f"being {aim.name}" if aim.name else "being on target"
        judge = self._outside_judge(aim)
        if judge:
            hits = judges.label_hits(judge, aim.label, self.request.device, aim.is_away)
            facts = {**self.panel.facts, "Judge": without_path(judge)}
            return replace(self.panel, hits=hits, target=target, facts=facts)
        if aim.probe_judge:
            return replace(self.panel, hits=aim.probe_judge(self.lm), target=target)
        return self.panel

    def _instruction(self, aim: Aim) -> str | None:
        """The baseline's system prompt: the user's, or the guide's own, or one that is made from the label."""
        if self.protocol.instruction:
            return self.protocol.instruction.replace("{}", aim.name)
        if aim.instruction:
            return aim.instruction
        if aim.label:
            return instruction_for(aim.label, is_topic=False, is_away=aim.is_away)
        return None

    def _arm(self, method: str, guide: LinearGuide, strength: float) -> Arm:
        generator = Generator(self.lm, [Weighted(guide.times(strength))], self.plain.options)
        return Arm(method, generator, self.cases, strength, role="curve")

    def report_on(self, aim: Aim) -> Report:
        """The comparison for one aim. Its verdict is on the guide at the protocol's own strength."""
        arms = baselines(self.plain, self.cases, self._instruction(aim))
        for strength in sorted({self.protocol.strength, *self.protocol.strengths}):
            arm = replace(self._arm(self.guide.name, aim.guide, strength), target=aim.name)
            if strength == self.protocol.strength:
                arm = replace(arm, role="guide")
            arms.append(arm)
        for method, other in aim.others.items():
            arms.append(self._arm(method, other, self.protocol.strength))
        report = run_arms(Comparison(self._panel(aim)), arms)

        if aim.probe_judge and not self._outside_judge(aim):
            verdict = replace(report.verdict, notes=[*report.verdict.notes, _OWN_JUDGE])
            report = replace(report, warnings=[_OWN_JUDGE, *report.warnings], verdict=verdict)
        parts = report.parts
        if aim.name:
            parts = [replace(part, title=f"{part.title}: {aim.name}") for part in parts]
        return replace(report, title=self.guide.title.capitalize(), parts=parts)


def sweep(guide: LinearGuide, aims: Sequence[Aim], request: Request) -> Report:
    """The report on a guide, with a comparison for each of its aims."""
    experiments = _Sweep(guide, request)
    report = experiments.report_on(aims[0])
    for aim in aims[1:]:
        with keeping_finished(lambda: report, f"the target {aim.name!r}"):  # noqa: B023  It is called within this turn.
            report = report.followed_by(experiments.report_on(aim))
    return report
