"""Several ways of generating, on the same prompts and seed: their tables, and the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from steerlet.console import counted
from steerlet.evaluation import judges, plots
from steerlet.evaluation.chance import Tally
from steerlet.evaluation.checker import Checker
from steerlet.evaluation.damage import Damage
from steerlet.evaluation.intervals import rate
from steerlet.evaluation.measures import FORMATS, Hits, Judged, judged, measure, on_subject, target_outcomes
from steerlet.evaluation.report import Part, Passage, Plot, Report, Table, Texts
from steerlet.evaluation.rule_results import RuleResult, column_names, rule_results, unjudged
from steerlet.evaluation.runner import PLAIN, Arm, Exchange, Written, passage_of
from steerlet.evaluation.verdict import Cost, Entry, Verdict, findings_of
from steerlet.lm.frozen import FrozenLM
from steerlet.locations import without_path
from steerlet.networks.text_models import Embedder

_PROMPTS_SHOWN = 4
_FAILURES_SHOWN = 6
_FAILURES_SIDE_BY_SIDE = 3
_FEW_PROMPTS = 10
_MOST_SHARE_CUT = 0.1
_ARM_COLUMNS = {"method": "", "strength": "g"}
_FORMATS = {
    **_ARM_COLUMNS,
    "samples": ",",
    **FORMATS,
    "on_subject": ".0%",
    "ended": ".0%",
    "tokens_per_second": ",.0f",
}


@dataclass(frozen=True)
class Panel:
    """The judges of a comparison. Each may be left out.

    Attributes:
        hits: Says which replies are on target.
        target: What the verdict calls being on target.
        facts: What the report says of the judges.
    """

    checker: Checker | None = None
    hits: Hits | None = None
    target: str = "being on target"
    fluency: FrozenLM | None = None
    embedder: Embedder | None = None
    damage: Damage | None = None
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass
class _Result:
    """What the judges made of one arm."""

    arm: Arm
    row: dict[str, Any]
    rules: list[RuleResult]
    tallies: dict[str, Tally]
    passages: list[Passage]
    cost: Cost | None


def _first_of_each_case(exchanges: Sequence[Exchange]) -> list[Exchange]:
    """For each case, its first sample's reply to the last turn."""
    firsts: dict[int, Exchange] = {}
    for exchange in exchanges:
        if exchange.turn == len(exchange.case.requests) - 1:
            firsts.setdefault(id(exchange.case), exchange)
    return list(firsts.values())


def _failure_groups(label: str, exchanges: Sequence[Exchange]) -> list[list[Passage]]:
    """The first few replies that broke a rule in one way, in groups to show side by side."""
    passages = []
    for exchange in exchanges[:_FAILURES_SHOWN]:
        pieces = [(exchange.sample.answer, 0.0)]
        passages.append(Passage(f"{label}, at turn {exchange.turn + 1}", exchange.request, pieces))
    starts = range(0, len(passages), _FAILURES_SIDE_BY_SIDE)
    return [passages[start : start + _FAILURES_SIDE_BY_SIDE] for start in starts]


class Comparison:
    """An experiment for `run_arms`, whose first arm is the plain LM."""

    def __init__(self, panel: Panel) -> None:
        self.panel = panel
        self.results: list[_Result] = []

    def check(self, arm: Arm) -> None:
        judges.refuse_own_fluency(self.panel.fluency, arm.generator.lm)
        if self.panel.damage:
            self.panel.damage.check(arm.generator)

    def _row(self, arm: Arm, written: Written, samples: Sequence[Judged]) -> dict[str, Any]:
        """An arm's columns of control, fluency, diversity and speed."""
        panel = self.panel
        exchanges = written.exchanges
        row = {"method": arm.method, "strength": arm.strength, "arm": arm.label, **measure(samples)}
        if not panel.hits:
            del row["on_target"], row["on_target_interval"]
        if not panel.fluency:
            del row["perplexity"], row["perplexity_interval"]
        row["tokens_per_second"] = sum(len(sample.token_ids) for sample in samples) / written.seconds
        row["seconds_per_sample"] = written.seconds / len(samples)
        if arm.generator.is_chat([exchanges[0].prompt]):
            ended = [exchange for exchange in exchanges if exchange.sample.ended]
            row["ended"] = len(ended) / len(exchanges)
        if panel.embedder:
            row.update(on_subject("on_subject", panel.embedder, exchanges))
        return row

    def add(self, arm: Arm, written: Written) -> None:
        panel = self.panel
        exchanges = written.exchanges
        samples = judged(arm, exchanges, panel.hits, panel.fluency)
        row = self._row(arm, written, samples)

        rules = rule_results(panel.checker, exchanges) if panel.checker else []
        tallies = {result.rule.name: result.tally for result in rules if result.applies}
        for result in rules:
            row.update(result.columns())
        if panel.hits:
            tallies[panel.target] = Tally(target_outcomes(samples))
        if arm.all_turns:
            row["by_turn"] = self._by_turn(exchanges, [sample.on_target for sample in samples], rules)

        cost = None
        # Everyday prompts get no reminder, so an arm with one would only repeat the system prompt's damage.
        if panel.damage and not arm.reminder:
            measured = panel.damage.of(arm.generator, with_tasks=arm.role != "curve")
            row.update(measured.row)
            cost = measured.cost(arm.label)
        passages = [passage_of(arm, exchange) for exchange in _first_of_each_case(exchanges)[:_PROMPTS_SHOWN]]
        self.results.append(_Result(arm, row, rules, tallies, passages, cost))

    def _by_turn(
        self, exchanges: Sequence[Exchange], on_target: Sequence[bool], rules: Sequence[RuleResult]
    ) -> list[dict[str, Any]]:
        """For each of the user's turns, the shares of its replies that are on target and keep the rules."""
        rows = []
        for turn in range(1 + max(exchange.turn for exchange in exchanges)):
            pairs = zip(exchanges, on_target, strict=True)
            outcomes = [(exchange.group, hit) for exchange, hit in pairs if exchange.turn == turn]
            row = {"turn": turn + 1, "samples": len(outcomes)}
            if self.panel.hits:
                row.update(rate("on_target", outcomes))
            for result in rules:
                row.update(result.columns(turn))
            rows.append(row)
        return rows

    def _verdict(self) -> Verdict:
        plain = self.results[0]
        entries = [Entry(result.arm.label, result.arm.role, result.tallies) for result in self.results]
        are_rules = {behaviour: behaviour != self.panel.target for behaviour in plain.tallies}
        costs = [result.cost for result in self.results if result.cost and result.arm.role == "guide"]
        notes = unjudged(self.panel.checker.rules, plain.rules) if self.panel.checker else []
        if are_rules and not any(entry.role == "prompt" for entry in entries):
            notes.append("No system prompt was among the baselines.")
        if self.panel.damage:
            notes += self.panel.damage.notes
        elif are_rules:
            notes.append("No damage was looked for.")
        return Verdict(findings_of(entries, are_rules), costs, notes)

    def _rule_columns(self) -> list[str]:
        """The names of the rules' columns, but for those in which there was no reply to count."""
        plain = self.results[0]
        names: list[str] = []
        for result in plain.rules:
            names += column_names(result.rule)
        return [name for name in names if name in plain.row]

    def _plots_over_turns(self) -> list[Plot]:
        curves = {result.arm.label: result.row["by_turn"] for result in self.results}
        counts = [row["samples"] for row in self.results[0].row["by_turn"]]
        note = f"Bands are 95% intervals. Of {counts[0]:,} conversations, {counts[-1]:,} reach the last turn."
        columns = self._rule_columns()
        if self.panel.hits:
            columns.append("on_target")
        parts = []
        for name in columns:
            parts.append(Plot(f"By turn: {name.replace('_', ' ')}", plots.over_turns(curves, name), note))
        return parts

    def _failures(self) -> list[Texts]:
        """For each guide, the first replies that broke a rule."""
        parts = []
        for result in self.results:
            if result.arm.role != "guide":
                continue
            groups = []
            for of_rule in result.rules:
                groups += _failure_groups(f"{of_rule.rule.name} did not hold", of_rule.missed)
                groups += _failure_groups(f"{of_rule.rule.name} came elsewhere", of_rule.misplaced)
            if groups:
                note = f"The first {_FAILURES_SHOWN} of each kind."
                parts.append(Texts(f"Where {result.arm.label} broke a rule", groups, note, is_folded=True))
        return parts

    def _trade_offs(self, rows: list[dict[str, Any]]) -> list[Plot]:
        """Plots of the main effect against fluency and against damage. With no effect to judge, it is diversity."""
        rule_columns = self._rule_columns()
        title = "Control"
        if self.panel.hits:
            effect = "on_target"
        elif rule_columns:
            effect = rule_columns[0]
        else:
            effect = "dist_2"
            title = "Diversity"
        parts = []
        if self.panel.fluency:
            figure = plots.trade_off(rows, PLAIN, effect)
            parts.append(Plot(f"{title} against fluency", figure, plots.trade_off_note(rows)))
        if self.panel.damage:
            with_kl = []
            for row in rows:
                if "kl" in row:
                    with_kl.append(row)
                elif row["method"] == PLAIN:
                    with_kl.append({**row, "kl": 0.0})
            figure = plots.trade_off(with_kl, PLAIN, effect, "kl")
            parts.append(Plot(f"{title} against damage", figure, plots.trade_off_note(with_kl)))
        return parts

    def _warnings(self) -> list[str]:
        warnings = []
        cases = self.results[0].arm.cases
        if len(cases) < _FEW_PROMPTS:
            warnings.append(
                f"With {counted(len(cases), 'prompts')}, these figures and their intervals are mostly noise."
            )
        if not self.panel.checker:
            return warnings
        for result in self.results:
            share_cut = 1 - result.row.get("ended", 1)
            if share_cut > _MOST_SHARE_CUT:
                warnings.append(
                    f"{share_cut:.0%} of the replies of {result.arm.label!r} were cut at "
                    f"{result.arm.generator.resampler.new_tokens:,} tokens, and were checked as they stood."
                )
        return warnings

    def report(self) -> Report | None:
        if not self.results:
            return None
        plain = self.results[0].arm
        rows = [result.row for result in self.results]
        parts: list[Part] = []
        if self._rule_columns():
            note = (
                "How often each held where it applies, and how often its behaviour came elsewhere: for requests that "
                "do not meet its condition. Brackets hold 95% intervals."
            )
            formats = _ARM_COLUMNS | dict.fromkeys(self._rule_columns(), ".0%")
            parts.append(Table("Rules", rows, formats, note))
        if plain.all_turns:
            parts += self._plots_over_turns()
        parts += self._failures()

        note = "Brackets hold 95% intervals over prompts. Repetition lowers perplexity, so read it beside Dist."
        if self.panel.embedder:
            note += " A text is on its subject if it is nearer to its own prompt than to nine tenths of the others."
        parts.append(Table("Comparison", rows, _FORMATS, note))
        if self.panel.damage:
            parts += self.panel.damage.parts(rows)
        parts += self._trade_offs(rows)
        passages_by_arm = [result.passages for result in self.results]
        groups = [list(of_prompt) for of_prompt in zip(*passages_by_arm, strict=True)]
        parts.append(Texts("First samples", groups, "A token is shaded by how much steering raised its probability."))

        facts = {"LM": without_path(plain.generator.lm.name), "Prompts": len(plain.cases), **self.panel.facts}
        return Report("Comparison", facts, parts, self._warnings(), self._verdict())
