"""The one loop of every experiment on samples: check all arms, let each write in turn, and hand on what it wrote."""

import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple, Protocol

from steerlet.console import notice
from steerlet.data.cases import Case
from steerlet.data.messages import Chat, Conversation
from steerlet.errors import UserError
from steerlet.evaluation.report import Passage, Report
from steerlet.evaluation.shading import shaded
from steerlet.evaluation.unfinished import keeping_finished
from steerlet.evaluation.verdict import Role
from steerlet.generation.generator import Generator, Sample
from steerlet.generation.prompts import conversation

PLAIN = "plain"


@dataclass(frozen=True, eq=False)
class Arm:
    """One way of generating, and the cases that it is given.

    Attributes:
        method, strength: Its row of a table.
        target: What it steers toward, in an experiment that has several.
        all_turns: Whether it replies to each of a conversation's user turns, and not to the last alone.
        reminder: A text that is added to each of the user's turns.
    """

    method: str
    generator: Generator
    cases: Sequence[Case]
    strength: float | None = None
    target: str = ""
    role: Role = "guide"
    all_turns: bool = False
    reminder: str = ""

    @property
    def label(self) -> str:
        """What reports and messages call the arm."""
        label = self.method
        if self.strength is not None:
            label += f", strength {self.strength:g}"
        if self.target:
            label += f", toward {self.target}"
        return label


class Exchange(NamedTuple):
    """An arm's reply to the user's `turn` of a case, counted from 0, and the `prompt` that it was given for that."""

    case: Case
    turn: int
    prompt: str | Chat
    sample: Sample

    @property
    def request(self) -> str:
        """What the user said at that turn."""
        return self.case.requests[self.turn]

    @property
    def group(self) -> Hashable:
        """A key for the replies that are not independent: those to one prompt, or within one conversation."""
        return tuple(self.case.requests)


class Written(NamedTuple):
    """All that an arm wrote, and the time that it took."""

    exchanges: list[Exchange]
    seconds: float


def _reminded(prompt: str | Chat, reminder: str) -> str | Chat:
    """The prompt, with the reminder after each of the user's turns."""
    if not reminder:
        return prompt
    chat = conversation(prompt)
    turns = []
    for turn in chat.turns:
        if turn["role"] == "user":
            turns.append({**turn, "content": f"{turn['content']}\n\n{reminder}"})
        else:
            turns.append(turn)
    return replace(chat, turns=turns)


def _played_up_to(case: Case, replies: Sequence[str]) -> Chat:
    """The case up to the user's turn that follows those replies. They replace its own, and its tools' results."""
    chat = conversation(case.prompt)
    turns: Conversation = []
    remaining = list(replies)
    for turn in chat.turns:
        if turn["role"] in ("system", "user"):
            turns.append(turn)
        if turn["role"] == "user":
            if not remaining:
                break
            turns.append({"role": "assistant", "content": remaining.pop(0)})
    return replace(chat, turns=turns)


def _first_prompts(arm: Arm) -> list[str | Chat]:
    """For each case, the prompt of the arm's first reply to it."""
    prompts = []
    for case in arm.cases:
        prompt = _played_up_to(case, []) if arm.all_turns else case.prompt
        prompts.append(_reminded(prompt, arm.reminder))
    return prompts


def _reply_to_last_turns(arm: Arm) -> list[Exchange]:
    prompts = _first_prompts(arm)
    exchanges = []
    for place, sample in enumerate(arm.generator.generate(prompts)):
        row = place // arm.generator.options.samples
        case = arm.cases[row]
        exchanges.append(Exchange(case, len(case.requests) - 1, prompts[row], sample))
    return exchanges


def _play_all_turns(arm: Arm) -> list[Exchange]:
    """The arm's replies to every turn of its cases, each after its own earlier replies.

    Each sample is a conversation of its own, a "play". All plays take their first turn together, and so on.
    """
    generator = arm.generator.with_options(samples=1)
    plays: list[Case] = []
    for case in arm.cases:
        plays += [case] * arm.generator.options.samples
    histories: list[list[Exchange]] = [[] for _ in plays]
    for turn in range(max(len(case.requests) for case in plays)):
        going = [play for play, case in enumerate(plays) if turn < len(case.requests)]
        prompts = []
        for play in going:
            replies = [exchange.sample.answer for exchange in histories[play]]
            prompts.append(_reminded(_played_up_to(plays[play], replies), arm.reminder))
        try:
            # Each turn has rows of its own, and so other random numbers.
            samples = list(generator.generate(prompts, first_row=turn * len(plays)))
        except UserError as error:
            raise UserError(f"at turn {turn + 1}, {error}") from error
        for play, prompt, sample in zip(going, prompts, samples, strict=True):
            histories[play].append(Exchange(plays[play], turn, prompt, sample))
    return list(chain(*histories))


def write(arm: Arm) -> Written:
    """Let an arm write its replies. They come case after case, and within a case sample after sample."""
    arm.generator.lm.warm_up()
    started = time.perf_counter()
    exchanges = _play_all_turns(arm) if arm.all_turns else _reply_to_last_turns(arm)
    return Written(exchanges, time.perf_counter() - started)


def passage_of(arm: Arm, exchange: Exchange) -> Passage:
    """A reply for a report, with each token shaded by how much steering raised it."""
    return Passage(arm.label, exchange.request, shaded(arm.generator, exchange.prompt, exchange.sample))


class Experiment(Protocol):
    """What judges arms, one after another."""

    def check(self, arm: Arm) -> None:
        """Refuse an arm that it could not judge."""

    def add(self, arm: Arm, written: Written) -> None:
        """Judge what an arm wrote."""

    def report(self) -> Report | None:
        """The report of the arms so far. It is None until there is something to show."""


@contextmanager
def naming_arm(name: str) -> Iterator[None]:
    """A context in which a user's mistake is told with the name of its arm."""
    try:
        yield
    except UserError as error:
        raise UserError(f"in the arm {name!r}: {error}") from error


def run_arms(experiment: Experiment, arms: Sequence[Arm]) -> Report:
    """Run an experiment on its arms, and give its report.

    Every arm is checked before the first one runs. If one fails later, the report of those before it is kept.
    """
    for arm in arms:
        with naming_arm(arm.method):
            experiment.check(arm)
            arm.generator.prompts(_first_prompts(arm))
            if arm.generator.resampler.server:
                arm.generator.resampler.server.check()
    for number, arm in enumerate(arms, 1):
        notice(f"Writing, {number} of {len(arms)}: {arm.label}")
        with keeping_finished(experiment.report, f"the arm {arm.label!r}"):
            experiment.add(arm, write(arm))
    report = experiment.report()
    assert report is not None
    return report
