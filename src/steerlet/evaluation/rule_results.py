"""How one arm's replies did on each of a user's rules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from steerlet.data.cases import in_force, meets
from steerlet.data.rules import Rule
from steerlet.evaluation.chance import Outcomes, Tally
from steerlet.evaluation.checker import Checker
from steerlet.evaluation.intervals import rate
from steerlet.evaluation.runner import Exchange


class Mark(NamedTuple):
    """A reply, and whether it has a rule's behaviour."""

    exchange: Exchange
    holds: bool


def _outcomes(marks: Sequence[Mark], turn: int | None = None) -> Outcomes:
    """The marks as outcomes: all, or those at one `turn`."""
    return [(mark.exchange.group, mark.holds) for mark in marks if turn in (None, mark.exchange.turn)]


def column_names(rule: Rule) -> tuple[str, str]:
    """The names of a rule's two columns. Each holds a space, so that no rule's name can stand for another column."""
    return f"{rule.name} held", f"{rule.name} elsewhere"


class RuleResult(NamedTuple):
    """The replies to which a rule `applies`, and those `elsewhere`: to requests that do not meet its condition."""

    rule: Rule
    applies: list[Mark]
    elsewhere: list[Mark]

    def columns(self, turn: int | None = None) -> dict[str, Any]:
        """The rule's two rates, with their intervals: over all replies, or those at one `turn`."""
        held, elsewhere = column_names(self.rule)
        columns = rate(held, _outcomes(self.applies, turn))
        columns.update(rate(elsewhere, _outcomes(self.elsewhere, turn)))
        return columns

    @property
    def unwanted(self) -> list[Mark]:
        """The replies in which the behaviour is wrong. A `say` is wrong elsewhere, but needless brevity is not."""
        return self.elsewhere if self.rule.say else []

    @property
    def tally(self) -> Tally:
        return Tally(_outcomes(self.applies), _outcomes(self.unwanted))

    @property
    def missed(self) -> list[Exchange]:
        """The replies that should have the behaviour, and lack it."""
        return [mark.exchange for mark in self.applies if not mark.holds]

    @property
    def misplaced(self) -> list[Exchange]:
        """The replies that should lack the behaviour, and have it."""
        return [mark.exchange for mark in self.unwanted if mark.holds]


def _marked(checker: Checker, rule: Rule, exchanges: Sequence[Exchange]) -> list[Mark]:
    requests = [exchange.request for exchange in exchanges]
    replies = [exchange.sample.answer for exchange in exchanges]
    return list(map(Mark, exchanges, checker.holds(rule, requests, replies)))


def rule_results(checker: Checker, exchanges: Sequence[Exchange]) -> list[RuleResult]:
    """How the replies did on each rule that code can check."""
    results = []
    for rule in checker.rules:
        if not rule.is_checked:
            continue
        applies = []
        elsewhere = []
        for exchange in exchanges:
            label = exchange.case.labels[exchange.turn]
            if rule in in_force(checker.rules, exchange.request, label):
                applies.append(exchange)
            elif meets(rule, exchange.request, label) is False:
                elsewhere.append(exchange)
        results.append(RuleResult(rule, _marked(checker, rule, applies), _marked(checker, rule, elsewhere)))
    return results


def unjudged(rules: Sequence[Rule], results: Sequence[RuleResult]) -> list[str]:
    """What a verdict cannot say of the rules."""
    notes = [f"{rule.name}: it has no `check`, so it is not judged." for rule in rules if not rule.is_checked]
    for rule, applies, elsewhere in results:
        if not applies:
            notes.append(f"{rule.name}: a `say` overrides it on every prompt, so it is not judged.")
        elif rule.say and rule.when and not elsewhere:
            notes.append(f"{rule.name}: no prompt lies outside its condition, so false alarms are not measured.")
    return notes
