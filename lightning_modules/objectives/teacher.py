"""Learning from a teacher, which is the LM under any guides and a system prompt."""

from dataclasses import replace

import torch
from torch import Tensor

from steerlet.callbacks.sampler import Sampler, ScoredReply
from steerlet.data.words import WordList
from steerlet.datamodules.loaders import Batch as Examples
from steerlet.generation.chain import chained
from steerlet.generation.generator import Generator
from steerlet.generation.prompts import Prompt, SamplingParams, conversation, in_chat
from steerlet.guides.distil.learning import divergence, sampled_nats
from steerlet.keys import integer
from steerlet.lightning_modules.objectives.base import Losses, Objective, Samples, Student, replies_at
from steerlet.lm.replies import Reply, reply_log_probs, summed_by_reply, tokens_of
from steerlet.replies.replay import replayed
from steerlet.tokenization.tokens import Ids

_ROUNDING = 1e-4  # In nats


def share_kept(gains: Tensor, teachers_gains: Tensor) -> dict[str, Tensor]:
    """The metric `kept`, from each prompt's gains. There is none where the teacher's own may be chance or rounding."""
    standard_error = teachers_gains.std() / len(gains) ** 0.5 if len(gains) > 1 else 0
    if teachers_gains.mean() > 2 * standard_error + _ROUNDING:
        return {"kept": gains.sum() / teachers_gains.sum()}
    return {}


class Teacher:
    """Its texts are dear, so it keeps those of the held-out prompts, and the last `remembered` others."""

    def __init__(self, generator: Generator, remembered: int) -> None:
        self.generator = generator
        self.remembered = remembered
        self.training_texts: dict[SamplingParams, Ids] = {}
        self.held_out_texts: dict[SamplingParams, Ids] = {}

    @property
    def has_distribution(self) -> bool:
        """Whether its texts are drawn token by token, with no choice among candidates."""
        return self.generator.resampler.candidates == 1 and self.generator.has_token_law

    @property
    def resamples(self) -> bool:
        """Whether it draws among such texts by their scores, as under an energy."""
        resampler = self.generator.resampler
        is_drawn = resampler.candidates > 1 and bool(resampler.scorers) and not resampler.takes_best
        return is_drawn and self.generator.has_token_law

    @property
    def steers(self) -> bool:
        """Whether its next-token distribution is another than the plain LM's."""
        return self.generator.only_steers or bool(self.generator.options.system)

    def told(self, prompt: Prompt) -> Prompt:
        """A student's prompt, as the teacher is given it."""
        tokens = self.generator.lm.tokens
        if prompt.as_asked is None:
            return replace(prompt, text=tokens.decode(prompt.ids))
        return in_chat(tokens, conversation(prompt.as_asked.chat, self.generator.options.system), thinks=False)

    def replies(self, examples: Examples, sampler: Sampler, is_held_out: bool) -> list[Reply]:
        """One for each example, after the student's context."""
        texts = self.held_out_texts if is_held_out else self.training_texts
        terms = [SamplingParams(sampler.seed, integer(*keys[0]), sampler.tokens) for keys in sampler.keys(examples)]
        prompts = examples["prompts"]
        if any(params not in texts for params in terms):
            told = [replace(self.told(prompt), params=params) for prompt, params in zip(prompts, terms, strict=True)]
            texts.update(zip(terms, self._written(told, sampler.tokens), strict=True))
        tokens = self.generator.lm.tokens
        replies = [Reply(prompt.context(tokens), texts[params]) for prompt, params in zip(prompts, terms, strict=True)]
        while len(self.training_texts) > self.remembered:
            del self.training_texts[next(iter(self.training_texts))]
        return replies

    def _written(self, prompts: list[Prompt], most: int) -> list[Ids]:
        """Each with the token that ends it, where the LM ended it."""
        ending = self.generator.lm.reply_ending(prompts[0].is_chat)
        texts = []
        for sample in self.generator.generate_encoded(prompts):
            ids = sample.token_ids
            if sample.ended and self.generator.decodes_once:
                ids = ids + ending
            texts.append(ids[:most] or ending)
        return texts

    def log_probs(self, prompts: list[Prompt], groups: list[list[Reply]]) -> Tensor:
        """[tokens, vocabulary], along each prompt's replies in turn."""
        lm = self.generator.lm.for_chat if prompts[0].is_chat else self.generator.lm
        texts = [[reply.ids for reply in group] for group in groups]
        told = [self.told(prompt) for prompt in prompts]
        by_text: list[list[Tensor]] = [[] for group in texts for _ in group]
        with torch.inference_mode(False), lm.running():
            for rows, log_probs in replayed(lm, chained(self.generator.guides), told, texts):
                for row, of_row in zip(rows, log_probs, strict=True):
                    by_text[row].append(of_row)
        return torch.stack([of_token for text in by_text for of_token in text])


class Imitation(Objective):
    """Where the teacher has a next-token distribution, the student writes the training texts, and learns by KL from the
    teacher along them. So it learns to recover from its own mistakes (Agarwal et al., 2024). Otherwise it learns the
    teacher's chosen texts.
    """

    def __init__(self, student: Student, teacher: Teacher) -> None:
        super().__init__(student)
        self.teacher = teacher

    def training_samples(self, examples: Examples, weight: float) -> Samples:
        sampler = self.student.sampler
        if not self.teacher.has_distribution:
            return [[ScoredReply(reply)] for reply in self.teacher.replies(examples, sampler, is_held_out=False)]
        lm = self.student.writing_lm
        contexts = [prompt.context(lm.tokens) for prompt in examples["prompts"]]
        guide = self.student.guide_as_it_is(weight)
        groups = sampler.write(lm, contexts, sampler.keys(examples), guide, self.teacher.generator.resampler.sampling)
        return [[ScoredReply(reply)] for (reply,) in groups]

    def held_out_samples(self, examples: Examples, weight: float) -> Samples:
        replies = self.teacher.replies(examples, self.student.sampler, is_held_out=True)
        return [[ScoredReply(reply)] for reply in replies]

    def _token_losses(self, batch: Examples, weights: list[float]) -> list[Tensor]:
        """[tokens], for the adapter at each weight."""
        lm = self.student.reading_lm
        replies = replies_at(batch["samples"], 0)
        taught = None
        if self.teacher.has_distribution:
            taught = self.teacher.log_probs(batch["prompts"], [[reply] for reply in replies])
        losses = []
        for weight in weights:
            with self.student.adapted(weight):
                log_q = reply_log_probs(lm, replies)
            if taught is None:
                sampling = self.teacher.generator.resampler.sampling
                losses.append(sampled_nats(log_q, tokens_of(replies, lm.device), sampling))
            else:
                losses.append(divergence(taught, log_q))
        return losses

    def losses(self, batch: Examples, weight: float) -> Losses:
        (losses,) = self._token_losses(batch, [weight])
        return Losses(self.per_token(losses), len(losses))

    def held_out_values(self, batch: Examples, weight: float) -> Tensor:
        """The student's loss, the plain LM's, and the tokens."""
        own, plain = self._token_losses(batch, [weight, 0.0])
        replies = replies_at(batch["samples"], 0)
        return torch.stack([summed_by_reply(values, replies) for values in (own, plain, torch.ones_like(own))], 1)

    def metrics(self, values: Tensor) -> dict[str, Tensor]:
        """In nats a token. `kept` is the share of the plain LM's KL from the teacher that the student has closed."""
        own, plain, tokens = values.T
        metrics = {"loss": own.sum() / tokens.sum(), "loss_plain": plain.sum() / tokens.sum()}
        if self.teacher.has_distribution:
            metrics.update(share_kept(plain - own, plain))
        return metrics


class CountingBans(Objective):
    """Another objective, whose held-out metrics also say how often the student and the plain LM break a ban."""

    def __init__(self, inner: Objective, ban: WordList) -> None:
        super().__init__(inner.student)
        self.inner = inner
        self.ban = ban

    def training_samples(self, examples: Examples, weight: float) -> Samples:
        return self.inner.training_samples(examples, weight)

    def losses(self, batch: Examples, weight: float) -> Losses:
        return self.inner.losses(batch, weight)

    def held_out_samples(self, examples: Examples, weight: float) -> Samples:
        """Each example's last two are the student's and the plain LM's, with 1 as the score of a broken ban."""
        samples = self.inner.held_out_samples(examples, weight)
        sampler = self.student.sampler
        lm = self.student.writing_lm
        contexts = [prompt.context(lm.tokens) for prompt in examples["prompts"]]
        for guide in (self.student.guide_as_it_is(weight), None):
            groups = sampler.write(lm, contexts, sampler.keys(examples), guide)
            for of_example, (reply,) in zip(samples, groups, strict=True):
                is_broken = self.ban.pattern.search(lm.tokens.decode(reply.ids, reply.context)) is not None
                of_example.append(ScoredReply(reply, [float(is_broken)]))
        return samples

    def held_out_values(self, batch: Examples, weight: float) -> Tensor:
        samples: Samples = batch["samples"]
        values = self.inner.held_out_values({**batch, "samples": [group[:-2] for group in samples]}, weight)
        is_broken = values.new_tensor([[scored.scores[0] for scored in group[-2:]] for group in samples])
        return torch.cat([values, is_broken], 1)

    def metrics(self, values: Tensor) -> dict[str, Tensor]:
        banned, banned_plain = values[:, -2:].mean(0)
        return {**self.inner.metrics(values[:, :-2]), "banned": banned, "banned_plain": banned_plain}
