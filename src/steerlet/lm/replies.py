"""Teacher forcing that autograd can follow, for guides that learn through the frozen LM."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steerlet.lm.frozen import FrozenLM
from steerlet.lm.residual import Vectors, residual_of
from steerlet.tokenization.chat import shared_length
from steerlet.tokenization.tokens import Ids

#: A row is read beside longer ones only if it has this share of their length. The rest would be padding.
_LEAST_SHARE_OF_LONGEST = 0.7


class Reply(NamedTuple):
    """A text as the LM would write it after a context, which has a token or more."""

    context: Ids
    ids: Ids


@dataclass(frozen=True)
class Forced:
    """Some replies, read under each of several sets of vectors. N counts the tokens of them all.

    Attributes:
        states: [sets, N, width]: the last hidden state before each token.
        tokens, owners: [N]: each token, and the index of its reply.
        means: [sets · replies, layers, width]: the mean residual stream at each reply's tokens, after those in `pools`.
    """

    states: Tensor
    tokens: Tensor
    owners: Tensor
    means: Tensor

    def summed(self, values: Tensor, replies: int) -> Tensor:
        """Values [..., N], summed over each reply's tokens: [..., replies]."""
        return values.new_zeros(*values.shape[:-1], replies).index_add(-1, self.owners, values)


def _common_length(contexts: Sequence[Ids]) -> int:
    """The length of the start that all contexts have. The first and the last in sorted order differ soonest."""
    return shared_length(min(contexts), max(contexts))


def _shared_starts(lm: FrozenLM, replies: Sequence[Reply], copies: int) -> list[Ids]:
    """What is read only once: each prompt that has copies, or else what all the contexts start with."""
    forward = lm.forward
    if not (forward.shares_contexts and forward.allows_padding) or forward.is_recurrent:
        return [[]]
    contexts = [reply.context[:-1] for reply in replies]  # A context's last token gives the first state that is wanted.
    if copies > 1 and all(contexts):
        return contexts[::copies]
    return [contexts[0][: _common_length(contexts)]]


class _Rows(NamedTuple):
    """What each reply's row reads after its shared start, [replies, longest]. Padding on the right needs no mask."""

    tokens: Tensor
    is_reply: Tensor


def _rows_after(starts: list[Ids], replies: Sequence[Reply]) -> _Rows:
    replies_per_start = len(replies) // len(starts)
    rows = []
    for index, reply in enumerate(replies):
        start = starts[index // replies_per_start]
        rows.append(torch.tensor(reply.context[len(start) :] + reply.ids))
    tokens = pad_sequence(rows, batch_first=True)
    places = torch.arange(tokens.shape[1])
    ends = torch.tensor([len(row) for row in rows])[:, None]
    reply_lengths = torch.tensor([len(reply.ids) for reply in replies])[:, None]
    return _Rows(tokens, (places >= ends - reply_lengths) & (places < ends))


def teacher_force(
    lm: FrozenLM,
    replies: Sequence[Reply],
    vectors: Vectors | None = None,
    pools: Sequence[int] = (),
    copies: int = 1,
) -> Forced:
    """Teacher-force replies. What all contexts start with, such as a system prompt, is read once for each set.

    Args:
        vectors: [sets, width] for each layer. The replies are read under each set.
        pools: The layers whose means are wanted.
        copies: With no vectors, so many replies in turn may share a context.
    """
    forward = lm.forward
    sets = max(map(len, vectors.values())) if vectors else 1
    starts = _shared_starts(lm, replies, copies)
    tokens, is_reply = _rows_after(starts, replies)
    tokens = tokens.to(lm.device)
    # Each token's share in its reply's mean: [sets · replies, 1, longest]
    shares = (is_reply / is_reply.sum(1, keepdim=True).clamp(min=1)).repeat(sets, 1)[:, None]
    means: list[Tensor] = []

    def pool(layer: torch.nn.Module, args: Any, output: Any) -> None:
        states = residual_of(layer, output).float()
        means.append((shares.to(states) @ states).to(lm.device))

    with torch.autocast(lm.device.type, enabled=False), ExitStack() as hooks:
        prefilled = forward.prefill(starts * sets, lm.device, vectors=vectors)
        cache = prefilled.cache.branch(len(replies) // len(starts))
        for index in pools:
            hooks.enter_context(forward.layers[index].register_forward_hook(pool))
        outputs = forward(cache, tokens.repeat(sets, 1), logits=0)
        states = outputs.states.unflatten(0, (sets, -1))  # [sets, replies, longest, width]

    owners, places = is_reply.nonzero(as_tuple=True)
    owners = owners.to(lm.device)
    places = places.to(lm.device)
    pooled = torch.cat(means, 1) if pools else states.new_empty(0)
    return Forced(states[:, owners, places - 1], tokens[owners, places], owners, pooled)


def _groups_by_length(replies: Sequence[Reply]) -> list[list[int]]:
    """The replies' indices, the longest first, in groups that need little padding."""
    shared = _common_length([reply.context for reply in replies])
    lengths = [len(reply.context) + len(reply.ids) - shared for reply in replies]
    groups: list[list[int]] = []
    for index in sorted(range(len(replies)), key=lambda index: -lengths[index]):
        if not groups or lengths[index] < _LEAST_SHARE_OF_LONGEST * lengths[groups[-1][0]]:
            groups.append([])
        groups[-1].append(index)
    return groups


def reply_states(lm: FrozenLM, replies: Sequence[Reply], copies: int = 1) -> Tensor:
    """[N, width]: the last hidden state before each token, reply after reply. Each `copies` in turn share a context."""
    if copies > 1 or lm.device.type != "cpu":  # On a GPU, another pass costs more than padding does.
        return teacher_force(lm, replies, copies=copies).states[0]
    states: dict[int, Tensor] = {}
    for group in _groups_by_length(replies):
        members = [replies[index] for index in group]
        parts = teacher_force(lm, members).states[0].split([len(reply.ids) for reply in members])
        states.update(zip(group, parts, strict=True))
    return torch.cat([states[index] for index in range(len(replies))])


def reply_log_probs(lm: FrozenLM, replies: Sequence[Reply], copies: int = 1) -> Tensor:
    """[N, vocabulary]: the log-probabilities before each token.

    It is quicker than `next_log_probs`, and passes by any hook on the output layer.
    """
    return lm.output_layer.log_probs(reply_states(lm, replies, copies))


def tokens_of(replies: Sequence[Reply], device: torch.device) -> Tensor:
    """[N]: the tokens of all the replies, one after another."""
    tokens: Ids = []
    for reply in replies:
        tokens += reply.ids
    return torch.tensor(tokens, device=device)


def token_log_probs(lm: FrozenLM, replies: Sequence[Reply]) -> Tensor:
    """[N]: each token's log-probability."""
    return reply_log_probs(lm, replies).gather(1, tokens_of(replies, lm.device)[:, None])[:, 0]


def summed_by_reply(values: Tensor, replies: Sequence[Reply]) -> Tensor:
    """Values [N], summed over each reply's tokens: [replies]."""
    parts = values.split([len(reply.ids) for reply in replies])
    return torch.stack([part.sum() for part in parts])


def log_likelihoods(lm: FrozenLM, replies: Sequence[Reply], vectors: Vectors | None = None) -> Tensor:
    """[replies]: each one's log-likelihood in nats, under one set of vectors."""
    forced = teacher_force(lm, replies, vectors)
    log_p = lm.output_layer.log_probs(forced.states[0]).gather(1, forced.tokens[:, None])[:, 0]
    return forced.summed(log_p, len(replies))


def next_log_probs(lm: FrozenLM, replies: Sequence[Reply]) -> Tensor:
    """[N, vocabulary]: the log-probabilities before each token, by the model's own output layer and its hooks."""
    states = teacher_force(lm, replies).states[0]
    layer = lm.output_layer
    with torch.autocast(lm.device.type, enabled=False):
        logits = lm.model.get_output_embeddings()(states).to(lm.device, torch.float32)
        return layer.capped(layer.scale * logits).log_softmax(-1)
