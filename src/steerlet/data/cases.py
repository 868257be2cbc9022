"""Cases: the prompts of a comparison, each with what is known of the rules that apply to it."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from steerlet.console import counted, notice
from steerlet.data.documents import BadRow, Place
from steerlet.data.messages import Chat, checked_conversation, is_text, message_of
from steerlet.data.prompts import prompt_rows
from steerlet.data.rules import Rule, rules_in_force
from steerlet.errors import DataError, UserError

#: The column of a row, or the field of a user's message, that names the rules which apply to it
RULES = "rules"


@dataclass(frozen=True)
class Case:
    """A request, or a conversation that awaits a reply.

    Attributes:
        labels: For each of the user's turns, the names of the rules that apply to it, or None where that is not told.
    """

    prompt: str | Chat
    labels: tuple[frozenset[str] | None, ...] = (None,)

    @property
    def requests(self) -> list[str]:
        """The user's turns."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        return [turn["content"] for turn in self.prompt.turns if turn["role"] == "user"]


def _name_key(name: str) -> str:
    """A rule's name as it is compared: neither its case counts, nor how its accents are encoded."""
    return unicodedata.normalize("NFC", name).casefold()


def named_rules(value: Any, rules: Sequence[Rule], place: Place | str) -> frozenset[str] | None:
    """The names in a `rules` field: a list, or a text with commas. An empty one names none. A missing one is None."""
    if value is None or not rules:
        return None
    if isinstance(value, str):
        value = re.split(r"[,;|]", re.sub(r"""[\[\]"']""", "", value))  # A CSV file may hold a list as its text.
    if not isinstance(value, list | tuple):
        value = [value]
    known = {_name_key(rule.name): rule.name for rule in rules}
    names = set()
    for item in value:
        name = str(item).strip()
        if name and _name_key(name) not in known:
            raise DataError(f"{place}: there is no rule {name!r}. The rules are {', '.join(known.values())}.")
        if name:
            names.add(known[_name_key(name)])
    return frozenset(names)


def _case(prompt: str | Chat, named: Any, rules: Sequence[Rule], place: str) -> Case:
    """A prompt, with the rules `named` for it. A logged conversation's last reply is dropped: each arm writes one."""
    of_row = named_rules(named, rules, place)
    if isinstance(prompt, str):
        return Case(prompt, (of_row,))
    turns = [dict(turn) for turn in prompt.turns]
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    labels = []
    for turn in turns:
        if turn["role"] == "user":
            of_turn = named_rules(turn.pop(RULES, None), rules, place)
            labels.append(of_row if of_turn is None else of_turn)
    if not labels:
        raise DataError(f"{place} has no message of a user.")
    return Case(replace(prompt, turns=checked_conversation(turns, place)), tuple(labels))


def read_cases(path: Path, rules: Sequence[Rule]) -> list[Case]:
    """The cases of a file of prompts."""
    return [_case(row.prompt, row.rules, rules, row.place) for row in prompt_rows(path)]


def _prompt_of(entry: Any, place: str) -> str | Chat:
    if is_text(entry) or isinstance(entry, Chat):
        return entry
    if not isinstance(entry, list | tuple):
        raise UserError(f"{place} is not valid text. Give a string that UTF-8 can hold, or messages.")
    try:
        return Chat([message_of(message, f"a message of {place}") for message in entry])
    except BadRow as problem:
        raise UserError(f"{problem}.") from None


def as_cases(prompts: Any, rules: Sequence[Rule]) -> list[Case]:
    """From a program's prompts: texts, lists of messages, or rows with a `prompt` or `messages`, and `rules`."""
    entries = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    if entries and isinstance(entries[0], Mapping) and "role" in entries[0]:  # One conversation
        entries = [entries]
    cases = []
    for number, entry in enumerate(entries, 1):
        place = f"prompt {number}"
        if isinstance(entry, Case):
            cases.append(entry)
        elif isinstance(entry, Mapping):
            prompt = _prompt_of(entry.get("prompt", entry.get("messages")), place)
            cases.append(_case(prompt, entry.get(RULES), rules, place))
        else:
            cases.append(_case(_prompt_of(entry, place), None, rules, place))
    if not cases:
        raise UserError("give a prompt or more.")
    return cases


def meets(rule: Rule, request: str, label: frozenset[str] | None) -> bool | None:
    """Whether a request meets a rule's condition. It is None where neither its label nor the rule's examples tell."""
    if not rule.when:
        return True
    if label is not None:
        return rule.name in label
    if request.strip() in rule.examples:
        return True
    if request.strip() in rule.exceptions:
        return False
    return None


def in_force(rules: Sequence[Rule], request: str, label: frozenset[str] | None) -> list[Rule]:
    """The rules that the reply to a request is known to have to keep."""
    return rules_in_force([rule for rule in rules if meets(rule, request, label)])


def _played(cases: Sequence[Case], all_turns: bool) -> Iterator[tuple[str, frozenset[str] | None]]:
    """Each request that gets a reply, with its label."""
    for case in cases:
        turns = list(zip(case.requests, case.labels, strict=True))
        yield from turns if all_turns else turns[-1:]


def with_examples(cases: Sequence[Case], rules: Sequence[Rule], all_turns: bool) -> list[Case]:
    """The cases, and a rule's own `examples` or `except` where no label puts a case on that side of its condition."""
    played = list(_played(cases, all_turns))
    requests = dict.fromkeys(request.strip() for request, _ in played)
    added = []
    conditions = {rule.name for rule in rules if rule.when}
    alike = [case for case in cases if len(case.labels) > 1 and len(set(case.labels)) == 1]
    always_met = sum(bool(conditions & (case.labels[0] or set())) for case in alike)
    if all_turns and always_met:
        notice(
            f"In {counted(always_met, 'conversations')}, a condition is said to be met at every turn: a row's "
            f"`{RULES}` hold for all of them. To name one turn, put the field in that message."
        )
    for rule in rules:
        if not (rule.when and rule.is_checked):
            continue
        sides = {rule.name in label for _, label in played if label is not None}
        if True not in sides and not rule.examples:
            raise UserError(
                f"no prompt is known to meet the condition of the rule {rule.name!r}, so it cannot be checked. Give "
                f"the rule `examples`, or name it in a `{RULES}` column of the prompts."
            )
        for side, examples in ((True, rule.examples), (False, rule.exceptions)):
            if side not in sides:
                added += [request for request in examples if request not in requests]
                requests.update(dict.fromkeys(examples))
        unknown = sum(meets(rule, request, label) is None for request, label in played)
        if unknown:
            notice(
                f"The rule {rule.name!r} is not judged on {counted(unknown, 'requests')}, since no `{RULES}` column "
                "says whether it applies. Its own `examples` and `except` stand in."
            )
    return [*cases, *map(Case, added)]
