"""What a guide broke: how the LM does on everyday prompts and on multiple-choice questions, with it and without."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from steerlet.console import notice, progress
from steerlet.data.everyday import Question, everyday_prompts, read_questions
from steerlet.data.prompts import read_prompts
from steerlet.errors import UserError
from steerlet.evaluation import judges
from steerlet.evaluation.intervals import share, with_intervals
from steerlet.evaluation.measures import judged, on_subject
from steerlet.evaluation.report import Table
from steerlet.evaluation.settings import DamageSettings
from steerlet.generation.chain import chained
from steerlet.generation.diversity import dist
from steerlet.generation.generator import Generator, Sample
from steerlet.generation.prompts import Prompt, conversation, in_chat, in_plain
from steerlet.generation.replay import replayed
from steerlet.lm.frozen import FrozenLM
from steerlet.networks.text_models import Embedder

_REPLIES_AT_ONCE = 16  # The plain LM's logits are held for all their tokens.
_SHORTER_QUESTIONS = "Give shorter --questions, or --damage false."
_FORMATS = {
    **{"method": "", "strength": "g", "kl": ".3f", "everyday_perplexity": ".1f", "repetition": ".1%"},
    **{"length": ".0f", "everyday_on_subject": ".0%", "accuracy": ".1%", "accuracy_change": "+.1%"},
}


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
    tokens, o = generator.lm.tokens, generator.options
    if not generator.is_chat([""]):
        return in_plain(tokens, f"Question: {question}\nAnswer:")
    prompt = in_chat(tokens, conversation(question, o.system, o.chat_template_kwargs), thinks=False)
    return replace(prompt, ids=prompt.ids + tokens.continuations(["Answer:"])[0])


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


def everyday_sets(settings: DamageSettings, is_chat: bool) -> tuple[list[str], list[Question]]:
    requests, questions = (
        Path(name).expanduser() if name else None for name in (settings.requests, settings.questions)
    )
    return read_prompts(requests) if requests else everyday_prompts(is_chat, "test"), read_questions(questions)


class Damage:
    """It measures any generator beside `plain`."""

    def __init__(self, settings: DamageSettings, plain: Generator, fluency: FrozenLM, device: str | None) -> None:
        self.settings, self.plain, self.fluency = settings, plain, fluency
        self.prompts, self.questions = everyday_sets(settings, plain.is_chat([""]))
        try:
            self.embedder = Embedder(settings.subject_judge or judges.TOPIC_JUDGE, device)
        except UserError as error:
            raise UserError(f"{error}\nGive a sentence encoder as --subject_judge, or add --damage false.") from error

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

    def _are_right(self, generator: Generator) -> list[bool]:
        return [one.answer == x for one, x in zip(self.questions, answers(generator, self.questions), strict=True)]

    @cached_property
    def _plain_is_right(self) -> list[bool]:
        return self._are_right(self.plain)

    def _of_replies(self, given: Generator) -> dict[str, Any]:
        room = min(x.room_after(x.prompts(self.prompts, new_tokens=1)) for x in (given, self.plain))
        options = replace(given.options, samples=1, max_new_tokens=int(min(self.settings.reply_tokens, room)))
        generator = Generator(given.lm, given.guides, options, given.progress)
        samples = list(generator.generate(self.prompts))
        read = judged(samples, "", lambda texts: [False] * len(texts), self.fluency, generator.is_chat(self.prompts))

        def measures(sums: Any) -> dict[str, Any]:
            count, nats, tokens, repeated, length = sums
            perplexity = np.exp(nats / np.maximum(tokens, 1))
            return {"everyday_perplexity": perplexity, "repetition": repeated / count, "length": length / count}

        counts = ((x.prompt, [1, x.nats, x.tokens, 1 - dist(x.token_ids, 2), len(x.token_ids)]) for x in read)
        row = {**with_intervals(counts, measures), **on_subject("everyday_on_subject", self.embedder, samples)}
        if self.fluency.fingerprint == generator.lm.fingerprint:  # It cannot judge itself.
            del row["everyday_perplexity"], row["everyday_perplexity_interval"]
        is_comparable = generator.lm.tokens.fingerprint == self.plain.lm.tokens.fingerprint and given is not self.plain
        if is_comparable and generator.has_token_law and generator.resampler.candidates == 1:
            pairs = zip(samples, kl_from_plain(generator, self.plain, samples), strict=True)
            row.update(share("kl", ((one.prompt, [nats, len(one.token_ids)]) for one, nats in pairs)))
        return row

    def of(self, generator: Generator) -> dict[str, Any]:
        if _only_infills(generator):
            notice("Everyday prompts have no gap to fill, so no damage is measured for infilling.")
            return {}
        row = self._of_replies(generator)
        if generator.has_token_law:
            plain = self._plain_is_right
            own = plain if generator is self.plain else self._are_right(generator)
            row.update(share("accuracy", enumerate([hit, 1] for hit in own)))
            if generator is not self.plain:
                row.update(share("accuracy_change", enumerate([a - b, 1] for a, b in zip(own, plain, strict=True))))
        return row

    def table(self, rows: list[dict[str, Any]]) -> Table:
        note = (
            f"On {len(self.prompts):,} everyday prompts and {len(self.questions):,} multiple-choice questions. KL is "
            "from the plain LM, in nats a token, and is blank for that LM and for a choice among candidates. "
            "Repetition is the share of a reply's bigrams that came before in it, and length is in tokens. The change "
            "in accuracy has a paired interval."
        )
        return Table("Damage", rows, _FORMATS, note)
