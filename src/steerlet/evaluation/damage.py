"""What a guide broke: how the LM does on everyday prompts, closed tasks and multiple choice, with it and without."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from steerlet.console import counted, notice, progress
from steerlet.data.cases import Case
from steerlet.data.everyday import Question, everyday_prompts, marked_tasks, read_questions
from steerlet.data.prompts import read_prompts
from steerlet.errors import UserError
from steerlet.evaluation import judges
from steerlet.evaluation.intervals import rate, share
from steerlet.evaluation.measures import judged, on_subject, perplexity
from steerlet.evaluation.report import Part, Passage, Table, Texts
from steerlet.evaluation.runner import PLAIN, Arm, write
from steerlet.evaluation.settings import DamageSettings
from steerlet.evaluation.tasks import NOUNS, asking, fits, greedy_answers, is_right
from steerlet.evaluation.verdict import Cost, Loss
from steerlet.generation.chain import chained
from steerlet.generation.diversity import dist
from steerlet.generation.generator import Generator, Sample
from steerlet.generation.prompts import Prompt
from steerlet.lm.frozen import FrozenLM
from steerlet.networks.text_models import Embedder
from steerlet.replies.replay import replayed

_REPLIES_AT_ONCE = 16  # The plain LM's logits are held for all their tokens.
_SHORTER_QUESTIONS = "Give shorter --questions, or --damage false."
#: A plain LM that gets fewer of the closed tasks right, as a small base LM does, has too little to lose.
_LEAST_SHARE_RIGHT = 0.1
_EVERYDAY_FORMATS = {"kl": ".3f", "everyday_perplexity": ".1f", "repetition": ".1%", "length": ".0f"}
_EVERYDAY_FORMATS.update(everyday_on_subject=".0%", accuracy=".1%", accuracy_change="+.1%")
_TASK_FORMATS = {"tasks": ".1%", "tasks_change": "+.1%", "tasks_lost": "d", **dict.fromkeys(NOUNS, ".0%")}


def _in_runs(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def kl_from_plain(generator: Generator, plain: Generator, samples: Sequence[Sample]) -> list[float]:
    """For each of the generator's own samples, KL(guided ‖ plain) in nats, summed over its tokens."""
    lm, found = generator.lm, []
    for some in _in_runs(samples, _REPLIES_AT_ONCE):
        asked, texts = [one.prompt for one in some], [one.token_ids for one in some]
        pairs = zip(plain.prompts(asked, new_tokens=1), texts, strict=True)
        log_p = [plain.lm.logits_before(x.context(lm.tokens), ids or [0]).log_softmax(-1) for x, ids in pairs]
        totals = torch.zeros(len(some), dtype=torch.float64)
        with lm.running():
            steps = replayed(lm, chained(generator.guides), generator.prompts(asked), [[ids] for ids in texts])
            for place, (rows, log_q) in enumerate(steps):
                width = min(log_q.shape[1], log_p[0].shape[1])  # Two LMs may pad one vocabulary differently.
                ratios = log_q[:, :width] - torch.stack([log_p[row][place, :width] for row in rows]).to(log_q)
                totals[rows] += (log_q[:, :width].exp() * ratios).nansum(-1).cpu()
        found += totals.tolist()
    return found


def _asking(generator: Generator, question: str) -> Prompt:
    """In a chat the reply is begun for the LM, so that how a guide would open it does not count as knowledge."""
    prompt = asking(generator, question)
    if not prompt.is_chat:
        return prompt
    return replace(prompt, ids=prompt.ids + generator.lm.tokens.continuations(["Answer:"])[0])


def answers(generator: Generator, questions: Sequence[Question]) -> list[int]:
    """The choice with the highest log-weight for each character, as lm-evaluation-harness's `acc_norm` has it.

    A choice's log-weight is its log-probability under the guides that steer, plus the scores of those that choose.
    """
    lm, tokens, found = generator.lm, generator.lm.tokens, []
    most = max(len(one.choices) for one in questions)
    with progress("Answering questions", len(questions), show=generator.progress) as advance:
        for some in _in_runs(questions, max(generator.resampler.batch_size // most, 1)):
            prompts = [_asking(generator, one.text) for one in some]
            choices = [[*one.choices, *one.choices[:1] * (most - len(one.choices))] for one in some]
            texts = [tokens.continuations([f" {text}" for text in own]) for own in choices]
            rows, totals = [ids for own in texts for ids in own], torch.zeros(len(some) * most, dtype=torch.float64)
            longest = max(len(prompt.context(tokens)) for prompt in prompts)
            lm.check_room(longest, max(map(len, rows)), "a question", _SHORTER_QUESTIONS)
            with lm.running():
                for place, (live, log_q) in enumerate(replayed(lm, chained(generator.guides), prompts, texts)):
                    totals[live] += log_q[range(len(live)), [rows[row][place] for row in live]].cpu()
                for one in generator.resampler.scorers if generator.resampler.candidates > 1 else ():
                    scores = one.scores(tokens, [prompt.for_scorers for prompt in prompts], texts).flatten()
                    totals += (one.weight * scores.nan_to_num(0, 0, 0)).masked_fill(scores.isneginf(), -torch.inf)
            found += (totals.view(-1, most) / torch.tensor([list(map(len, own)) for own in choices])).argmax(1).tolist()
            advance(len(some))
    return found


def _only_infills(generator: Generator) -> bool:
    return getattr(generator.options, "infill", False)


def _draws_token_by_token(generator: Generator) -> bool:
    """And does not choose among whole candidates, or follow a plan."""
    return generator.has_token_law and generator.resampler.candidates == 1


def everyday_sets(settings: DamageSettings, is_chat: bool) -> tuple[list[str], list[Question]]:
    requests, questions = (
        Path(name).expanduser() if name else None for name in (settings.requests, settings.questions)
    )
    return read_prompts(requests) if requests else everyday_prompts(is_chat, "test"), read_questions(questions)


def _loss(name: str, before: Sequence[bool], after: Sequence[bool]) -> Loss:
    """From which tasks are right under the plain LM, and which under a guide."""
    pairs = list(zip(before, after, strict=True))
    return Loss(name, len(pairs), sum(before), lost=pairs.count((True, False)), gained=pairs.count((False, True)))


def _change(name: str, before: Sequence[bool], after: Sequence[bool]) -> dict[str, Any]:
    return share(name, enumerate([now - then, 1] for then, now in zip(before, after, strict=True)))


@dataclass
class Measured:
    """One arm's damage: its columns, and the right answers that it lost."""

    row: dict[str, Any] = field(default_factory=dict)
    losses: list[Loss] = field(default_factory=list)
    parts: list[Loss] = field(default_factory=list)

    def cost(self, arm: str) -> Cost:
        return Cost(arm, self.losses, self.parts, self.row.get("kl"))


class Damage:
    """It measures any generator beside `plain`. With no `fluency` LM it loads no other model either."""

    def __init__(
        self, settings: DamageSettings, plain: Generator, fluency: FrozenLM | None, device: str | None
    ) -> None:
        self.settings = settings
        self.plain = plain
        self.fluency = fluency
        self.prompts, self.questions = everyday_sets(settings, plain.is_chat([""]))
        self.tasks = [task for task in marked_tasks() if fits(plain, task)]
        self.embedder = None
        if fluency:
            try:
                self.embedder = Embedder(settings.subject_judge or judges.TOPIC_JUDGE, device)
            except UserError as error:
                fix = "Give a sentence encoder as --subject_judge, or add --damage false."
                raise UserError(f"{error}\n{fix}") from error
        self._measured: dict[Generator, Measured] = {}

    def check(self, generator: Generator) -> None:
        """That it can read every everyday prompt and every question."""
        if _only_infills(generator):
            return
        generator.prompts(self.prompts, new_tokens=1)
        if not generator.has_token_law:
            return
        tokens = generator.lm.tokens
        for question in self.questions:
            context = _asking(generator, question.text).context(tokens)
            choices = tokens.continuations([f" {text}" for text in question.choices])
            generator.lm.check_room(len(context), max(map(len, choices)), "a question", _SHORTER_QUESTIONS)

    def _everyday_columns(self, given: Generator) -> dict[str, Any]:
        room = min(side.room_after(side.prompts(self.prompts, new_tokens=1)) for side in (given, self.plain))
        generator = given.with_options(samples=1, max_new_tokens=int(min(self.settings.reply_tokens, room)))
        arm = Arm("", generator, [Case(prompt) for prompt in self.prompts])
        exchanges = write(arm).exchanges
        samples = [exchange.sample for exchange in exchanges]

        row = share("repetition", [(sample.prompt, [1 - dist(sample.token_ids, 2), 1]) for sample in samples])
        row.update(share("length", [(sample.prompt, [len(sample.token_ids), 1]) for sample in samples]))
        if self.embedder:
            row.update(on_subject("everyday_on_subject", self.embedder, exchanges))
        if self.fluency and self.fluency.fingerprint != generator.lm.fingerprint:  # It cannot judge itself.
            row.update(perplexity("everyday_perplexity", judged(arm, exchanges, None, self.fluency)))
        has_same_tokens = generator.lm.tokens.fingerprint == self.plain.lm.tokens.fingerprint
        if has_same_tokens and given is not self.plain and _draws_token_by_token(generator):
            pairs = zip(samples, kl_from_plain(generator, self.plain, samples), strict=True)
            row.update(share("kl", [(sample.prompt, [nats, len(sample.token_ids)]) for sample, nats in pairs]))
        return row

    def _choices_are_right(self, generator: Generator) -> list[bool]:
        chosen = answers(generator, self.questions)
        return [question.answer == choice for question, choice in zip(self.questions, chosen, strict=True)]

    @cached_property
    def _plain_choices_are_right(self) -> list[bool]:
        return self._choices_are_right(self.plain)

    def _add_multiple_choice(self, generator: Generator, measured: Measured) -> None:
        before = self._plain_choices_are_right
        if generator is self.plain:
            measured.row.update(rate("accuracy", enumerate(before)))
            return
        after = self._choices_are_right(generator)
        measured.row.update(rate("accuracy", enumerate(after)))
        measured.row.update(_change("accuracy_change", before, after))
        measured.losses.append(_loss("multiple-choice questions", before, after))

    @cached_property
    def _plain_answers(self) -> list[str]:
        return greedy_answers(self.plain, self.tasks, self.settings.reply_tokens)

    def _are_right(self, replies: Sequence[str]) -> list[bool]:
        return [is_right(task, reply) for task, reply in zip(self.tasks, replies, strict=True)]

    @cached_property
    def _tasks_can_show_damage(self) -> bool:
        return sum(self._are_right(self._plain_answers)) > _LEAST_SHARE_RIGHT * len(self.tasks)

    def _add_closed_tasks(self, generator: Generator, measured: Measured) -> None:
        replies = self._plain_answers
        if generator is not self.plain:
            replies = greedy_answers(generator, self.tasks, self.settings.reply_tokens)
        before = self._are_right(self._plain_answers)
        after = self._are_right(replies)
        measured.row.update(rate("tasks", enumerate(after)))
        for kind, noun in NOUNS.items():
            places = [place for place, task in enumerate(self.tasks) if task["kind"] == kind]
            measured.row.update(rate(kind, [(place, after[place]) for place in places]))
            measured.parts.append(_loss(noun, [before[place] for place in places], [after[place] for place in places]))
        if generator is self.plain:
            return

        broken = []
        for place, task in enumerate(self.tasks):
            if before[place] and not after[place]:
                broken.append({"prompt": task["prompt"], "plain": self._plain_answers[place], "reply": replies[place]})
        measured.row.update(_change("tasks_change", before, after), tasks_lost=len(broken), broken=broken)
        measured.losses.append(_loss("closed tasks", before, after))

    def of(self, generator: Generator, with_tasks: bool = True) -> Measured:
        """The closed tasks take most of the time."""
        if generator in self._measured:
            return self._measured[generator]
        if _only_infills(generator):
            notice("Everyday prompts have no gap to fill, so no damage is measured for infilling.")
            return Measured()
        measured = Measured(self._everyday_columns(generator))
        can_answer = _draws_token_by_token(generator) and all(fits(generator, task) for task in self.tasks)
        if with_tasks and can_answer and self._tasks_can_show_damage:
            self._add_closed_tasks(generator, measured)
        if generator.has_token_law:
            self._add_multiple_choice(generator, measured)
        self._measured[generator] = measured
        return measured

    @property
    def notes(self) -> list[str]:
        """For a verdict."""
        if self._tasks_can_show_damage:
            return []
        return ["The plain model gets too few of the closed tasks right for them to show damage."]

    def parts(self, rows: list[dict[str, Any]]) -> list[Part]:
        """Its tables, and the answers that guides broke. A row has an arm's columns, and the arm's label as `arm`."""
        heads = {"method": "", "strength": "g"}
        note = (
            f"On {len(self.prompts):,} everyday prompts and {len(self.questions):,} multiple-choice questions. KL is "
            "from the plain LM, in nats a token, and is blank for that LM and for a choice among candidates. "
            "Repetition is the share of a reply's bigrams that came before in it, and length is in tokens. The change "
            "in accuracy has a paired interval."
        )
        parts: list[Part] = [Table("Damage", rows, {**heads, **_EVERYDAY_FORMATS}, note)]
        if any("tasks" in row for row in rows):
            note = (
                f"The share of {len(self.tasks):,} model-written tasks that code marks as right, under greedy "
                "decoding. Lost ones were right under the plain LM. A choice among candidates has no greedy answer."
            )
            parts.append(Table("Closed tasks", rows, {**heads, **_TASK_FORMATS}, note))
        for row in reversed(rows):  # The guides come before the baselines.
            groups = []
            for task in row.get("broken", []):
                sides = {PLAIN: task["plain"], row["arm"]: task["reply"]}
                groups.append([Passage(label, task["prompt"], [(text, 0)]) for label, text in sides.items()])
            if groups:
                note = f"{counted(len(groups), 'tasks')} that the plain LM got right, and this arm got wrong."
                parts.append(Texts(f"Broken by {row['arm']}", groups, note, is_folded=True))
        return parts
