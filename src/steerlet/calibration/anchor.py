"""The anchor: requests on which a guide must change nothing, and the KL that measures how far it does.

The plain LM p answers each request once, and the top of its distribution before each token is kept. KL(p ‖ q) along
those replies then costs one pass of the guided LM q. It is taken over the kept tokens and one bin for all the others.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steerlet.data.everyday import closed_requests
from steerlet.data.messages import Chat
from steerlet.data.settings import SPLITS, Split
from steerlet.errors import UserError
from steerlet.generation.contract import Batch
from steerlet.generation.prompts import conversation, in_chat, in_plain
from steerlet.keys import Key, integer, permutation
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply, reply_log_probs, summed_by_reply
from steerlet.replies.drawing import write_replies
from steerlet.tokenization.tokens import Ids

#: The most KL(plain ‖ guided) on the anchor that weight 1 may have, in nats a token
ANCHOR_KL = 0.03
_REPLY_TOKENS = 32
_TOP_TOKENS = 256
#: Requests are answered so many at a time, and always beside the same others: in bf16, a batch changes its rounding.
_REQUESTS_AT_ONCE = 32
_LEAST_REST = 1e-6
_MOST_TRIALS = 12


class AnchorReply(NamedTuple):
    """A plain reply, and the LM's likeliest `ids` and their `log_probs` [tokens, top] before each of its tokens."""

    reply: Reply
    ids: Tensor
    log_probs: Tensor


def anchor_kl(rows: Sequence[AnchorReply], log_q: Tensor) -> Tensor:
    """[..., tokens]: KL(p ‖ q), from q's log-probabilities [..., tokens, vocabulary] along the rows' replies."""
    ids = torch.cat([row.ids for row in rows])
    top_p = torch.cat([row.log_probs for row in rows])
    top_q = log_q.gather(-1, ids.expand(*log_q.shape[:-1], -1))
    rest_p = (1 - top_p.exp().sum(-1)).clamp(min=_LEAST_REST)
    rest_q = (1 - top_q.exp().sum(-1)).clamp(min=_LEAST_REST)
    return (top_p.exp() * (top_p - top_q)).sum(-1) + rest_p * (rest_p / rest_q).log()


class _Requests:
    """Some contexts, which the plain LM answers when they are first needed."""

    def __init__(self, lm: FrozenLM, contexts: list[Ids], reply_tokens: int) -> None:
        self.lm = lm
        self.contexts = contexts
        self.reply_tokens = reply_tokens
        self.answered: dict[int, list[AnchorReply]] = {}

    def _answer(self, contexts: list[Ids]) -> list[AnchorReply]:
        keys: list[list[Key]] = [[("anchor", integer(*context))] for context in contexts]
        replies = [group[0] for group in write_replies(Batch(self.lm, contexts, keys, self.reply_tokens))]
        with self.lm.running():
            log_p = reply_log_probs(self.lm, replies)
        top = log_p.topk(min(_TOP_TOKENS, log_p.shape[1]))
        lengths = [len(reply.ids) for reply in replies]
        return list(map(AnchorReply, replies, top.indices.split(lengths), top.values.split(lengths)))

    @torch.inference_mode(False)  # They may first be asked for in a validation, and are then trained on.
    def at(self, place: int) -> AnchorReply:
        """Places past the last one begin again."""
        part, offset = divmod(place % len(self.contexts), _REQUESTS_AT_ONCE)
        if part not in self.answered:
            start = part * _REQUESTS_AT_ONCE
            self.answered[part] = self._answer(self.contexts[start : start + _REQUESTS_AT_ONCE])
        return self.answered[part][offset]

    def first(self) -> list[AnchorReply]:
        return [self.at(place) for place in range(min(len(self.contexts), _REQUESTS_AT_ONCE))]


@dataclass(frozen=True)
class Drift:
    """A guide's KL on some requests, in nats a token, and its standard error."""

    mean: float
    error: float

    @property
    def upper(self) -> float:
        return self.mean + self.error


class Anchor:
    """The built-in closed tasks, and a user's `own` requests. All of those are trained on, and the first 32 checked.

    `closed` gives the built-in requests of a split. It may leave out those that a guide is meant to change.
    """

    def __init__(
        self,
        lm: FrozenLM,
        own: Sequence[str | Chat],
        is_chat: bool,
        variables: dict[str, Any] | None = None,
        closed: Callable[[Split], list[str]] = closed_requests,
    ) -> None:
        self.lm = lm.for_chat if is_chat else lm
        self.device = lm.device
        self.is_chat = is_chat
        self.variables = variables
        limit = lm.limit or sys.maxsize
        self.reply_tokens = min(_REPLY_TOKENS, limit // 4)
        self.room = limit - self.reply_tokens
        requests = {split: closed(split) for split in SPLITS}
        self.built_in = {split: self._built_in(requests[split]) for split in SPLITS if all(requests.values())}
        self.own = self._users(own) if own else None

    def _context(self, request: str | Chat, what: str) -> Ids:
        tokens = self.lm.tokens
        if self.is_chat:
            return in_chat(tokens, conversation(request, None, self.variables), what=what, thinks=False).context(tokens)
        if not isinstance(request, str):
            raise UserError(f"{what} is a conversation, and {self.lm.name} is not read as a chat model.")
        return in_plain(tokens, request, what=what).context(tokens)

    def _built_in(self, requests: Sequence[str]) -> _Requests:
        """A request that a very small context cannot hold keeps its end."""
        contexts = []
        for request in requests:
            text = request if self.is_chat else f"Question: {request}\nAnswer:"
            contexts.append(self.lm.tokens.last(self._context(text, "a request of the anchor"), self.room))
        return _Requests(self.lm, contexts, self.reply_tokens)

    def _users(self, requests: Sequence[str | Chat]) -> _Requests:
        contexts = []
        for row in permutation(("keep",), len(requests)):
            what = f"request {row + 1} of model.keep"
            context = self._context(requests[row], what)
            self.lm.check_room(len(context), self.reply_tokens, what, "Shorten it.")
            contexts.append(context)
        return _Requests(self.lm, contexts, self.reply_tokens)

    def _sets(self, split: Split) -> list[_Requests]:
        return [requests for requests in (self.own, self.built_in.get(split)) if requests]

    @property
    def is_empty(self) -> bool:
        return not self._sets("train")

    def for_training(self, places: range) -> list[AnchorReply]:
        """Those at some places of one endless sequence, of which a user's own requests take every other place."""
        sets = self._sets("train")
        return [sets[place % len(sets)].at(place // len(sets)) for place in places]

    def _drift_on(self, rows: list[AnchorReply], guide: Any) -> Drift:
        replies = [row.reply for row in rows]
        with self.lm.running(), guide.hook(self.lm.model):
            nats = summed_by_reply(anchor_kl(rows, reply_log_probs(self.lm, replies)), replies)
        lengths = nats.new_tensor([len(reply.ids) for reply in replies])
        mean = nats.sum() / lengths.sum()
        residuals = (nats - mean * lengths) / lengths.mean()  # Their spread gives the error of that ratio.
        return Drift(float(mean), float(residuals.square().mean().sqrt()) / len(rows) ** 0.5)

    def drift(self, guide: Any, split: Split = "validation") -> Drift:
        """That of a linear guide, on the built-in requests or on the user's, whichever it moves more."""
        drifts = [self._drift_on(requests.first(), guide) for requests in self._sets(split)]
        return max(drifts, key=lambda drift: drift.upper)

    def strongest(self, guide_at: Callable[[float], Any], budget: float, most: float = 1.0) -> float:
        """A scale up to `most` at which the guide keeps to the budget, with a standard error to spare, or else 0."""
        scale = most
        for _ in range(_MOST_TRIALS):
            kl = self.drift(guide_at(scale)).upper
            if kl <= budget:
                return scale
            # KL grows about as the scale's square. Aiming a little lower ends the search sooner.
            scale *= 0.97 * (budget / kl) ** 0.5
        return 0.0


def adapted_penalty(penalty: Tensor, kl: Tensor, budget: float | Tensor) -> Tensor:
    """One step of dual ascent: a KL's weight in the loss rises while it is over its budget, and else falls."""
    return penalty * (kl / budget).clamp(0.5, 2) ** 0.25
