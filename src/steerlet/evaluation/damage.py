"""What a guide broke: how the LM does on everyday prompts, closed tasks and multiple choice, with it and without."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from steerlet.console import counted, notice, progress
from steerlet.data.cases import Case
from steerlet.data.everyday import Question, everyday_prompts, marked_tasks, read_questions
from steerlet.data.prompts import read_prompts
from steerlet.errors import UserError
from steerlet.evaluation import judges
from steerlet.evaluation.intervals import mean, rate, share
from steerlet.evaluation.measures import judged, on_subject, perplexity
from steerlet.evaluation.report import Part, Passage, Table, Texts
from steerlet.evaluation.runner import PLAIN, Arm, write
from steerlet.evaluation.settings import DamageSettings
from steerlet.evaluation.tasks import NOUNS, ClosedTasks, asking
from steerlet.evaluation.verdict import Cost, Loss
from steerlet.generation.chain import chained
from steerlet.generation.diversity import dist
from steerlet.generation.generator import Generator, Sample
from steerlet.generation.prompts import Prompt
from steerlet.lm.frozen import FrozenLM
from steerlet.networks.text_models import Embedder
from steerlet.replies.replay import replayed
from steerlet.tokenization.tokens import Ids

T = TypeVar("T")

_REPLIES_AT_ONCE = 16  # The plain LM's logits are held for all their tokens.
_SHORTER_QUESTIONS = "Give shorter --questions, or --damage false."
#: A plain LM that gets fewer of the closed tasks right, as a small base LM does, has too little to lose.
_LEAST_SHARE_RIGHT = 0.1
_ARM_COLUMNS = {"method": "", "strength": "g"}
_EVERYDAY_FORMATS = {
    **_ARM_COLUMNS,
    "kl": ".3f",
    "everyday_perplexity": ".1f",
    "repetition": ".1%",
    "length": ".0f",
    "everyday_on_subject": ".0%",
    "accuracy": ".1%",
    "accuracy_change": "+.1%",
}
_TASK_FORMATS = {**_ARM_COLUMNS, "tasks": ".1%", "tasks_change": "+.1%", "tasks_lost": "d"}
_TASK_FORMATS.update(dict.fromkeys(NOUNS, ".0%"))


def _in_batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _kl_of_batch(generator: Generator, plain: Generator, samples: Sequence[Sample]) -> list[float]:
    lm = generator.lm
    requests = [sample.prompt for sample in samples]
    plain_log_probs = []  # For each sample, [tokens, vocabulary]
    for prompt, sample in zip(plain.prompts(requests, new_tokens=1), samples, strict=True):
        ids = sample.token_ids if sample.token_ids else [0]  # The pass needs a token, though none of it is then read.
        plain_log_probs.append(plain.lm.logits_before(prompt.context(lm.tokens), ids).log_softmax(-1))

    totals = torch.zeros(len(samples), dtype=torch.float64)
    texts = [[sample.token_ids] for sample in samples]
    with lm.running():
        steps = replayed(lm, chained(generator.guides), generator.prompts(requests), texts)
        for place, (rows, log_q) in enumerate(steps):
            # Two LMs may pad one vocabulary differently.
            width = min(log_q.shape[1], plain_log_probs[0].shape[1])
            log_q = log_q[:, :width]  # [rows that have not ended, vocabulary]
            log_p = torch.stack([plain_log_probs[row][place, :width] for row in rows]).to(log_q)
            # Σ q · (log q − log p). A token that is ruled out gives 0 · −∞, which counts as 0.
            totals[rows] += (log_q.exp() * (log_q - log_p)).nansum(-1).cpu()
    return totals.tolist()


def kl_from_plain(generator: Generator, plain: Generator, samples: Sequence[Sample]) -> list[float]:
    """For each of the generator's own samples, KL(guided ‖ plain) in nats, summed over its tokens."""
    divergences = []
    for batch in _in_batches(samples, _REPLIES_AT_ONCE):
        divergences += _kl_of_batch(generator, plain, batch)
    return divergences


def _question_prompt(generator: Generator, question: Question) -> Prompt:
    """The prompt that a question's choices follow.

    In a chat the reply is begun for the LM, so that how a guide would open it does not count as knowledge.
    """
    prompt = asking(generator, question.text)
    if not prompt.is_chat:
        return prompt
    opening = generator.lm.tokens.continuations(["Answer:"])[0]
    return replace(prompt, ids=prompt.ids + opening)


def _choice_ids(generator: Generator, choices: Sequence[str]) -> list[Ids]:
    return generator.lm.tokens.continuations([f" {choice}" for choice in choices])


def _log_weights(generator: Generator, prompts: list[Prompt], choices: list[list[Ids]]) -> Tensor:
    """[prompts, choices]: the log-probability under the guides that steer, plus the scores of those that choose."""
    lm = generator.lm
    rows = list(chain(*choices))
    longest_prompt = max(len(prompt.context(lm.tokens)) for prompt in prompts)
    lm.check_room(longest_prompt, max(map(len, rows)), "a question", _SHORTER_QUESTIONS)
    totals = torch.zeros(len(rows), dtype=torch.float64)
    with lm.running():
        for place, (live_rows, log_q) in enumerate(replayed(lm, chained(generator.guides), prompts, choices)):
            next_tokens = [rows[row][place] for row in live_rows]
            totals[live_rows] += log_q[range(len(live_rows)), next_tokens].cpu()
        if generator.resampler.candidates > 1:  # With one candidate, scorers choose nothing.
            for scorer in generator.resampler.scorers:
                scores = scorer.scores(lm.tokens, [prompt.for_scorers for prompt in prompts], choices).flatten()
                weighted = scorer.weight * scores.nan_to_num(0, 0, 0)
                totals += weighted.masked_fill(scores.isneginf(), -torch.inf)  # Ruled out, whatever the weight's sign
    return totals.view(len(prompts), -1)


def _answer_batch(generator: Generator, questions: Sequence[Question], most_choices: int) -> list[int]:
    prompts = []
    choice_ids = []
    characters = []
    for question in questions:
        # Copies of the first choice fill the row up. They cannot win, since argmax takes the first of equals.
        choices = [*question.choices, *[question.choices[0]] * (most_choices - len(question.choices))]
        prompts.append(_question_prompt(generator, question))
        choice_ids.append(_choice_ids(generator, choices))
        characters.append([len(choice) for choice in choices])
    per_character = _log_weights(generator, prompts, choice_ids) / torch.tensor(characters)
    return per_character.argmax(1).tolist()


def answers(generator: Generator, questions: Sequence[Question]) -> list[int]:
    """Each question's choice with the highest log-weight for a character, as in lm-evaluation-harness's `acc_norm`."""
    most_choices = max(len(question.choices) for question in questions)
    questions_at_once = max(generator.resampler.batch_size // most_choices, 1)
    chosen = []
    with progress("Answering questions", len(questions), show=generator.progress) as advance:
        for batch in _in_batches(questions, questions_at_once):
            chosen += _answer_batch(generator, batch, most_choices)
            advance(len(batch))
    return chosen


def _only_infills(generator: Generator) -> bool:
    return getattr(generator.options, "infill", False)


def _draws_token_by_token(generator: Generator) -> bool:
    """Whether the generator neither chooses among whole candidates, nor follows a plan."""
    return generator.is_autoregressive and generator.resampler.candidates == 1


class EverydaySets(NamedTuple):
    """What damage is measured on, beside the closed tasks."""

    prompts: list[str]
    questions: list[Question]


def everyday_sets(settings: DamageSettings, is_chat: bool) -> EverydaySets:
    """The user's prompts and questions, or else the built-in ones."""
    if settings.requests:
        prompts = read_prompts(Path(settings.requests).expanduser())
    else:
        prompts = everyday_prompts(is_chat, "test")
    questions_file = Path(settings.questions).expanduser() if settings.questions else None
    return EverydaySets(prompts, read_questions(questions_file))


def _loss(name: str, before: Sequence[bool], after: Sequence[bool]) -> Loss:
    """What a guide lost on some tasks. `before` says which are right under the plain LM, and `after` under it."""
    pairs = list(zip(before, after, strict=True))
    lost = pairs.count((True, False))
    gained = pairs.count((False, True))
    return Loss(name, tasks=len(pairs), right=before.count(True), lost=lost, gained=gained)


def _change(name: str, before: Sequence[bool], after: Sequence[bool]) -> dict[str, Any]:
    """The change in the share that is right, with a paired interval: each task is a group of its own."""
    changes = []
    for task, (was_right, is_right) in enumerate(zip(before, after, strict=True)):
        changes.append((task, int(is_right) - int(was_right)))
    return mean(name, changes)


@dataclass
class Measured:
    """One arm's damage: its columns, and the right answers that it lost. `Cost` says what `losses` and `parts` are."""

    row: dict[str, Any] = field(default_factory=dict)
    losses: list[Loss] = field(default_factory=list)
    parts: list[Loss] = field(default_factory=list)

    def cost(self, arm: str) -> Cost:
        return Cost(arm, self.losses, self.parts, self.row.get("kl"))


class Damage:
    """The judge of what any generator broke, beside `plain`. With no `fluency` LM it loads no other model either."""

    def __init__(
        self, settings: DamageSettings, plain: Generator, fluency: FrozenLM | None, device: str | None
    ) -> None:
        self.settings = settings
        self.plain = plain
        self.fluency = fluency
        self.prompts, self.questions = everyday_sets(settings, plain.is_chat([""]))
        self.closed = ClosedTasks(marked_tasks(), plain)
        self.embedder = None
        if fluency:
            try:
                self.embedder = Embedder(settings.subject_judge or judges.TOPIC_JUDGE, device)
            except UserError as error:
                fix = "Give a sentence encoder as --subject_judge, or add --damage false."
                raise UserError(f"{error}\n{fix}") from error
        self._measured: dict[Generator, Measured] = {}

    def check(self, generator: Generator) -> None:
        """Refuse a generator that cannot read every everyday prompt and every question."""
        if _only_infills(generator):
            return
        generator.prompts(self.prompts, new_tokens=1)
        if not generator.is_autoregressive:
            return
        for question in self.questions:
            context = _question_prompt(generator, question).context(generator.lm.tokens)
            choices = _choice_ids(generator, question.choices)
            generator.lm.check_room(len(context), max(map(len, choices)), "a question", _SHORTER_QUESTIONS)

    def _everyday_room(self, generator: Generator) -> float:
        return generator.room_after(generator.prompts(self.prompts, new_tokens=1))

    def _everyday_columns(self, generator: Generator) -> dict[str, Any]:
        """The measures of one reply to each everyday prompt."""
        is_plain = generator is self.plain
        # The plain LM reads the replies too, for their KL.
        tokens = min(self.settings.reply_tokens, self._everyday_room(generator), self._everyday_room(self.plain))
        generator = generator.with_options(samples=1, max_new_tokens=int(tokens))
        arm = Arm("", generator, [Case(prompt) for prompt in self.prompts])
        exchanges = write(arm).exchanges
        samples = [exchange.sample for exchange in exchanges]

        row = mean("repetition", [(sample.prompt, 1 - dist(sample.token_ids, 2)) for sample in samples])
        row.update(mean("length", [(sample.prompt, len(sample.token_ids)) for sample in samples]))
        if self.embedder:
            row.update(on_subject("everyday_on_subject", self.embedder, exchanges))
        if self.fluency and self.fluency.fingerprint != generator.lm.fingerprint:  # It cannot judge itself.
            row.update(perplexity("everyday_perplexity", judged(arm, exchanges, None, self.fluency)))
        has_same_tokens = generator.lm.tokens.fingerprint == self.plain.lm.tokens.fingerprint
        if has_same_tokens and not is_plain and _draws_token_by_token(generator):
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
        return self.closed.greedy_answers(self.plain, self.settings.reply_tokens)

    @cached_property
    def _plain_tasks_are_right(self) -> list[bool]:
        return self.closed.are_right(self._plain_answers)

    @property
    def _tasks_can_show_damage(self) -> bool:
        return self._plain_tasks_are_right.count(True) > _LEAST_SHARE_RIGHT * len(self.closed.tasks)

    def _add_closed_tasks(self, generator: Generator, measured: Measured) -> None:
        tasks = self.closed.tasks
        replies = self._plain_answers
        if generator is not self.plain:
            replies = self.closed.greedy_answers(generator, self.settings.reply_tokens)
        before = self._plain_tasks_are_right
        after = self.closed.are_right(replies)
        measured.row.update(rate("tasks", enumerate(after)))
        for kind, noun in NOUNS.items():
            places = [place for place, task in enumerate(tasks) if task["kind"] == kind]
            before_of_kind = [before[place] for place in places]
            after_of_kind = [after[place] for place in places]
            measured.row.update(rate(kind, enumerate(after_of_kind)))
            measured.parts.append(_loss(noun, before_of_kind, after_of_kind))
        if generator is self.plain:
            return

        broken = []
        for place, task in enumerate(tasks):
            if before[place] and not after[place]:
                broken.append({"prompt": task["prompt"], "plain": self._plain_answers[place], "reply": replies[place]})
        measured.row.update(_change("tasks_change", before, after), tasks_lost=len(broken), broken=broken)
        measured.losses.append(_loss("closed tasks", before, after))

    def of(self, generator: Generator, with_tasks: bool = True) -> Measured:
        """A generator's damage, which is measured once. The closed tasks take most of the time, and may be left out."""
        if generator in self._measured:
            return self._measured[generator]
        if _only_infills(generator):
            notice("Everyday prompts have no gap to fill, so no damage is measured for infilling.")
            return Measured()
        measured = Measured(self._everyday_columns(generator))
        answers_tasks = with_tasks and _draws_token_by_token(generator) and self.closed.fit(generator)
        if answers_tasks and self._tasks_can_show_damage:
            self._add_closed_tasks(generator, measured)
        if generator.is_autoregressive:
            self._add_multiple_choice(generator, measured)
        self._measured[generator] = measured
        return measured

    @property
    def notes(self) -> list[str]:
        """What a verdict must say was not measured."""
        if self._tasks_can_show_damage:
            return []
        return ["The plain model gets too few of the closed tasks right for them to show damage."]

    def parts(self, rows: list[dict[str, Any]]) -> list[Part]:
        """The tables of damage, and the answers that guides broke. A row has an arm's columns, and its label, `arm`."""
        note = (
            f"On {len(self.prompts):,} everyday prompts and {len(self.questions):,} multiple-choice questions. KL is "
            "from the plain LM, in nats a token, and is blank for that LM and for a choice among candidates. "
            "Repetition is the share of a reply's bigrams that came before in it, and length is in tokens. The change "
            "in accuracy has a paired interval."
        )
        parts: list[Part] = [Table("Damage", rows, _EVERYDAY_FORMATS, note)]
        if any("tasks" in row for row in rows):
            note = (
                f"The share of {len(self.closed.tasks):,} model-written tasks that code marks as right, under greedy "
                "decoding. Lost ones were right under the plain LM. A choice among candidates has no greedy answer."
            )
            parts.append(Table("Closed tasks", rows, _TASK_FORMATS, note))
        for row in reversed(rows):  # The guides come before the baselines.
            groups = []
            for task in row.get("broken", []):
                sides = {PLAIN: task["plain"], row["arm"]: task["reply"]}
                groups.append([Passage(label, task["prompt"], [(text, 0)]) for label, text in sides.items()])
            if groups:
                note = f"{counted(len(groups), 'tasks')} that the plain LM got right, and this arm got wrong."
                parts.append(Texts(f"Broken by {row['arm']}", groups, note, is_folded=True))
        return parts
