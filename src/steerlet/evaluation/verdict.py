"""The verdict: whether a guide beats the plain LM and a prompt, whether that could be chance, and what it cost.

A guide is to be shipped if it wins a behaviour against every baseline, loses none, keeps every rule, and does no damage
beyond chance.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from steerlet.evaluation.chance import Tally, chance_of_lead, chance_of_loss, youdens_j

#: An arm is a baseline, or a guide that gets a verdict, or only a point on a curve of strengths.
Role = Literal["plain", "prompt", "guide", "curve"]
Outcome = Literal["wins", "loses", "undecided", "prompt is as good", "no effect"]

#: A rule has failed if it holds less often than this, or if its `say` comes more often than this where it should not.
LEAST_HELD = 0.8
MOST_MISPLACED = 0.1
#: A lead with a lower p-value is beyond chance.
_LEVEL = 0.05
#: A lead of so many points that could be chance shows too small a sample, and not that two arms are alike.
_LARGE_LEAD = 10
#: Damage is looked for in six sets of tasks, and may show by chance in any of them.
_LEVEL_OF_DAMAGE = 0.01


def _joined(names: Sequence[str]) -> str:
    """The names as a list in words, such as "a, b and c"."""
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} and {names[-1]}"


class Entry(NamedTuple):
    """An arm, with its tally for each behaviour."""

    name: str
    role: Role
    tallies: Mapping[str, Tally]


@dataclass(frozen=True)
class Lead:
    """How far an arm's score lies above that of another. `p` allows for all the guides and behaviours tried."""

    over: str
    role: Role
    held: float  # By that other arm
    points: float  # The difference in Youden's J, times 100
    p: float

    @property
    def is_ahead(self) -> bool:
        return self.points > 0 and self.p < _LEVEL

    @property
    def is_behind(self) -> bool:
        return self.points < 0 and self.p < _LEVEL

    @property
    def other(self) -> str:
        """What a sentence calls the other arm."""
        if self.role == "plain":
            return "the plain model"
        if self.role == "prompt":
            return f"the prompt {self.over!r}"
        return repr(self.over)

    def __str__(self) -> str:
        if abs(self.points) < 1e-9:
            return f"level with {self.other}, which holds for {self.held:.0%}"
        p = "p < 0.001" if self.p < 0.001 else f"p = {self.p:.2g}"
        doubt = "" if self.p < _LEVEL else ", which could be chance"
        side = "above" if self.points > 0 else "below"
        return f"{abs(self.points):.3g} points {side} {self.other} ({self.held:.0%} held; {p}{doubt})"


@dataclass(frozen=True)
class Finding:
    """How one guide did on one behaviour. `held` is a share of its `replies`, and `misplaced` of `other_replies`."""

    arm: str
    behaviour: str
    outcome: Outcome
    has_failed: bool
    held: float
    replies: int
    misplaced: float | None
    other_replies: int
    leads: list[Lead]

    @property
    def score(self) -> float:
        return youdens_j(self.held, self.misplaced)

    def _opening(self) -> str:
        """The outcome in words."""
        if self.outcome == "wins":
            return f"{self.arm!r} beats the baselines"
        if self.outcome == "loses":
            deficits = [lead for lead in self.leads if lead.is_behind]
            leader = min(deficits, key=lambda lead: lead.points)
            return f"{leader.other} beats {self.arm!r}"
        if self.outcome == "undecided":
            return f"{self.arm!r} leads, but too few replies show it"
        if self.outcome == "prompt is as good":
            return f"a prompt is as good as {self.arm!r}, as far as this sample shows"
        return f"{self.arm!r} shows no effect"

    def __str__(self) -> str:
        rates = f"It holds for {self.held:.0%} of {self.replies:,} replies"
        if self.misplaced is not None:
            rates += f", and comes in {self.misplaced:.0%} of {self.other_replies:,} where it should not"
        measure = "That is" if self.misplaced is None else "The first share less the second is"
        leads = ", and ".join(map(str, self.leads))
        return f"{self.behaviour}: {self._opening()}. {rates}. {measure} {leads}.{self._failure()}"

    def _failure(self) -> str:
        """The sentences that say which bar a rule missed, if it did."""
        if not self.has_failed:
            return ""
        bar = f"come elsewhere in {MOST_MISPLACED:.0%} at most"
        if self.held < LEAST_HELD:
            bar = f"hold for {LEAST_HELD:.0%}"
        text = f" On this sample the rule has FAILED, since it must {bar}."
        prompts = [lead for lead in self.leads if lead.role == "prompt"]
        if prompts and all(lead.held < LEAST_HELD for lead in prompts):
            text += " No prompt keeps it either."
        return text


@dataclass(frozen=True)
class Loss:
    """Of so many `tasks`: those that the plain LM got `right`, and how many right answers a guide lost and gained."""

    name: str
    tasks: int
    right: int
    lost: int
    gained: int

    @property
    def is_damage(self) -> bool:
        """Whether the guide lost more than chance explains."""
        return chance_of_loss(self.lost, self.gained) < _LEVEL_OF_DAMAGE

    def __str__(self) -> str:
        beyond = ": damage beyond chance" if self.is_damage else ""
        return (
            f"Of {self.tasks:,} {self.name} the plain model gets {self.right:,}, and it loses {self.lost:,} and gains "
            f"{self.gained:,}{beyond}."
        )


@dataclass(frozen=True)
class Cost:
    """What one guide broke. `losses` are of whole sets, and `parts` of each kind of closed task."""

    arm: str
    losses: list[Loss]
    parts: list[Loss]
    kl: float | None

    @property
    def damaged(self) -> list[str]:
        """The names of the sets with damage beyond chance."""
        return [loss.name for loss in (*self.losses, *self.parts) if loss.is_damage]

    def __str__(self) -> str:
        sentences = [str(loss) for loss in self.losses]
        parts = [f"{loss.lost:,} of {loss.right:,} {loss.name}" for loss in self.parts if loss.is_damage]
        if parts:
            sentences.append(f"Among the closed tasks it loses {_joined(parts)}.")
        if self.kl is not None:
            sentences.append(f"It moves everyday replies by {self.kl:.3f} nats a token.")
        if not sentences:
            sentences.append("No right answers could be counted.")
        return f"The cost of {self.arm!r}: {' '.join(sentences)}"


class Decision(NamedTuple):
    """Whether a guide is to be shipped, and the sentence that says so and why."""

    passes: bool
    text: str


def _listed(findings: Sequence[Finding]) -> str:
    return _joined([finding.behaviour for finding in findings])


@dataclass(frozen=True)
class Verdict:
    """The findings and the costs of some guides, from which the decisions follow. `notes` say what was not judged."""

    findings: list[Finding] = field(default_factory=list)
    costs: list[Cost] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __add__(self, other: "Verdict") -> "Verdict":
        notes = list(dict.fromkeys(self.notes + other.notes))
        return Verdict(self.findings + other.findings, self.costs + other.costs, notes)

    @property
    def arms(self) -> list[str]:
        """The names of the guides, each once."""
        with_findings = [finding.arm for finding in self.findings]
        with_costs = [cost.arm for cost in self.costs]
        return list(dict.fromkeys(with_findings + with_costs))

    def _of(self, arm: str) -> "Verdict":
        """The findings and the costs of one guide."""
        findings = [finding for finding in self.findings if finding.arm == arm]
        return Verdict(findings, [cost for cost in self.costs if cost.arm == arm])

    def _with_outcome(self, outcome: Outcome) -> list[Finding]:
        return [finding for finding in self.findings if finding.outcome == outcome]

    @property
    def _damaged(self) -> list[str]:
        names = []
        for cost in self.costs:
            names += cost.damaged
        return names

    def _objections(self) -> list[str]:
        """The reasons not to ship a guide, where this verdict is on that guide alone."""
        failed = [finding for finding in self.findings if finding.has_failed]
        won = self._with_outcome("wins")
        lost = self._with_outcome("loses")
        undecided = self._with_outcome("undecided")
        tied = self._with_outcome("prompt is as good")
        objections = []
        if failed:
            objections.append(f"it fails {_listed(failed)}")
        if lost:
            objections.append(f"a baseline beats it on {_listed(lost)}")
        if tied and not won:
            objections.append(f"a prompt is as good on {_listed(tied)}")
        if undecided and not (won or failed):
            objections.append(f"its lead on {_listed(undecided)} could be chance, which more prompts would settle")
        if self.findings and not (won or lost or undecided or tied):
            objections.append("it shows no effect beyond chance")
        if self._damaged:
            objections.append(f"it does damage to {_joined(self._damaged)}")
        return objections

    def decision(self, arm: str) -> Decision:
        of_arm = self._of(arm)
        objections = of_arm._objections()
        if objections:
            return Decision(False, f"Do not ship {arm!r}: {', and '.join(objections)}.")
        if not of_arm.findings:
            return Decision(False, f"No behaviour of {arm!r} was judged. For that, give --checks or --target.")
        won = of_arm._with_outcome("wins")
        is_measured = any(cost.losses for cost in of_arm.costs)
        cost = "with no damage beyond chance" if is_measured else "but its damage was not measured"
        return Decision(True, f"Ship {arm!r}: it wins {_listed(won)}, {cost}.")

    @property
    def passes(self) -> bool:
        """Whether every guide is to be shipped."""
        return bool(self.arms) and all(self.decision(arm).passes for arm in self.arms)

    @property
    def decisions(self) -> list[str]:
        return [self.decision(arm).text for arm in self.arms]

    @property
    def reasons(self) -> list[str]:
        """For each behaviour the best guide's finding, and then each guide's cost."""
        best: dict[str, Finding] = {}
        for finding in self.findings:
            if finding.behaviour not in best or finding.score > best[finding.behaviour].score:
                best[finding.behaviour] = finding
        return [*map(str, best.values()), *map(str, self.costs), *self.notes]

    def as_json(self, arm: str) -> dict[str, Any]:
        """The verdict on one guide, as its row of the results holds it."""
        of_arm = self._of(arm)
        decision = self.decision(arm)
        return {
            "passes": decision.passes,
            "text": " ".join([decision.text, *of_arm.reasons, *self.notes]),
            "findings": [asdict(finding) for finding in of_arm.findings],
            "damaged": of_arm._damaged,
        }


def _lead(entry: Entry, other: Entry, behaviour: str, tries: int) -> Lead:
    """An arm's lead over another. Among many `tries` some lead would pass for real, so p has Bonferroni's factor."""
    first = entry.tallies[behaviour]
    second = other.tallies[behaviour]
    p = min(tries * chance_of_lead(first, second), 1.0)
    return Lead(other.name, other.role, second.held, 100 * (first.score - second.score), p)


def _outcome(over_plain: Lead, over_prompts: list[Lead], a_prompt_works: bool) -> Outcome:
    """What a guide's leads over the baselines come to. `a_prompt_works` if one beats the plain LM."""
    leads = [over_plain, *over_prompts]
    if any(lead.is_behind for lead in leads):
        return "loses"
    if all(lead.is_ahead for lead in leads):
        return "wins"
    if all(lead.points >= _LARGE_LEAD for lead in leads):
        return "undecided"
    if over_plain.is_ahead or a_prompt_works:
        return "prompt is as good"
    return "no effect"


def findings_of(entries: Sequence[Entry], are_rules: Mapping[str, bool]) -> list[Finding]:
    """Each guide's finding on each behaviour. `are_rules` names the behaviours, and says which of them must hold."""
    plain = next(entry for entry in entries if entry.role == "plain")
    prompts = [entry for entry in entries if entry.role == "prompt"]
    guides = [entry for entry in entries if entry.role == "guide"]
    tries = len(guides) * len(are_rules)
    findings = []
    for behaviour, is_rule in are_rules.items():
        a_prompt_works = any(_lead(prompt, plain, behaviour, tries).is_ahead for prompt in prompts)
        ranked = sorted(guides, key=lambda guide: -guide.tallies[behaviour].score)
        for guide in guides:
            over_plain = _lead(guide, plain, behaviour, tries)
            over_prompts = [_lead(guide, prompt, behaviour, tries) for prompt in prompts]
            leads = [over_plain, *over_prompts]
            if guide is ranked[0] and len(ranked) > 1:  # The best guide is also set against the next.
                leads.append(_lead(guide, ranked[1], behaviour, tries))
            tally = guide.tallies[behaviour]
            is_misplaced = tally.misplaced is not None and tally.misplaced > MOST_MISPLACED
            finding = Finding(
                arm=guide.name,
                behaviour=behaviour,
                outcome=_outcome(over_plain, over_prompts, a_prompt_works),
                has_failed=is_rule and (tally.held < LEAST_HELD or is_misplaced),
                held=tally.held,
                replies=len(tally.wanted),
                misplaced=tally.misplaced,
                other_replies=len(tally.unwanted),
                leads=leads,
            )
            findings.append(finding)
    return findings
