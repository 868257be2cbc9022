"""From a file of rules to a policy's written data: requests, sorted by the conditions that they meet, and replies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from steerlet.data.rules import Rule
from steerlet.evaluation.checker import Checker
from steerlet.guides.policy import requests
from steerlet.guides.policy.conditions import fit_heads
from steerlet.guides.policy.journal import Journal
from steerlet.guides.policy.replies import with_replies
from steerlet.guides.policy.rows import WrittenRow
from steerlet.keys import integer, permutation
from steerlet.lm.frozen import FrozenLM

#: The `origin` of the requests of --data.source, with a `rules` column or without, and of a rule's own
LABELLED = "yours, labelled"
UNLABELLED = "yours"
_IN_THE_RULES = "in the rules"
#: A head is sure of a request that lies this far from its boundary.
_SURE = 0.4
_CONTROLS = 4
#: So many of the requests that lie nearest to a condition, and outside it, each get more of their like.
_MINED = 14
_PERCENT_FOR_VALIDATION = 6
_PERCENT_FOR_TEST = 12
_FOR_A_SECOND_OPINION = (
    'A user typed this message to an assistant: "{request}"\n\nIs the following true of that message? {when}\n\n'
    "Answer yes or no."
)


def _split(row: WrittenRow) -> str:
    """A row's split, by a hash. A rule's own examples are what the user most wants learned, so none is held out."""
    percent = integer("split", row.prompt) % 100
    if row.origin == _IN_THE_RULES or percent >= _PERCENT_FOR_TEST + _PERCENT_FOR_VALIDATION:
        return "train"
    return "test" if percent < _PERCENT_FOR_TEST else "validation"


def _shuffled(rows: Sequence[WrittenRow]) -> list[WrittenRow]:
    """A head learns from the first rows alone, if there are too many."""
    return [rows[place] for place in permutation(("written",), len(rows))]


def _set_aside(row: WrittenRow, note: str) -> WrittenRow:
    return replace(row, passed=False, note=note)


def _meeting(row: WrittenRow, rule: Rule) -> WrittenRow:
    return replace(row, rules=tuple(sorted({*row.rules, rule.name})))


@dataclass(frozen=True)
class Writing:
    """The writing of one policy's data.

    Attributes:
        lm: The LM that is to learn.
        journal: Asks the writer.
        plain: Asks that LM, for the replies that are not to change.
    """

    checker: Checker
    lm: FrozenLM
    journal: Journal
    plain: Journal

    @property
    def conditional(self) -> list[Rule]:
        return [rule for rule in self.checker.rules if rule.when]

    def _written_requests(self, labelled: Sequence[WrittenRow]) -> list[WrittenRow]:
        """The rules' own examples, and all the writer's requests. The user's `labelled` help to find near misses."""
        rows = []
        for rule in self.checker.rules:
            names = (rule.name,) if rule.when else ()
            rows += [WrittenRow(request, rules=names, origin=_IN_THE_RULES) for request in rule.examples]
            rows += [WrittenRow(request, origin=_IN_THE_RULES) for request in rule.exceptions]
        others = requests.on_anything(self.journal)
        for rule in self.conditional:
            meeting = requests.meeting(self.journal, rule)
            rows += meeting + requests.near_misses(self.journal, rule, meeting, others)
        rows = requests.without_near_copies(rows + others)
        return requests.without_near_copies(rows + self._mined([*rows, *labelled]))

    def _mined(self, rows: Sequence[WrittenRow]) -> list[WrittenRow]:
        """Near misses where a first head errs. A request that it is sure of may well meet the condition."""
        rows = _shuffled(rows)
        heads = fit_heads(self.lm, self.checker.rules, rows)
        mined = []
        for rule in self.conditional:
            outside = []
            for row, position in zip(rows, heads[rule.name].positions, strict=False):
                if rule.name not in row.rules and position < _SURE:
                    outside.append((position, row))
            outside.sort(key=lambda pair: pair[0], reverse=True)
            closest = [row for _, row in outside[:_MINED]]
            mined += requests.like_the_closest(self.journal, rule, closest)
        return mined

    def _asked(self, rule: Rule, rows: Sequence[WrittenRow]) -> list[bool]:
        asks = [_FOR_A_SECOND_OPINION.format(request=row.prompt[:1000], when=rule.when) for row in rows]
        answers = self.journal.answers(f"Sorting doubtful requests for {rule.name!r}", asks, tokens=3, temperature=0)
        return ["yes" in answer.text.casefold() for answer in answers]

    def _can_sort(self, rule: Rule, rows: Sequence[WrittenRow], positions: Sequence[float]) -> bool:
        """Whether the writer sorts the clearest requests of each side rightly. A small one says "no" to all."""
        order = sorted(range(len(positions)), key=lambda place: positions[place])
        clearest = order[:_CONTROLS] + order[-_CONTROLS:]
        opinions = self._asked(rule, [rows[place] for place in clearest])
        return opinions == [positions[place] > 0 for place in clearest]

    def _second_opinions(
        self, rule: Rule, rows: Sequence[WrittenRow], positions: Sequence[float], can_sort: bool
    ) -> list[bool | None]:
        """Whether each meets the condition: by a writer that can sort, and otherwise by the head where it is sure."""
        if can_sort:
            return list(self._asked(rule, rows))
        return [position > 0 if abs(position) >= _SURE else None for position in positions]

    def _without_doubts(
        self, rows: list[WrittenRow], rule: Rule, positions: Sequence[float], can_sort: bool
    ) -> list[WrittenRow]:
        """The rows, with those set aside whose label both the head and a second opinion are against.

        A written request may not be what it was written to be, and an everyday one may meet the condition.
        """
        doubtful = []
        for place, (row, position) in enumerate(zip(rows, positions, strict=False)):
            is_users = row.origin == LABELLED or row.prompt in (*rule.examples, *rule.exceptions)
            if row.passed and not is_users and (position > 0) != (rule.name in row.rules):
                doubtful.append(place)
        opinions = self._second_opinions(
            rule, [rows[place] for place in doubtful], [positions[place] for place in doubtful], can_sort
        )
        rows = list(rows)
        for place, meets in zip(doubtful, opinions, strict=True):
            if meets == (positions[place] > 0):
                doubt = "may meet" if meets else "may not meet"
                rows[place] = _set_aside(rows[place], f"it {doubt} the condition of {rule.name}")
        return rows

    def _sorted(
        self, rows: list[WrittenRow], rule: Rule, positions: Sequence[float], can_sort: bool
    ) -> list[WrittenRow]:
        """A user's requests, by the head where that is sure, and otherwise where a second opinion agrees with it."""
        unsure = [place for place, position in enumerate(positions) if abs(position) < _SURE]
        opinions = self._second_opinions(
            rule, [rows[place] for place in unsure], [positions[place] for place in unsure], can_sort
        )
        rows = list(rows)
        for place, position in enumerate(positions):
            if position > 0:
                rows[place] = _meeting(rows[place], rule)
        for place, meets in zip(unsure, opinions, strict=True):
            if meets != (positions[place] > 0):
                rows[place] = _set_aside(rows[place], f"it may or may not meet the condition of {rule.name}")
        return rows

    def rows(self, users_rows: Sequence[WrittenRow]) -> list[WrittenRow]:
        """All the written data: the writer's requests and the user's, each sorted by condition and given a reply."""
        labelled = [row for row in users_rows if row.origin == LABELLED]
        labelled = _shuffled(self._written_requests(labelled) + labelled)
        unlabelled = [row for row in users_rows if row.origin != LABELLED]
        heads = fit_heads(self.lm, self.checker.rules, labelled)
        for rule in self.conditional:
            head, positions = heads[rule.name]
            can_sort = self._can_sort(rule, labelled, positions)
            labelled = self._without_doubts(labelled, rule, positions, can_sort)
            of_unlabelled = head.positions(self.lm, [row.prompt for row in unlabelled])
            unlabelled = self._sorted(unlabelled, rule, of_unlabelled, can_sort)

        rows = []
        for row in sorted(labelled + unlabelled, key=lambda row: row.origin):
            names = tuple(rule.name for rule in row.applying(self.checker.rules))
            row = replace(row, rules=names, split=_split(row))
            if len({rule.say for rule in row.in_force(self.checker.rules)}) > 1:
                row = _set_aside(row, "two rules with a `say` apply")
            rows.append(row)
        rows = with_replies(self.journal, self.plain, self.checker, rows)
        return rows + requests.opposites(self.journal, self.checker.rules)
