"""Learning from written replies: their likelihood where a rule applies, and KL(p ‖ q) along them where none does."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steerlet.callbacks.sampler import ScoredReply
from steerlet.datamodules.loaders import ExampleBatch
from steerlet.generation.prompts import in_chat
from steerlet.lightning_modules.objectives.base import Losses, Objective, Samples, Student, replies_at
from steerlet.lightning_modules.objectives.margin import Fork
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply, reply_log_probs
from steerlet.tokenization.tokens import Ids

#: A reply's first token decides which rule is followed, and the rest mostly follows from it.
_WEIGHT_OF_A_FIRST_TOKEN = 8.0
#: Under a limit of words, the token that ends a reply. A model that is unsure where to stop runs past the limit.
_WEIGHT_OF_A_LIMITED_END = 5.0
#: Of a token that is not to change, beside one that is taught
_WEIGHT_OF_KL = 4.0
_UNCHANGED_TOKENS = 24


class _ReadReply(NamedTuple):
    """A written reply, with the log-probabilities before each of its tokens, [tokens, vocabulary].

    Attributes:
        log_q: Under the adapter.
        log_p: Under the plain LM, for a reply that is not to change. One that is taught has none.
    """

    ids: Ids
    log_q: Tensor
    log_p: Tensor | None
    must_be_short: bool

    @property
    def is_taught(self) -> bool:
        return self.log_p is None

    def nats(self) -> Tensor:
        """[tokens]: −log q if it is taught, and otherwise KL(p ‖ q)."""
        if self.log_p is None:
            tokens = torch.tensor(self.ids, device=self.log_q.device)
            return -self.log_q.gather(1, tokens[:, None])[:, 0]
        return (self.log_p.exp() * (self.log_p - self.log_q)).sum(-1)


def _log_probs_of_each(lm: FrozenLM, replies: Sequence[Reply]) -> list[Tensor]:
    lengths = [len(reply.ids) for reply in replies]
    return list(reply_log_probs(lm, replies).split(lengths))


class WrittenReplies(Objective):
    """The objective of a policy. An example's one sample is its written reply, so nothing is drawn."""

    def __init__(self, student: Student, forks: Sequence[Fork]) -> None:
        super().__init__(student)
        self.forks = forks

    def training_samples(self, examples: ExampleBatch, weight: float) -> Samples:
        lm = self.student.reading_lm
        ending = lm.reply_ending(is_chat=True)
        samples = []
        for chat, response, is_taught in zip(
            examples["chats"], examples["responses"], examples["is_taught"], strict=True
        ):
            context = in_chat(lm.tokens, chat, thinks=False).ids
            ids = lm.tokens.continuations([response])[0] + ending
            room = (lm.limit or sys.maxsize) - len(context)
            if not is_taught:
                room = min(room, _UNCHANGED_TOKENS)
            samples.append([ScoredReply(Reply(context, ids[:room]))])
        return samples

    held_out_samples = training_samples

    def _read(self, batch: ExampleBatch, weight: float) -> list[_ReadReply]:
        """Read every reply under the adapter, and under the plain LM too if it is not to change."""
        lm = self.student.reading_lm
        replies = replies_at(batch["samples"], 0)
        with self.student.adapted(weight):
            log_q = _log_probs_of_each(lm, replies)
        unchanged = [reply for reply, is_taught in zip(replies, batch["is_taught"], strict=True) if not is_taught]
        log_p = []
        if unchanged:
            with lm.running():
                log_p = _log_probs_of_each(lm, unchanged)
        read = []
        for place, reply in enumerate(replies):
            of_plain = None if batch["is_taught"][place] else log_p.pop(0)
            read.append(_ReadReply(reply.ids, log_q[place], of_plain, batch["must_be_short"][place]))
        return read

    def _token_losses(self, reply: _ReadReply) -> Tensor:
        """[tokens]: the weighted nats, and the margins. A first token weighs the same on both sides of a condition."""
        nats = reply.nats()
        weights = torch.full_like(nats, 1.0 if reply.is_taught else _WEIGHT_OF_KL)
        if reply.must_be_short:
            weights[-1] = _WEIGHT_OF_A_LIMITED_END
        weights[0] = _WEIGHT_OF_A_FIRST_TOKEN
        losses = weights * nats
        for fork in self.forks:
            losses = losses + fork.losses(reply.ids, reply.log_q)
        return losses

    def losses(self, batch: ExampleBatch, weight: float) -> Losses:
        losses = torch.cat([self._token_losses(reply) for reply in self._read(batch, weight)])
        return Losses(self.per_token(losses), len(losses))

    def held_out_values(self, batch: ExampleBatch, weight: float) -> Tensor:
        """[examples, 4]: whether each is taught, its tokens, its nats, and its loss."""
        rows = []
        for reply in self._read(batch, weight):
            nats = reply.nats().sum()
            loss = self._token_losses(reply).sum()
            is_taught = loss.new_tensor(reply.is_taught)
            tokens = loss.new_tensor(len(reply.ids))
            rows.append(torch.stack([is_taught, tokens, nats, loss]))
        return torch.stack(rows)

    def metrics(self, values: Tensor) -> dict[str, Tensor]:
        """`nats` are of a token where a rule applies, and `kl` of one where none does."""
        is_taught, tokens, nats, losses = values.T
        metrics = {"loss": losses.sum() / tokens.sum()}
        for name, rows in {"nats": is_taught == 1, "kl": is_taught == 0}.items():
            if rows.any():
                metrics[name] = nats[rows].sum() / tokens[rows].sum()
        return metrics
