"""Learning from real text: by likelihood, and then also by NCE against the adapter's own samples."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steerlet.callbacks.sampler import ScoredReply
from steerlet.datamodules.loaders import Batch as Examples
from steerlet.errors import DataError
from steerlet.generation.pool import Text
from steerlet.guides.adapter import Adapter
from steerlet.guides.probe import auroc
from steerlet.guides.voice.learning import nce_losses, sparing_log_probs
from steerlet.guides.voice.requests import ASKING_FOR_A_REQUEST, Requests
from steerlet.guides.voice.words import Names, Subjects
from steerlet.keys import Key, integer
from steerlet.lightning_modules.objectives.base import Losses, Objective, Samples, Student, replies_at
from steerlet.lm.replies import Reply, reply_log_probs, summed_by_reply, token_log_probs, tokens_of
from steerlet.replies.writer import Writer
from steerlet.tokenization.tokens import Ids

#: The weight of NCE beside a token's likelihood. Its gradient is noisy: at 4 it drowns the likelihood and the anchor.
_NCE_WEIGHT = 1.0
_REQUEST_TOKENS = 48
_REPLIES_READ_AT_ONCE = 8
_LEAST_GAP = 0.02  # In nats a token


class RealText(Objective):
    """An example's samples are its real reply and, once `has_negatives` says so, one of the adapter's.

    Their one score is their log-probability under the adapter as it then was.
    """

    batches_in_a_round = 4

    def __init__(
        self,
        student: Student,
        requests: Requests,
        pieces: list[Ids],
        writer: Writer | None,
        has_negatives: Callable[[], bool],
    ) -> None:
        super().__init__(student)
        self.requests = requests
        self.names = Names(requests.tokens.decode(ids) for ids in pieces)
        # A base LM's context is earlier text and no request, and it repeats that too much as it is.
        self.subjects = Subjects(pieces, requests.context("Write a story.")) if requests.is_chat else None
        self.writer = writer
        self.has_negatives = has_negatives
        self.plain_texts: dict[tuple[int, ...], list[Reply]] = {}

    def _written_requests(self, examples: Examples, keys: list[Key]) -> dict[int, str]:
        """By its row, what the writer asks for each piece that has no request of its own."""
        rows = [row for row, request in enumerate(examples["requests"]) if request is None]
        if self.writer is None or not rows:
            return {}
        texts = [self.requests.tokens.decode(examples["texts"][row]).strip() for row in rows]
        asked = [ASKING_FOR_A_REQUEST.format(text) for text in texts]
        answers = self.writer.answers(asked, [keys[row] for row in rows], _REQUEST_TOKENS)
        first_lines = [answer.text.partition("\n")[0].strip('" ') for answer in answers]
        if not any(first_lines):
            raise DataError("model.writer gave only empty answers. Give a chat model that answers without thinking.")
        return dict(zip(rows, first_lines, strict=True))

    def _real_replies(self, examples: Examples) -> list[Reply]:
        keys = [group[0] for group in self.student.sampler.keys(examples)]
        written = self._written_requests(examples, keys)
        ending = self.student.reading_lm.reply_ending(self.requests.is_chat)
        replies = []
        for row, ids in enumerate(examples["texts"]):
            request = examples["requests"][row] or written.get(row)
            key = integer(*keys[row])
            reply = self.requests.reply_to(request, ids) if request else self.requests.made_up(ids, key)
            # Only a reply's end says when to stop. A text's is wherever its file was cut.
            replies.append(Reply(reply.context, reply.ids + ending) if examples["ends"][row] else reply)
        return replies

    def _learned_log_probs(self, replies: list[Reply]) -> Tensor:
        """[tokens], with 0 for a name that its request does not give. A voice is to learn a manner, and no cast."""
        tokens = self.requests.tokens
        is_name = [flag for reply in replies for flag in self.names.unprompted(tokens, reply.context, reply.ids)]
        log_q = reply_log_probs(self.student.reading_lm, replies)
        log_probs = sparing_log_probs(log_q, tokens_of(replies, log_q.device), self._spared(replies).to(log_q.device))
        return log_probs.masked_fill(torch.tensor(is_name, device=log_q.device), 0)

    def _spared(self, replies: list[Reply]) -> Tensor:
        """[tokens, count]: for each token, those that give its request's subject, padded with −1."""
        rows = []
        for reply in replies:
            rows.append(torch.tensor(self.subjects.of(reply.context) if self.subjects else [], dtype=torch.long))
        padded = pad_sequence(rows, batch_first=True, padding_value=-1)
        return padded.repeat_interleave(torch.tensor([len(reply.ids) for reply in replies]), 0)

    def _compared(self, log_probs: Tensor, replies: list[Reply]) -> Tensor:
        """[replies]: the sum over as many tokens of each as a negative may have."""
        parts = log_probs.split([len(reply.ids) for reply in replies])
        return torch.stack([part[: self.student.sampler.tokens].sum() for part in parts])

    def _scored(self, replies: list[Reply], guide: Adapter) -> list[ScoredReply]:
        lm = self.student.reading_lm
        scored = []
        for start in range(0, len(replies), _REPLIES_READ_AT_ONCE):
            some = replies[start : start + _REPLIES_READ_AT_ONCE]
            cut = [Reply(reply.context, reply.ids[: self.student.sampler.tokens]) for reply in some]
            with lm.running(), guide.hook(lm.model):
                totals = self._compared(self._learned_log_probs(cut), cut)
            scored += [ScoredReply(reply, [total]) for reply, total in zip(some, totals.tolist(), strict=True)]
        return scored

    def training_samples(self, examples: Examples, weight: float) -> Samples:
        real = self._real_replies(examples)
        if not self.has_negatives():
            return [[ScoredReply(reply)] for reply in real]
        sampler = self.student.sampler
        contexts = [reply.context for reply in real]
        guide = self.student.guide_as_it_is(weight)
        groups = sampler.write(self.student.writing_lm, contexts, sampler.keys(examples), guide)
        negatives = []
        for reply, (written,) in zip(real, groups, strict=True):
            negatives.append(Reply(written.context, written.ids[: len(reply.ids)]))
        return [list(pair) for pair in zip(self._scored(real, guide), self._scored(negatives, guide), strict=True)]

    def losses(self, batch: Examples, weight: float) -> Losses:
        samples: Samples = batch["samples"]
        real = replies_at(samples, 0)
        with self.student.adapted(weight):
            log_probs = self._learned_log_probs(real)
        likelihood = self.per_token(-log_probs)
        if len(samples[0]) == 1:
            return Losses(likelihood, len(log_probs), metrics={"nce": likelihood.new_zeros(())})

        negatives = replies_at(samples, 1)
        with self.student.adapted(weight):
            of_negatives = self._learned_log_probs(negatives)
        then = log_probs.new_tensor([[scored.scores[0] for scored in pair] for pair in samples])  # [examples, 2]
        real_scores = self._compared(log_probs, real) - then[:, 0]
        sample_scores = self._compared(of_negatives, negatives) - then[:, 1]
        nce = nce_losses(real_scores, sample_scores).mean()
        return Losses(likelihood + _NCE_WEIGHT * nce, len(log_probs), metrics={"nce": nce.detach()})

    def _as_scored(self, ids: list[int]) -> ScoredReply:
        """A text as `steerlet score` reads it."""
        return ScoredReply(self.requests.whole(ids))

    def held_out_samples(self, examples: Examples, weight: float) -> Samples:
        """The writer's text, and the plain LM's on the same subject."""
        sampler = self.student.sampler
        lm = self.student.writing_lm
        name = tuple(examples["ids"])
        if name not in self.plain_texts:
            contexts = []
            for ids, request in zip(examples["texts"], examples["requests"], strict=True):
                contexts.append(self.requests.context(request or self.requests.on_keywords(ids)))
            self.plain_texts[name] = [group[0] for group in sampler.write(lm, contexts, sampler.keys(examples))]
        samples = []
        for ids, plain in zip(examples["texts"], self.plain_texts[name], strict=True):
            plain_ids = Text.of(plain.ids, lm).ids or plain.ids
            samples.append([self._as_scored(ids), self._as_scored(plain_ids)])
        return samples

    def held_out_values(self, batch: Examples, weight: float) -> Tensor:
        """For the real text and then the plain one: its tokens, and the sums of their nats, log-ratios and squares."""
        columns = []
        for place in range(2):
            replies = replies_at(batch["samples"], place)
            plain = token_log_probs(self.student.reading_lm, replies)
            with self.student.adapted(weight):
                steered = token_log_probs(self.student.reading_lm, replies)
            ratios = steered - plain
            for values in (torch.ones_like(ratios), -steered, ratios, ratios.square()):
                columns.append(summed_by_reply(values, replies))
        return torch.stack(columns, 1)

    @staticmethod
    def poles(values: Tensor) -> Tensor:
        """The mean log-ratio of a token of the LM's text, and of the writer's."""
        tokens, _, ratios, _ = values.view(-1, 2, 4).sum(0).T
        return (ratios / tokens).flip(0)

    def metrics(self, values: Tensor) -> dict[str, Tensor]:
        """`gap` is how much more the voice raises the writer's tokens than the LM's, in nats a token."""
        tokens, nats, ratios, _ = values.view(-1, 2, 4).unbind(-1)  # Each is [examples, 2].
        of_the_lm, of_the_writer = self.poles(values)
        loss = nats[:, 0].sum() / tokens[:, 0].sum()
        is_real = torch.tensor([True, False], device=values.device).repeat(len(values))
        return {
            "loss": loss,
            "loss_plain": loss + of_the_writer,
            "gap": of_the_writer - of_the_lm,
            "auroc": auroc((ratios / tokens).flatten(), is_real),
        }

    def check(self, values: Tensor) -> None:
        tokens, _, ratios, squares = values.view(-1, 2, 4).sum(0).T
        means = ratios / tokens
        error = ((squares / tokens - means.square()) / tokens).sum().sqrt()
        gap = means[0] - means[1]
        if not gap > max(3 * float(error), _LEAST_GAP):
            raise DataError(
                f"{self.student.reading_lm.name} already sounds like this writing, as far as a voice can tell: on "
                f"held-out text it favours the writer by {gap:.3f} nats a token, which may be chance. So there is no "
                "voice to learn. If the text is not a model's own, give more of it, or more --trainer.max_steps."
            )
