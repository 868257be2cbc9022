"""Learning from a teacher, which is the LM under any guides and a system prompt."""

from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from steerlet.callbacks.sampler import Sampler, ScoredReply
from steerlet.data.words import WordList
from steerlet.datamodules.loaders import ExampleBatch
from steerlet.generation.chain import chained
from steerlet.generation.generator import Generator
from steerlet.generation.prompts import Prompt, SamplingParams, conversation, in_chat
from steerlet.guides.adapter import Adapter
from steerlet.guides.distil.learning import divergence, sampled_nats
from steerlet.keys import integer
from steerlet.lightning_modules.objectives.base import Losses, Objective, Samples, Student, replies_at
from steerlet.lm.replies import Reply, reply_log_probs, summed_by_reply, tokens_of
from steerlet.models.settings import Sampling
from steerlet.replies.replay import replayed
from steerlet.tokenization.tokens import Ids

_ROUNDING = 1e-4  # In nats
#: A teacher's mean gain counts as real if it lies so many standard errors above 0.
_STANDARD_ERRORS = 2


def share_kept(student_gains: Tensor, teacher_gains: Tensor) -> dict[str, Tensor]:
    """The metric `kept`: the student's gain over the plain LM, as a share of the teacher's. Gains are [prompts].

    The metric is left out where the teacher's gain may be chance or rounding.
    """
    standard_error: Tensor | float = 0.0
    if len(teacher_gains) > 1:
        standard_error = teacher_gains.std() / len(teacher_gains) ** 0.5
    if teacher_gains.mean() > _STANDARD_ERRORS * standard_error + _ROUNDING:
        return {"kept": student_gains.sum() / teacher_gains.sum()}
    return {}


class Teacher:
    """The LM under guides, as a source of texts and of next-token distributions.

    Its texts are costly, so it caches those of all held-out prompts, and of the last `remembered` training prompts.
    """

    def __init__(self, generator: Generator, remembered: int) -> None:
        self.generator = generator
        self.remembered = remembered
        # A text's sampling parameters hold its example's random key, so they name it.
        self.training_texts: dict[SamplingParams, Ids] = {}
        self.held_out_texts: dict[SamplingParams, Ids] = {}

    @property
    def sampling(self) -> Sampling:
        """How the teacher draws a token."""
        return self.generator.resampler.sampling

    @property
    def has_distribution(self) -> bool:
        """Whether the teacher's texts are drawn token by token, with no choice among candidates."""
        return self.generator.resampler.candidates == 1 and self.generator.is_autoregressive

    @property
    def resamples(self) -> bool:
        """Whether the teacher writes candidates token by token, and draws one by their scores, as under an energy."""
        resampler = self.generator.resampler
        draws_by_score = resampler.candidates > 1 and bool(resampler.scorers) and not resampler.takes_best
        return draws_by_score and self.generator.is_autoregressive

    @property
    def steers(self) -> bool:
        """Whether the teacher's next-token distribution differs from the plain LM's."""
        return self.generator.only_steers or bool(self.generator.options.system)

    def prompt_for(self, prompt: Prompt) -> Prompt:
        """The teacher's form of a student's prompt. In a chat, it has the teacher's system prompt."""
        tokens = self.generator.lm.tokens
        if prompt.as_asked is None:
            return replace(prompt, text=tokens.decode(prompt.ids))
        chat = conversation(prompt.as_asked.chat, self.generator.options.system)
        return in_chat(tokens, chat, thinks=False)

    def replies(self, examples: ExampleBatch, sampler: Sampler, is_held_out: bool) -> list[Reply]:
        """The teacher's text for each example, as a reply to the student's context."""
        cache = self.held_out_texts if is_held_out else self.training_texts
        prompts = examples["prompts"]
        draws = [SamplingParams(sampler.seed, integer(*key), sampler.tokens) for (key,) in sampler.keys(examples)]

        if any(draw not in cache for draw in draws):
            teacher_prompts = []
            for prompt, draw in zip(prompts, draws, strict=True):
                teacher_prompts.append(replace(self.prompt_for(prompt), params=draw))
            texts = self._write(teacher_prompts, sampler.tokens)
            cache.update(zip(draws, texts, strict=True))

        tokens = self.generator.lm.tokens
        replies = [Reply(prompt.context(tokens), cache[draw]) for prompt, draw in zip(prompts, draws, strict=True)]
        while len(self.training_texts) > self.remembered:
            oldest = next(iter(self.training_texts))
            del self.training_texts[oldest]
        return replies

    def _write(self, prompts: list[Prompt], most_tokens: int) -> list[Ids]:
        """A text for each prompt. It has the token that ends a reply, where the LM ended it or it would be empty."""
        ending = self.generator.lm.reply_ending(prompts[0].is_chat)
        texts = []
        for sample in self.generator.generate_encoded(prompts):
            ids = sample.token_ids
            if sample.ended and self.generator.decodes_once:
                ids = ids + ending
            texts.append(ids[:most_tokens] if ids else ending)
        return texts

    def log_probs(self, prompts: list[Prompt], groups: list[list[Reply]]) -> Tensor:
        """The teacher's next-token distributions [tokens, vocabulary], along each prompt's group of replies in turn."""
        lm = self.generator.lm
        if prompts[0].is_chat:
            lm = lm.for_chat
        teacher_prompts = [self.prompt_for(prompt) for prompt in prompts]
        texts = []
        for group in groups:
            texts.append([reply.ids for reply in group])

        # A replay goes position by position through all the replies, and the result is wanted reply by reply.
        by_reply: list[list[Tensor]] = [[] for _ in range(sum(map(len, groups)))]
        with torch.inference_mode(False), lm.running():
            for rows, log_probs in replayed(lm, chained(self.generator.guides), teacher_prompts, texts):
                for row, row_log_probs in zip(rows, log_probs, strict=True):
                    by_reply[row].append(row_log_probs)
        return torch.stack(list(chain.from_iterable(by_reply)))


class _Columns(NamedTuple):
    """The columns of `Imitation.held_out_values`, each [prompts]. The losses are sums over the teacher's text."""

    student_loss: Tensor
    plain_loss: Tensor
    tokens: Tensor


class Imitation(Objective):
    """The objective of writing as a teacher does.

    Where the teacher has a next-token distribution, the student writes the training texts, and the loss is
    KL(teacher ‖ student) along them. So it learns to recover from its own mistakes (on-policy distillation; Agarwal et
    al., 2024). Otherwise the loss is the negative log-likelihood of the texts that the teacher chose.
    """

    def __init__(self, student: Student, teacher: Teacher) -> None:
        super().__init__(student)
        self.teacher = teacher

    def training_samples(self, examples: ExampleBatch, weight: float) -> Samples:
        sampler = self.student.sampler
        if not self.teacher.has_distribution:
            replies = self.teacher.replies(examples, sampler, is_held_out=False)
            return [[ScoredReply(reply)] for reply in replies]
        lm = self.student.writing_lm
        contexts = [prompt.context(lm.tokens) for prompt in examples["prompts"]]
        adapter = self.student.current_adapter(weight)
        groups = sampler.write(lm, contexts, sampler.keys(examples), adapter, self.teacher.sampling)
        return [[ScoredReply(reply)] for (reply,) in groups]

    def held_out_samples(self, examples: ExampleBatch, weight: float) -> Samples:
        replies = self.teacher.replies(examples, self.student.sampler, is_held_out=True)
        return [[ScoredReply(reply)] for reply in replies]

    def _targets(self, prompts: list[Prompt], replies: list[Reply]) -> Tensor:
        """The teacher's log-probabilities [tokens, vocabulary] along the replies, or else just their ids [tokens]."""
        if self.teacher.has_distribution:
            return self.teacher.log_probs(prompts, [[reply] for reply in replies])
        return tokens_of(replies, self.student.reading_lm.device)

    def _token_losses(self, replies: list[Reply], targets: Tensor, weight: float) -> Tensor:
        """The loss at each token of the replies, [tokens], for the adapter at that weight."""
        with self.student.adapted(weight):
            log_q = reply_log_probs(self.student.reading_lm, replies)
        if self.teacher.has_distribution:
            return divergence(targets, log_q)  # KL(teacher ‖ q)
        return sampled_nats(log_q, targets, self.teacher.sampling)  # −log q

    def losses(self, batch: ExampleBatch, weight: float) -> Losses:
        replies = replies_at(batch["samples"], 0)
        targets = self._targets(batch["prompts"], replies)
        token_losses = self._token_losses(replies, targets, weight)
        return Losses(self.per_token(token_losses), len(token_losses))

    def held_out_values(self, batch: ExampleBatch, weight: float) -> Tensor:
        replies = replies_at(batch["samples"], 0)
        targets = self._targets(batch["prompts"], replies)
        student_losses = self._token_losses(replies, targets, weight)
        plain_losses = self._token_losses(replies, targets, 0.0)
        columns = _Columns(
            student_loss=summed_by_reply(student_losses, replies),
            plain_loss=summed_by_reply(plain_losses, replies),
            tokens=summed_by_reply(torch.ones_like(student_losses), replies),
        )
        return torch.stack(columns, 1)

    def metrics(self, values: Tensor) -> dict[str, Tensor]:
        """Losses in nats a token. `kept` is the share of the plain LM's KL from the teacher that the student closed."""
        columns = _Columns(*values.T)
        tokens = columns.tokens.sum()
        metrics = {"loss": columns.student_loss.sum() / tokens, "loss_plain": columns.plain_loss.sum() / tokens}
        if self.teacher.has_distribution:
            # The teacher's KL from itself is 0, so its gain is all of the plain LM's loss.
            metrics.update(share_kept(columns.plain_loss - columns.student_loss, columns.plain_loss))
        return metrics


class CountingBans(Objective):
    """Another objective, whose held-out metrics also say how often the student and the plain LM break a ban.

    It adds two samples and two columns after those of the `inner` objective: the student's, and then the plain LM's.
    """

    def __init__(self, inner: Objective, ban: WordList) -> None:
        super().__init__(inner.student)
        self.inner = inner
        self.ban = ban

    def training_samples(self, examples: ExampleBatch, weight: float) -> Samples:
        return self.inner.training_samples(examples, weight)

    def losses(self, batch: ExampleBatch, weight: float) -> Losses:
        return self.inner.losses(batch, weight)

    def _checked_replies(self, examples: ExampleBatch, adapter: Adapter | None) -> list[ScoredReply]:
        """A reply to each example, under the adapter or else from the plain LM. Its score is 1 if it breaks the ban."""
        sampler = self.student.sampler
        lm = self.student.writing_lm
        contexts = [prompt.context(lm.tokens) for prompt in examples["prompts"]]
        checked = []
        for (reply,) in sampler.write(lm, contexts, sampler.keys(examples), adapter):
            text = lm.tokens.decode(reply.ids, reply.context)
            is_broken = self.ban.pattern.search(text) is not None
            checked.append(ScoredReply(reply, [float(is_broken)]))
        return checked

    def held_out_samples(self, examples: ExampleBatch, weight: float) -> Samples:
        samples = self.inner.held_out_samples(examples, weight)
        student_replies = self._checked_replies(examples, self.student.current_adapter(weight))
        plain_replies = self._checked_replies(examples, None)
        for group, student_reply, plain_reply in zip(samples, student_replies, plain_replies, strict=True):
            group.extend([student_reply, plain_reply])
        return samples

    def held_out_values(self, batch: ExampleBatch, weight: float) -> Tensor:
        inner_samples = []
        is_broken = []  # [examples][2]
        for *group, student_reply, plain_reply in batch["samples"]:
            inner_samples.append(group)
            is_broken.append([student_reply.scores[0], plain_reply.scores[0]])
        values = self.inner.held_out_values(dict(batch, samples=inner_samples), weight)
        return torch.cat([values, values.new_tensor(is_broken)], 1)

    def metrics(self, values: Tensor) -> dict[str, Tensor]:
        metrics = self.inner.metrics(values[:, :-2])
        banned, banned_plain = values[:, -2:].mean(0)
        metrics["banned"] = banned
        metrics["banned_plain"] = banned_plain
        return metrics
