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
from steerlet.evaluation.measures import FORMATS, Hits, judged, measure, on_subject, target_outcomes
from steerlet.evaluation.report import Part, Passage, Plot, Report, Table, Texts
from steerlet.evaluation.rule_results import RuleResult, column_names, rule_results, unjudged
from steerlet.evaluation.runner import PLAIN, Arm, Exchange, Written, passage_of
from steerlet.evaluation.verdict import Cost, Entry, Verdict, findings_of
from steerlet.lm.frozen import FrozenLM
from steerlet.locations import without_path
from steerlet.networks.text_models import Embedder

_PROMPTS_SHOWN = 4
_FAILURES_SHOWN = 6
_FEW_PROMPTS = 10
_MOST_SHARE_CUT = 0.1
_HEADS = {"method": "", "strength": "g"}
_FORMATS = {**_HEADS, "samples": ",", **FORMATS, "on_subject": ".0%", "ended": ".0%", "tokens_per_second": ",.0f"}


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
    """The first sample's reply to its last turn."""
    firsts: dict[int, Exchange] = {}
    for exchange in exchanges:
        if exchange.turn == len(exchange.case.requests) - 1:
            firsts.setdefault(id(exchange.case), exchange)
    return list(firsts.values())


class Comparison:
    """An experiment for `run_arms`, whose first arm is the plain LM."""

    def __init__(self, panel: Panel) -> None:
        self.panel = panel
        self.results: list[_Result] = []

    def check(self, arm: Arm) -> None:
        judges.refuse_own_fluency(self.panel.fluency, arm.generator.lm)
        if self.panel.damage:
            self.panel.damage.check(arm.generator)

    def add(self, arm: Arm, written: Written) -> None:
        panel = self.panel
        exchanges = written.exchanges
        samples = judged(arm, exchanges, panel.hits, panel.fluency)
        row = {"method": arm.method, "strength": arm.strength, "arm": arm.label, **measure(samples)}
        for column, has_judge in (("on_target", panel.hits), ("perplexity", panel.fluency)):
            if not has_judge:
                del row[column], row[f"{column}_interval"]
        row["tokens_per_second"] = sum(len(sample.token_ids) for sample in samples) / written.seconds
        row["seconds_per_sample"] = written.seconds / len(samples)
        if arm.generator.is_chat([exchanges[0].prompt]):
            row["ended"] = sum(exchange.sample.ended for exchange in exchanges) / len(exchanges)
        if panel.embedder:
            row.update(on_subject("on_subject", panel.embedder, exchanges))

        rules = rule_results(panel.checker, exchanges) if panel.checker else []
        tallies = {result.rule.name: result.tally for result in rules if result.applies}
        for result in rules:
            row.update(result.columns())
        if panel.hits:
            tallies[panel.target] = Tally(target_outcomes(samples))
        if arm.all_turns:
            row["by_turn"] = self._by_turn(exchanges, [sample.on_target for sample in samples], rules)

        cost = None
        if panel.damage and not arm.reminder:  # With no reminder, which those prompts lack, it is the system prompt.
            measured = panel.damage.of(arm.generator, with_tasks=arm.role != "curve")
            row.update(measured.row)
            cost = measured.cost(arm.label)
        passages = [passage_of(arm, exchange) for exchange in _first_of_each_case(exchanges)[:_PROMPTS_SHOWN]]
        self.results.append(_Result(arm, row, rules, tallies, passages, cost))

    def _by_turn(
        self, exchanges: Sequence[Exchange], on_target: Sequence[bool], rules: Sequence[RuleResult]
    ) -> list[dict[str, Any]]:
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
        names = [name for result in self.results[0].rules for name in column_names(result.rule)]
        return [name for name in names if name in self.results[0].row]

    def _plots_over_turns(self) -> list[Plot]:
        curves = {result.arm.label: result.row["by_turn"] for result in self.results}
        counts = [row["samples"] for row in self.results[0].row["by_turn"]]
        note = f"Bands are 95% intervals. Of {counts[0]:,} conversations, {counts[-1]:,} reach the last turn."
        columns = self._rule_columns()
        if self.panel.hits:
            columns.append("on_target")
        return [Plot(f"By turn: {name.replace('_', ' ')}", plots.over_turns(curves, name), note) for name in columns]

    def _failures(self) -> list[Texts]:
        parts = []
        for result in self.results:
            if result.arm.role != "guide":
                continue
            groups = []
            for of_rule in result.rules:
                for how, exchanges in (("did not hold", of_rule.missed), ("came elsewhere", of_rule.misplaced)):
                    passages = []
                    for exchange in exchanges[:_FAILURES_SHOWN]:
                        label = f"{of_rule.rule.name} {how}, at turn {exchange.turn + 1}"
                        passages.append(Passage(label, exchange.request, [(exchange.sample.answer, 0)]))
                    groups += [passages[start : start + 3] for start in range(0, len(passages), 3)]
            if groups:
                note = f"The first {_FAILURES_SHOWN} of each kind."
                parts.append(Texts(f"Where {result.arm.label} broke a rule", groups, note, is_folded=True))
        return parts

    def _trade_offs(self, rows: list[dict[str, Any]]) -> list[Plot]:
        effects = ["on_target"] if self.panel.hits else self._rule_columns()[:1]
        effect, title = (effects[0], "Control") if effects else ("dist_2", "Diversity")
        parts = []
        if self.panel.fluency:
            figure = plots.trade_off(rows, PLAIN, effect)
            parts.append(Plot(f"{title} against fluency", figure, plots.trade_off_note(rows)))
        if self.panel.damage:
            with_kl = [{"kl": 0.0, **row} for row in rows if "kl" in row or row["method"] == PLAIN]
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
        for result in self.results if self.panel.checker else []:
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
            parts.append(Table("Rules", rows, {**_HEADS, **dict.fromkeys(self._rule_columns(), ".0%")}, note))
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
        groups = [list(group) for group in zip(*(result.passages for result in self.results), strict=True)]
        parts.append(Texts("First samples", groups, "A token is shaded by how much steering raised its probability."))

        facts = {"LM": without_path(plain.generator.lm.name), "Prompts": len(plain.cases), **self.panel.facts}
        return Report("Comparison", facts, parts, self._warnings(), self._verdict())
