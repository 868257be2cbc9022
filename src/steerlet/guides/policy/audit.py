"""How often each rule applied and held in logged conversations, and which conversations are the worst."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from steerlet.data.cases import RULES, named_rules
from steerlet.data.documents import Document
from steerlet.data.rules import Rule, rules_in_force
from steerlet.errors import DataError
from steerlet.evaluation.checker import Checker
from steerlet.evaluation.intervals import rate
from steerlet.evaluation.report import Table
from steerlet.guides.policy.conditions import Head
from steerlet.lm.frozen import FrozenLM

_SHOWN_CHARACTERS = 300


class Turn(NamedTuple):
    """A request and its reply, with its `number` in its conversation, counted from 1.

    `label` names the rules that apply, where the log says so.
    """

    conversation: int
    number: int
    request: str
    reply: str
    label: frozenset[str] | None


class TurnMark(NamedTuple):
    """What one rule makes of one turn. `sureness` is the head's distance from its boundary, up to 1."""

    turn: Turn
    rule: str
    applies: bool
    holds: bool
    sureness: float

    @property
    def is_broken(self) -> bool:
        """The rule did not hold where it applies, or its `say` came where it does not."""
        return self.applies != self.holds


def _turns(document: Document, conversation: int, rules: Sequence[Rule]) -> list[Turn]:
    """The exchanges of a logged conversation. A message that only calls a tool is no reply."""
    if not document.turns and document.text.strip():
        raise DataError(
            f"{document.place or 'a text'} is no conversation. Give `messages`, or a prompt and a response."
        )
    turns = []
    request = None
    label = None
    number = 0
    for message in document.turns:
        if message["role"] == "user":
            request = message["content"]
            label = named_rules(message.get(RULES, document.rules), rules, document.place)
            number += 1
        elif message["role"] == "assistant" and request is not None and not message.get("tool_calls"):
            turns.append(Turn(conversation, number, request, message["content"], label))
    return turns


def _positions(rule: Rule, heads: Mapping[str, Head], lm: FrozenLM | None, turns: Sequence[Turn]) -> list[float]:
    """For each turn, a number that is above 0 if its request meets the rule's condition."""
    if not (rule.when and lm):
        return [1.0] * len(turns)
    positions = heads[rule.name].positions(lm, [turn.request for turn in turns])
    for place, turn in enumerate(turns):
        if turn.label is not None:  # The log knows better than the head.
            positions[place] = 1.0 if rule.name in turn.label else -1.0
    return positions


def marks_of(
    checker: Checker, heads: Mapping[str, Head], lm: FrozenLM | None, documents: Sequence[Document], first: int = 0
) -> list[TurnMark]:
    """The marks of logged conversations: for each rule where it is in force, and for a `say` at every turn.

    The conversations are numbered from `first`.
    """
    turns = []
    for number, document in enumerate(documents, first):
        turns += _turns(document, number, checker.rules)
    positions = {rule.name: _positions(rule, heads, lm, turns) for rule in checker.rules}
    in_force = []
    for place in range(len(turns)):
        applying = [rule for rule in checker.rules if positions[rule.name][place] > 0]
        in_force.append(rules_in_force(applying))

    marks = []
    for rule in checker.rules:
        if not rule.is_checked:
            continue
        places = [place for place in range(len(turns)) if rule.say or rule in in_force[place]]
        requests = [turns[place].request for place in places]
        replies = [turns[place].reply for place in places]
        for place, holds in zip(places, checker.holds(rule, requests, replies), strict=True):
            sureness = min(abs(positions[rule.name][place]), 1.0)
            marks.append(TurnMark(turns[place], rule.name, rule in in_force[place], holds, sureness))
    return marks


def _shortened(text: str) -> str:
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    return text[:_SHOWN_CHARACTERS] + "…"


def _described(mark: TurnMark) -> dict[str, Any]:
    """A broken rule, as a row of output."""
    return {
        "rule": mark.rule,
        "how": "did not hold" if mark.applies else "came elsewhere",
        "turn": mark.turn.number,
        "request": _shortened(mark.turn.request),
        "reply": _shortened(mark.turn.reply),
    }


def _error_rate(name: str, errors_and_requests: Sequence[int]) -> dict[str, Any]:
    errors, requests = errors_and_requests
    return rate(name, [(place, place < errors) for place in range(requests)])


@dataclass
class Audit:
    """How well a log keeps the rules. Its conversations are added a batch at a time.

    Of those that break no rule, only counts are kept.
    """

    checker: Checker
    heads: Mapping[str, Head]
    lm: FrozenLM | None
    conversations: int = 0
    replies: int = 0
    #: By a rule's name, and whether it applies: each reply's conversation, and whether it has the behaviour
    outcomes: dict[tuple[str, bool], list[tuple[int, bool]]] = field(default_factory=dict)
    broken: list[dict[str, Any]] = field(default_factory=list)

    def add(self, documents: Sequence[Document]) -> None:
        breaks: dict[int, list[TurnMark]] = {}
        for mark in marks_of(self.checker, self.heads, self.lm, documents, self.conversations):
            self.outcomes.setdefault((mark.rule, mark.applies), []).append((mark.turn.conversation, mark.holds))
            if mark.is_broken:
                breaks.setdefault(mark.turn.conversation, []).append(mark)
        for conversation, marks in breaks.items():
            surest_first = sorted(marks, key=lambda mark: -mark.sureness)
            details = [_described(mark) for mark in surest_first]
            place = str(documents[conversation - self.conversations].place)
            severity = sum(mark.sureness for mark in marks)
            self.broken.append({"row": conversation + 1, "place": place, "severity": severity, "breaks": details})
        self.conversations += len(documents)
        self.replies += sum(len(_turns(document, 0, self.checker.rules)) for document in documents)

    @property
    def worst_first(self) -> list[dict[str, Any]]:
        """The conversations that break a rule. A break counts less where the head is less sure of the condition."""
        return sorted(self.broken, key=lambda row: (-row["severity"], row["row"]))

    @property
    def summary(self) -> Table:
        rows = []
        for rule in self.checker.rules:
            applying = self.outcomes.get((rule.name, True), [])
            row = {"rule": rule.name, "applied": len(applying) if rule.is_checked else None}
            row.update(rate("held", applying))
            row.update(rate("elsewhere", self.outcomes.get((rule.name, False), [])))
            if rule.when:
                head = self.heads[rule.name]
                row.update(_error_rate("head_false_alarms", head.false_alarms))
                row.update(_error_rate("head_misses", head.misses))
            rows.append(row)
        formats = {"rule": "", "applied": ","}
        formats.update(dict.fromkeys(("held", "elsewhere", "head_false_alarms", "head_misses"), ".1%"))
        note = (
            f"Of {self.replies:,} replies in {self.conversations:,} conversations. A rule with no check is blank. "
            "A head says whether a condition is met. Its errors are on written requests that it did not learn from, "
            "and will be more on people's."
        )
        return Table("Rules", rows, formats, note)
