"""The anchor: requests on which a guide must change nothing, and the KL that measures how far it does.

The plain LM p answers each request once, and the top of its distribution before each token is cached. KL(p ‖ q) along
those replies then costs one pass of the guided LM q. It is taken over those top tokens and one bin for all the others.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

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
#: The least probability of the bin of all other tokens, which rounding could bring to 0 or below
_LEAST_REST = 1e-6
_MOST_TRIALS = 12
#: The search for a scale aims at this share of its estimate, and so ends sooner.
_UNDERSHOOT = 0.97
#: A penalty's step is the ratio of a KL to its budget, held within these bounds and raised to this power.
_PENALTY_RATIOS = (0.5, 2)
_PENALTY_STEP_SIZE = 0.25


class HookedGuide(Protocol):
    """A guide that can act inside the LM's forward pass, as every linear guide can."""

    def hook(self, model: Any) -> AbstractContextManager[Any]:
        """A context in which the `transformers` model runs under the guide."""


#: A function that gives a guide at a signed scale
GuideAt = Callable[[float], HookedGuide]


class AnchorReply(NamedTuple):
    """A plain reply, and the LM's likeliest `ids` and their `log_probs` [tokens, top] before each of its tokens."""

    reply: Reply
    ids: Tensor
    log_probs: Tensor


def anchor_kl(rows: Sequence[AnchorReply], log_q: Tensor) -> Tensor:
    """KL(p ‖ q) [..., tokens], from q's log-probabilities [..., tokens, vocabulary] along the rows' replies.

        Σ p · log(p / q) over p's top tokens  +  P · log(P / Q), where P and Q are what p and q leave for the rest

    By the log-sum inequality, that is never above the KL over the whole vocabulary.
    """
    ids = torch.cat([row.ids for row in rows])  # [tokens, top]
    top_log_p = torch.cat([row.log_probs for row in rows])  # [tokens, top]
    top_log_q = log_q.gather(-1, ids.expand(*log_q.shape[:-1], -1))  # [..., tokens, top]
    rest_p = (1 - top_log_p.exp().sum(-1)).clamp(min=_LEAST_REST)
    rest_q = (1 - top_log_q.exp().sum(-1)).clamp(min=_LEAST_REST)
    top_kl = (top_log_p.exp() * (top_log_p - top_log_q)).sum(-1)
    rest_kl = rest_p * (rest_p / rest_q).log()
    return top_kl + rest_kl


class _Requests:
    """A set of the anchor's requests, as contexts. The plain LM answers them when they are first needed."""

    def __init__(self, lm: FrozenLM, contexts: list[Ids], reply_tokens: int) -> None:
        self.lm = lm
        self.contexts = contexts
        self.reply_tokens = reply_tokens
        #: The replies to each batch of `_REQUESTS_AT_ONCE` contexts, by that batch's number
        self.answered: dict[int, list[AnchorReply]] = {}

    def _answer(self, contexts: list[Ids]) -> list[AnchorReply]:
        keys: list[list[Key]] = [[("anchor", integer(*context))] for context in contexts]
        groups = write_replies(Batch(self.lm, contexts, keys, self.reply_tokens))
        replies = [reply for (reply,) in groups]
        with self.lm.running():
            log_p = reply_log_probs(self.lm, replies)  # [tokens, vocabulary]
        top = log_p.topk(min(_TOP_TOKENS, log_p.shape[1]))
        lengths = [len(reply.ids) for reply in replies]
        return list(map(AnchorReply, replies, top.indices.split(lengths), top.values.split(lengths)))

    @torch.inference_mode(False)  # They may first be asked for in a validation, and are then trained on.
    def at(self, place: int) -> AnchorReply:
        """The reply to the request at that place. Places past the last one begin again."""
        batch_number, offset = divmod(place % len(self.contexts), _REQUESTS_AT_ONCE)
        if batch_number not in self.answered:
            start = batch_number * _REQUESTS_AT_ONCE
            self.answered[batch_number] = self._answer(self.contexts[start : start + _REQUESTS_AT_ONCE])
        return self.answered[batch_number][offset]

    def first(self) -> list[AnchorReply]:
        """The replies to the first batch of requests, on which a guide's KL is measured."""
        count = min(len(self.contexts), _REQUESTS_AT_ONCE)
        return [self.at(place) for place in range(count)]


@dataclass(frozen=True)
class KlEstimate:
    """A guide's KL from the plain LM on some requests, in nats a token, and its standard error."""

    mean: float
    error: float

    @property
    def upper(self) -> float:
        return self.mean + self.error


class Anchor:
    """The requests whose answers must not change: the built-in closed tasks, and those that a user gives.

    A user's requests are not split: all are trained on, and the first 32 are also checked. `closed` gives the built-in
    requests of a split, and may leave out those that a guide is meant to change. `variables` go to the chat template.
    """

    def __init__(
        self,
        lm: FrozenLM,
        user_requests: Sequence[str | Chat],
        is_chat: bool,
        variables: dict[str, Any] | None = None,
        closed: Callable[[Split], list[str]] = closed_requests,
    ) -> None:
        self.lm = lm.for_chat if is_chat else lm
        self.device = lm.device
        self.is_chat = is_chat
        self.variables = variables
        limit = lm.limit or sys.maxsize
        self.reply_tokens = min(_REPLY_TOKENS, limit // 4)  # Most of a very small context is left to the request.
        self.room = limit - self.reply_tokens

        self.built_in: dict[Split, _Requests] = {}
        requests = {split: closed(split) for split in SPLITS}
        if all(requests.values()):  # They serve only if they can be both trained on and checked.
            self.built_in = {split: self._built_in_set(requests[split]) for split in SPLITS}
        self.from_user = self._user_set(user_requests) if user_requests else None

    def _context(self, request: str | Chat, what: str) -> Ids:
        """The ids that the LM is given for a request. An error names the request as `what`."""
        tokens = self.lm.tokens
        if self.is_chat:
            chat = conversation(request, None, self.variables)
            prompt = in_chat(tokens, chat, what=what, thinks=False)
        elif isinstance(request, str):
            prompt = in_plain(tokens, request, what=what)
        else:
            raise UserError(f"{what} is a conversation, and {self.lm.name} is not read as a chat model.")
        return prompt.context(tokens)

    def _built_in_set(self, requests: Sequence[str]) -> _Requests:
        """The set of those built-in requests. One that a very small context cannot hold keeps its end."""
        contexts = []
        for request in requests:
            text = request if self.is_chat else f"Question: {request}\nAnswer:"
            context = self._context(text, "a request of the anchor")
            contexts.append(self.lm.tokens.last(context, self.room))
        return _Requests(self.lm, contexts, self.reply_tokens)

    def _user_set(self, requests: Sequence[str | Chat]) -> _Requests:
        """The set of a user's requests, shuffled so that the first 32 stand for all. Any too long is refused."""
        contexts = []
        for row in permutation(("keep",), len(requests)):
            what = f"request {row + 1} of model.keep"
            context = self._context(requests[row], what)
            self.lm.check_room(len(context), self.reply_tokens, what, "Shorten it.")
            contexts.append(context)
        return _Requests(self.lm, contexts, self.reply_tokens)

    def _sets(self, split: Split) -> list[_Requests]:
        """The user's requests and that split's built-in ones, as far as there are any."""
        sets = []
        if self.from_user:
            sets.append(self.from_user)
        if split in self.built_in:
            sets.append(self.built_in[split])
        return sets

    @property
    def is_empty(self) -> bool:
        return not self._sets("train")

    def for_training(self, places: range) -> list[AnchorReply]:
        """The replies at those places of one endless sequence, of which a user's requests take every other place."""
        sets = self._sets("train")
        rows = []
        for place in places:
            place_in_set, set_number = divmod(place, len(sets))
            rows.append(sets[set_number].at(place_in_set))
        return rows

    def _drift_on(self, rows: list[AnchorReply], guide: HookedGuide) -> KlEstimate:
        replies = [row.reply for row in rows]
        with self.lm.running(), guide.hook(self.lm.model):
            log_q = reply_log_probs(self.lm, replies)
            nats = summed_by_reply(anchor_kl(rows, log_q), replies)  # [replies]
        lengths = nats.new_tensor([len(reply.ids) for reply in replies])
        mean = nats.sum() / lengths.sum()
        # That mean is a ratio of two sums. By the delta method, its error is that of the mean of these residuals.
        residuals = (nats - mean * lengths) / lengths.mean()
        deviation = float(residuals.square().mean().sqrt())
        return KlEstimate(float(mean), deviation / len(rows) ** 0.5)

    def drift(self, guide: HookedGuide, split: Split = "validation") -> KlEstimate:
        """The guide's KL on the built-in requests or on the user's, whichever it moves more."""
        drifts = [self._drift_on(requests.first(), guide) for requests in self._sets(split)]
        return max(drifts, key=lambda drift: drift.upper)

    def strongest(self, guide_at: GuideAt, budget: float, most: float = 1.0) -> float:
        """A scale up to `most` at which the guide keeps to the budget, with a standard error to spare, or else 0."""
        scale = most
        for _ in range(_MOST_TRIALS):
            kl = self.drift(guide_at(scale)).upper
            if kl <= budget:
                return scale
            scale *= _UNDERSHOOT * (budget / kl) ** 0.5  # KL grows about as the scale's square.
        return 0.0


def adapted_penalty(penalty: Tensor, kl: Tensor, budget: float | Tensor) -> Tensor:
    """A KL's next weight in the loss, by one step of dual ascent: it rises while over its budget, and else falls."""
    ratio = (kl / budget).clamp(*_PENALTY_RATIOS)
    return penalty * ratio**_PENALTY_STEP_SIZE
