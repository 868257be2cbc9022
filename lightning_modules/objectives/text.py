"""Learning from real text: by likelihood, and then also by NCE against the adapter's own samples.

    loss = −log q(real text), a token  +  NCE(real text, sample), a pair

q is the adapted LM. `guides/voice/learning.py` has the formulas of both terms.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steerlet.callbacks.sampler import ScoredReply
from steerlet.datamodules.loaders import ExampleBatch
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
#: The longest request that `model.writer` may write
_REQUEST_TOKENS = 48
_REPLIES_READ_AT_ONCE = 8
#: A voice must favour the real text over the LM's by this much, in nats a token, and by so many standard errors.
_LEAST_GAP = 0.02
_STANDARD_ERRORS = 3
#: The places of an example's two samples: its real text, and a model's
_REAL = 0
_SAMPLED = 1


class _Sums(NamedTuple):
    """Sums over the tokens of held-out texts. A token's log-ratio is log q − log p, for the plain LM p.

    A row of `RealText.held_out_values` holds these for the real text, and then for the plain LM's.
    """

    tokens: Tensor
    nats: Tensor
    log_ratios: Tensor
    squared_log_ratios: Tensor


def _sums_by_example(values: Tensor) -> _Sums:
    """The sums in `RealText.held_out_values`, each [examples, 2]."""
    return _Sums(*values.view(len(values), 2, -1).unbind(-1))


def _sums_of_split(values: Tensor) -> _Sums:
    """The sums in `RealText.held_out_values` over all examples, each [2]."""
    totals = values.view(len(values), 2, -1).sum(0)
    return _Sums(*totals.T)


class RealText(Objective):
    """The objective of a voice: to write someone's texts, each as the reply to a request on its subject.

    A training example's samples are its real reply and, once `has_negatives` says so, a negative from the adapter.
    Each of the two then has one score: its log-probability under the adapter as it was when the negative was drawn.

    Attributes:
        writer: The chat model that writes requests for pieces that have none. Without it they are made from keywords.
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
        self.subjects: Subjects | None = None
        if requests.is_chat:
            self.subjects = Subjects(pieces, requests.context("Write a story."))
        self.writer = writer
        self.has_negatives = has_negatives
        #: The plain LM's replies for each held-out batch, by its examples' ids
        self.plain_replies: dict[tuple[int, ...], list[Reply]] = {}

    def _written_requests(self, examples: ExampleBatch, keys: list[Key]) -> dict[int, str]:
        """The requests that `model.writer` writes for the pieces that came with none, by their rows in the batch."""
        rows = [row for row, request in enumerate(examples["requests"]) if request is None]
        if self.writer is None or not rows:
            return {}
        questions = []
        for row in rows:
            text = self.requests.tokens.decode(examples["texts"][row]).strip()
            questions.append(ASKING_FOR_A_REQUEST.format(text))
        answers = self.writer.answers(questions, [keys[row] for row in rows], _REQUEST_TOKENS)

        requests = {}
        for row, answer in zip(rows, answers, strict=True):
            first_line = answer.text.partition("\n")[0]
            requests[row] = first_line.strip('" ')
        if not any(requests.values()):
            raise DataError("model.writer gave only empty answers. Give a chat model that answers without thinking.")
        return requests

    def _real_replies(self, examples: ExampleBatch) -> list[Reply]:
        """Each piece as a reply: to the request that it came with, or else to a written one, or else a made-up one."""
        keys = [key for (key,) in self.student.sampler.keys(examples)]
        written_requests = self._written_requests(examples, keys)
        ending = self.student.reading_lm.reply_ending(self.requests.is_chat)
        replies = []
        for row, ids in enumerate(examples["texts"]):
            request = examples["requests"][row]
            if not request:
                request = written_requests.get(row)
            if request:
                reply = self.requests.reply_to(request, ids)
            else:
                key = integer(*keys[row])
                reply = self.requests.made_up(ids, key)
            # Only a reply's end says when to stop. A text's is wherever its file was cut.
            if examples["ends"][row]:
                reply = Reply(reply.context, reply.ids + ending)
            replies.append(reply)
        return replies

    def _subject_tokens(self, replies: list[Reply]) -> Tensor:
        """For each token of the replies, the ids that give its request's subject: [tokens, count], padded with −1."""
        rows = []
        for reply in replies:
            ids = self.subjects.of(reply.context) if self.subjects else []
            rows.append(torch.tensor(ids, dtype=torch.long))
        padded = pad_sequence(rows, batch_first=True, padding_value=-1)  # [replies, count]
        lengths = torch.tensor([len(reply.ids) for reply in replies])
        return padded.repeat_interleave(lengths, 0)

    def _learned_log_probs(self, replies: list[Reply]) -> Tensor:
        """Each token's log-probability as the loss counts it, [tokens]. Call it under the adapter.

        It is 0 for a name that the request does not give, since a voice is to learn a manner, and no cast.
        """
        is_name = []
        for reply in replies:
            is_name += self.names.unprompted(self.requests.tokens, reply.context, reply.ids)
        log_q = reply_log_probs(self.student.reading_lm, replies)  # [tokens, vocabulary]
        device = log_q.device
        spared = self._subject_tokens(replies).to(device)
        log_probs = sparing_log_probs(log_q, tokens_of(replies, device), spared)
        return log_probs.masked_fill(torch.tensor(is_name, device=device), 0)

    def _opening_log_probs(self, log_probs: Tensor, replies: list[Reply]) -> Tensor:
        """The sums [replies] of `log_probs` [tokens], over as many tokens of each reply as a negative may have."""
        most_tokens = self.student.sampler.tokens
        by_reply = log_probs.split([len(reply.ids) for reply in replies])
        return torch.stack([part[:most_tokens].sum() for part in by_reply])

    def _scored(self, replies: list[Reply], adapter: Adapter) -> list[ScoredReply]:
        """The replies, each with the log-probability of its opening under the adapter as its score."""
        lm = self.student.reading_lm
        most_tokens = self.student.sampler.tokens
        scores = []
        for start in range(0, len(replies), _REPLIES_READ_AT_ONCE):
            part = replies[start : start + _REPLIES_READ_AT_ONCE]
            openings = [Reply(reply.context, reply.ids[:most_tokens]) for reply in part]
            with lm.running(), adapter.hook(lm.model):
                log_probs = self._learned_log_probs(openings)
                scores += self._opening_log_probs(log_probs, openings).tolist()
        return [ScoredReply(reply, [score]) for reply, score in zip(replies, scores, strict=True)]

    def training_samples(self, examples: ExampleBatch, weight: float) -> Samples:
        real_replies = self._real_replies(examples)
        if not self.has_negatives():
            return [[ScoredReply(reply)] for reply in real_replies]

        sampler = self.student.sampler
        contexts = [reply.context for reply in real_replies]
        adapter = self.student.current_adapter(weight)
        groups = sampler.write(self.student.writing_lm, contexts, sampler.keys(examples), adapter)
        negatives = []
        for real, (sampled,) in zip(real_replies, groups, strict=True):
            negatives.append(Reply(sampled.context, sampled.ids[: len(real.ids)]))  # No longer than the real reply

        scored_real = self._scored(real_replies, adapter)
        scored_negatives = self._scored(negatives, adapter)
        return [[real, negative] for real, negative in zip(scored_real, scored_negatives, strict=True)]

    def _nce(self, samples: Samples, real_log_probs: Tensor, weight: float) -> Tensor:
        """The mean NCE loss of the batch's pairs. `real_log_probs` [tokens] are those that the likelihood took."""
        negatives = replies_at(samples, _SAMPLED)
        with self.student.adapted(weight):
            negative_log_probs = self._learned_log_probs(negatives)

        # Δ = log q − log r, where r is the adapter as it was when the negatives were drawn. Each is [examples].
        real_log_r = real_log_probs.new_tensor([pair[_REAL].scores[0] for pair in samples])
        negative_log_r = real_log_probs.new_tensor([pair[_SAMPLED].scores[0] for pair in samples])
        real_scores = self._opening_log_probs(real_log_probs, replies_at(samples, _REAL)) - real_log_r
        negative_scores = self._opening_log_probs(negative_log_probs, negatives) - negative_log_r
        return nce_losses(real_scores, negative_scores).mean()

    def losses(self, batch: ExampleBatch, weight: float) -> Losses:
        samples: Samples = batch["samples"]
        with self.student.adapted(weight):
            log_probs = self._learned_log_probs(replies_at(samples, _REAL))
        nll = self.per_token(-log_probs)
        has_negatives = len(samples[0]) > 1
        if not has_negatives:
            return Losses(nll, len(log_probs), metrics={"nce": nll.new_zeros(())})
        nce = self._nce(samples, log_probs, weight)
        return Losses(nll + _NCE_WEIGHT * nce, len(log_probs), metrics={"nce": nce.detach()})

    def _write_plain_replies(self, examples: ExampleBatch) -> list[Reply]:
        """The plain LM's reply on the subject of each piece."""
        contexts = []
        for ids, request in zip(examples["texts"], examples["requests"], strict=True):
            if not request:
                request = self.requests.on_keywords(ids)
            contexts.append(self.requests.context(request))
        sampler = self.student.sampler
        groups = sampler.write(self.student.writing_lm, contexts, sampler.keys(examples))
        return [reply for (reply,) in groups]

    def held_out_samples(self, examples: ExampleBatch, weight: float) -> Samples:
        """Each real text, and the plain LM's on the same subject. Both are read as `steerlet score` reads a text."""
        example_ids = tuple(examples["ids"])
        if example_ids not in self.plain_replies:
            self.plain_replies[example_ids] = self._write_plain_replies(examples)
        samples = []
        for real_ids, plain_reply in zip(examples["texts"], self.plain_replies[example_ids], strict=True):
            plain_ids = Text.of(plain_reply.ids, self.student.writing_lm).ids
            if not plain_ids:  # The reply is its stop token alone, and an empty text has no mean.
                plain_ids = plain_reply.ids
            samples.append([ScoredReply(self.requests.whole(real_ids)), ScoredReply(self.requests.whole(plain_ids))])
        return samples

    def _sums(self, replies: list[Reply], weight: float) -> _Sums:
        """The sums of each reply, [replies]."""
        lm = self.student.reading_lm
        log_p = token_log_probs(lm, replies)
        with self.student.adapted(weight):
            log_q = token_log_probs(lm, replies)
        log_ratios = log_q - log_p
        return _Sums(
            tokens=summed_by_reply(torch.ones_like(log_ratios), replies),
            nats=summed_by_reply(-log_q, replies),
            log_ratios=summed_by_reply(log_ratios, replies),
            squared_log_ratios=summed_by_reply(log_ratios.square(), replies),
        )

    def held_out_values(self, batch: ExampleBatch, weight: float) -> Tensor:
        real_sums = self._sums(replies_at(batch["samples"], _REAL), weight)
        plain_sums = self._sums(replies_at(batch["samples"], _SAMPLED), weight)
        return torch.stack([*real_sums, *plain_sums], 1)

    @staticmethod
    def poles(values: Tensor) -> Tensor:
        """The 0 and the 1 of a voice's score: a token's mean log-ratio in the LM's texts, and in the real ones."""
        sums = _sums_of_split(values)
        means = sums.log_ratios / sums.tokens
        return torch.stack([means[_SAMPLED], means[_REAL]])

    def metrics(self, values: Tensor) -> dict[str, Tensor]:
        """Losses in nats a token. `gap` is how much more the voice raises a token of real text than one of the LM's."""
        sums = _sums_by_example(values)
        plain_log_ratio, real_log_ratio = self.poles(values)
        loss = sums.nats[:, _REAL].sum() / sums.tokens[:, _REAL].sum()
        text_scores = (sums.log_ratios / sums.tokens).flatten()  # [2 · examples]: a real text, a plain one, and so on
        is_real = torch.tensor([True, False], device=values.device).repeat(len(values))
        return {
            "loss": loss,
            "loss_plain": loss + real_log_ratio,  # −log p = −log q + (log q − log p)
            "gap": real_log_ratio - plain_log_ratio,
            "auroc": auroc(text_scores, is_real),
        }

    def check(self, values: Tensor) -> None:
        sums = _sums_of_split(values)
        means = sums.log_ratios / sums.tokens
        variances = sums.squared_log_ratios / sums.tokens - means.square()
        gap = means[_REAL] - means[_SAMPLED]
        standard_error = (variances / sums.tokens).sum().sqrt()  # That of a difference of two means
        if not gap > max(_STANDARD_ERRORS * float(standard_error), _LEAST_GAP):  # A NaN is refused too.
            raise DataError(
                f"{self.student.reading_lm.name} already sounds like this writing, as far as a voice can tell: on "
                f"held-out text it favours the writer by {gap:.3f} nats a token, which may be chance. So there is no "
                "voice to learn. If the text is not a model's own, give more of it, or more --trainer.max_steps."
            )
