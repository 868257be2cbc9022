"""Learning from written replies: their likelihood where a rule applies, and KL(p ‖ q) along them where none does."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from steerlet.callbacks.sampler import ScoredReply
from steerlet.datamodules.loaders import ExampleBatch
from steerlet.generation.prompts import in_chat
from steerlet.lightning_modules.objectives.base import Losses, Objective, Samples, replies_at
from steerlet.lm.replies import Reply, reply_log_probs, summed_by_reply, tokens_of

#: A reply's first token decides which rule is followed, and the rest mostly follows from it.
_WEIGHT_OF_A_FIRST_TOKEN = 8.0
#: Under a limit of words, the token that ends a reply. A model that is unsure where to stop runs past the limit.
_WEIGHT_OF_A_LIMITED_END = 5.0
#: Of a token that is not to change, beside one that is taught
_WEIGHT_OF_KL = 4.0
_UNCHANGED_TOKENS = 24


class WrittenReplies(Objective):
    """The objective of a policy. An example's one sample is its written reply, so nothing is drawn."""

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

    def _nats(self, replies: Sequence[Reply], is_taught: Sequence[bool], weight: float) -> list[Tensor]:
        """For each reply, [tokens]: −log q if it is taught, and otherwise KL(p ‖ q)."""
        lm = self.student.reading_lm
        with self.student.adapted(weight):
            log_q = reply_log_probs(lm, replies).split([len(reply.ids) for reply in replies])
        unchanged = [reply for reply, taught in zip(replies, is_taught, strict=True) if not taught]
        log_p = []
        if unchanged:
            with lm.running():
                log_p = list(reply_log_probs(lm, unchanged).split([len(reply.ids) for reply in unchanged]))
        nats = []
        for reply, taught, of_adapter in zip(replies, is_taught, log_q, strict=True):
            if taught:
                nats.append(-of_adapter.gather(1, tokens_of([reply], lm.device)[:, None])[:, 0])
            else:
                of_plain = log_p.pop(0)
                nats.append((of_plain.exp() * (of_plain - of_adapter)).sum(-1))
        return nats

    def _weighted(self, nats: Sequence[Tensor], batch: ExampleBatch) -> Tensor:
        """Every token's weighted nats, [tokens]. A first token weighs the same on both sides of a condition."""
        weighted = []
        for of_reply, is_taught, must_be_short in zip(nats, batch["is_taught"], batch["must_be_short"], strict=True):
            weights = torch.full_like(of_reply, 1.0 if is_taught else _WEIGHT_OF_KL)
            if must_be_short:
                weights[-1] = _WEIGHT_OF_A_LIMITED_END
            weights[0] = _WEIGHT_OF_A_FIRST_TOKEN
            weighted.append(weights * of_reply)
        return torch.cat(weighted)

    def losses(self, batch: ExampleBatch, weight: float) -> Losses:
        nats = self._nats(replies_at(batch["samples"], 0), batch["is_taught"], weight)
        weighted = self._weighted(nats, batch)
        return Losses(self.per_token(weighted), len(weighted))

    def held_out_values(self, batch: ExampleBatch, weight: float) -> Tensor:
        """[examples, 4]: whether each is taught, its tokens, its nats, and its weighted nats."""
        replies = replies_at(batch["samples"], 0)
        nats = self._nats(replies, batch["is_taught"], weight)
        weighted = self._weighted(nats, batch)
        is_taught = weighted.new_tensor(batch["is_taught"])
        tokens = summed_by_reply(torch.ones_like(weighted), replies)
        total_nats = summed_by_reply(torch.cat(nats), replies)
        total_weighted = summed_by_reply(weighted, replies)
        return torch.stack([is_taught, tokens, total_nats, total_weighted], dim=1)

    def metrics(self, values: Tensor) -> dict[str, Tensor]:
        """`nats` are of a token where a rule applies, and `kl` of one where none does."""
        is_taught, tokens, nats, weighted = values.T
        metrics = {"loss": weighted.sum() / tokens.sum()}
        for name, rows in {"nats": is_taught == 1, "kl": is_taught == 0}.items():
            if rows.any():
                metrics[name] = nats[rows].sum() / tokens[rows].sum()
        return metrics
