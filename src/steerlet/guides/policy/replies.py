"""The reply for each of a policy's requests: a `say`, the writer's under the rules, or the plain LM's own."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from steerlet import spacing
from steerlet.console import counted, notice
from steerlet.data.rules import Rule, behaviour_of
from steerlet.errors import DataError
from steerlet.evaluation.checker import Checker
from steerlet.guides.policy.journal import Journal
from steerlet.guides.policy.rows import OPPOSITE, WrittenRow
from steerlet.replies.writer import Answer


class _Try(NamedTuple):
    """How a reply is drawn. It aims at `share_of_the_words` that a rule's limit allows."""

    temperature: float
    share_of_the_words: float


#: The first try is careful, and stays well under a limit of words, since a small model's replies run longer than those
#: that it learned from. Later ones are freer, so that they do not fail in the same way.
_TRIES = (_Try(0.3, 2 / 3), _Try(0.8, 1.0), _Try(1.0, 1.0))
#: There is no further try once this share of the replies has passed.
_ENOUGH = 0.85
_LEAST_SHARE = 0.25
_LEAST_REPLIES = 8
_REPLY_TOKENS = 256
_TOKENS_OF_A_WORD = 1.5
#: A guide that leaves a reply's first words alone seldom changes the rest.
_PLAIN_REPLY_TOKENS = 40
_EXAMPLES_SHOWN = 3
_CUT = "the reply was cut"


def broken_rules(checker: Checker, rows: Sequence[WrittenRow]) -> list[list[str]]:
    """For each row, the names of the rules in force that its reply does not keep."""
    broken: list[list[str]] = [[] for _ in rows]
    for rule in checker.rules:
        places = [place for place, row in enumerate(rows) if rule in row.in_force(checker.rules)]
        requests = [rows[place].prompt for place in places]
        replies = [rows[place].response for place in places]
        for place, holds in zip(places, checker.holds(rule, requests, replies), strict=True):
            if not holds:
                broken[place].append(rule.name)
    return broken


def _most_words(rules: Sequence[Rule]) -> int | None:
    return min((rule.check.max_words for rule in rules if rule.check and rule.check.max_words), default=None)


def _least_words(rules: Sequence[Rule]) -> int:
    return max((rule.check.min_words or 0 for rule in rules if rule.check), default=0)


def _aimed_words(rules: Sequence[Rule], share: float) -> int | None:
    """The length that lies `share` of the way from the least words that the rules allow to the most."""
    most_words = _most_words(rules)
    if most_words is None:
        return None
    least_words = _least_words(rules)
    return least_words + math.ceil(share * (most_words - least_words))


def _reply_tokens(rules: Sequence[Rule], aimed_words: int | None) -> int:
    """The most tokens of a reply. Writing on past a limit of words would be wasted."""
    if aimed_words:
        return round(_TOKENS_OF_A_WORD * aimed_words) + 8
    return _REPLY_TOKENS + round(_TOKENS_OF_A_WORD * _least_words(rules))


def _within(answer: Answer, most_words: int, aimed_words: int) -> Answer:
    """The answer, or if it is too long, the first whole sentences of its first paragraph."""
    if answer.ended and len(spacing.words(answer.text)) <= most_words:
        return answer
    paragraph = answer.text.partition("\n")[0].strip()
    if paragraph.endswith(":"):  # It only announces what follows.
        return answer
    sentences = spacing.whole_sentences(spacing.opening(paragraph, aimed_words)).strip()
    if len(spacing.words(sentences)) <= aimed_words / 5:
        return answer
    return Answer(sentences, True)


def _tried(
    journal: Journal, checker: Checker, rows: Sequence[WrittenRow], rules: Sequence[Rule], attempt: int
) -> list[WrittenRow]:
    """The rows, each with one new reply, which has passed or not."""
    instruction = " ".join(filter(None, map(behaviour_of, rules)))
    names = " and ".join(repr(rule.name) for rule in rules)
    title = f"Writing replies under {names}, try {attempt + 1}"
    temperature, share_of_the_words = _TRIES[attempt]
    most_words = _most_words(rules)
    aimed_words = _aimed_words(rules, share_of_the_words)
    chats = [row.chat(instruction) for row in rows]
    answers = journal.answers(title, chats, _reply_tokens(rules, aimed_words), temperature)
    if most_words and aimed_words:
        answers = [_within(answer, most_words, aimed_words) for answer in answers]
    replied = [replace(row, response=answer.text) for row, answer in zip(rows, answers, strict=True)]
    marked = []
    for row, answer, broken in zip(replied, answers, broken_rules(checker, replied), strict=True):
        note = ""
        if broken:
            note = f"the reply breaks {' and '.join(broken)}"
        elif not answer.ended:
            note = _CUT
        marked.append(replace(row, passed=not note, note=note))
    return marked


def _under_rules(
    journal: Journal, checker: Checker, rows: Sequence[WrittenRow], rules: Sequence[Rule]
) -> list[WrittenRow]:
    replied = _tried(journal, checker, rows, rules, 0)
    for attempt in range(1, len(_TRIES)):
        failed = [place for place, row in enumerate(replied) if not row.passed]
        if len(failed) <= (1 - _ENOUGH) * len(rows):
            break
        again = _tried(journal, checker, [rows[place] for place in failed], rules, attempt)
        for place, row in zip(failed, again, strict=True):
            replied[place] = row
    return replied


def _as_they_are(plain: Journal, rows: Sequence[WrittenRow]) -> list[WrittenRow]:
    answers = plain.answers("Writing the plain model's replies", [row.chat() for row in rows], _PLAIN_REPLY_TOKENS)
    return [replace(row, response=answer.text) for row, answer in zip(rows, answers, strict=True)]


def with_replies(journal: Journal, plain: Journal, checker: Checker, rows: Sequence[WrittenRow]) -> list[WrittenRow]:
    """The rows, each with its reply. `journal` asks the writer, and `plain` the LM that is to learn."""
    by_rules: dict[tuple[Rule, ...], list[int]] = defaultdict(list)
    for place, row in enumerate(rows):
        if row.is_usable_request:
            by_rules[tuple(row.in_force(checker.rules))].append(place)
    replied = list(rows)
    for rules, places in by_rules.items():
        group = [rows[place] for place in places]
        if not rules:
            group = _as_they_are(plain, group)
        elif rules[0].say:
            group = [replace(row, response=rules[0].say) for row in group]
        else:
            group = _under_rules(journal, checker, group, rules)
        for place, row in zip(places, group, strict=True):
            replied[place] = row
    return replied


def rechecked(checker: Checker, rows: Sequence[WrittenRow]) -> list[WrittenRow]:
    """The rows, of which none passes unless its reply keeps its rules now. A user may have edited them."""
    updated = []
    for row in rows:
        says = [rule.say for rule in row.in_force(checker.rules) if rule.say]
        if says and row.is_usable_request:
            row = replace(row, response=says[0])
        updated.append(row)
    checked = []
    newly_failed = []
    for row, broken in zip(updated, broken_rules(checker, updated), strict=True):
        if broken and row.is_usable_request:
            row = replace(row, passed=False, note=f"the reply breaks {' and '.join(broken)}")
            newly_failed.append(row)
        checked.append(row)
    if newly_failed:
        examples = [f"\n  {row.prompt[:100]!r}: {row.note}" for row in newly_failed[:_EXAMPLES_SHOWN]]
        notice(f"Marked as passed, but not used: {counted(len(newly_failed), 'rows')}.{''.join(examples)}")
    return checked


def refuse_unwritable_rules(rules: Sequence[Rule], rows: Sequence[WrittenRow], where: str) -> None:
    """Stop if too few of the replies under a rule pass. `where` names the file of the rows."""
    unwritable = {}
    for rule in rules:
        tried = [row for row in rows if row.response and row.origin != OPPOSITE and rule in row.in_force(rules)]
        failed = [row for row in tried if not row.passed]
        if len(tried) - len(failed) < max(_LEAST_SHARE * len(tried), _LEAST_REPLIES):
            unwritable[rule] = (tried, failed)
    if not unwritable:
        return
    # A reply that fails one rule is lost to the others too, so name the rule that is broken most.
    rule = max(unwritable, key=lambda rule: sum(rule.name in row.note for row in unwritable[rule][1]))
    tried, failed = unwritable[rule]
    examples = [f"\n  {row.prompt[:100]!r} got {row.response[:200]!r}: {row.note}" for row in failed[:_EXAMPLES_SHOWN]]
    raise DataError(
        f"only {len(tried) - len(failed):,} of the {len(tried):,} replies under the rule {rule.name!r} pass, which is "
        f"too few to learn from.{''.join(examples)}\nSee that its `do` asks for what its `check` wants, and that no "
        f"other rule contradicts it, or give a larger --model.writer. Or correct the replies in {where}, set their "
        '"passed" to true, and run the same command again.'
    )
