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
        """[..., N] as [..., replies]."""
        return values.new_zeros(*values.shape[:-1], replies).index_add(-1, self.owners, values)


def _shared_starts(lm: FrozenLM, replies: Sequence[Reply], copies: int) -> list[Ids]:
    """What is read only once: each prompt that has copies, or else what all the contexts start with."""
    forward = lm.forward
    if not (forward.shares_contexts and forward.allows_padding) or forward.is_recurrent:
        return [[]]
    contexts = [reply.context[:-1] for reply in replies]  # A context's last token gives the first state that is wanted.
    if copies > 1 and all(contexts):
        return contexts[::copies]
    return [contexts[0][: shared_length(min(contexts), max(contexts))]]


def force(
    lm: FrozenLM,
    replies: Sequence[Reply],
    vectors: Vectors | None = None,
    pools: Sequence[int] = (),
    copies: int = 1,
) -> Forced:
    """Each of `vectors` is [sets, width]. What all contexts start with, such as a system prompt, is read once a set.

    `pools` names the layers whose means are wanted. With no vectors, each `copies` replies in turn may share a context.
    """
    forward, sets = lm.forward, max(map(len, (vectors or {}).values()), default=1)
    starts = _shared_starts(lm, replies, copies)
    sharing = len(replies) // len(starts)
    rows = []
    for place, reply in enumerate(replies):
        start = starts[place // sharing]
        rows.append(torch.tensor(reply.context[len(start) :] + reply.ids))
    tokens = pad_sequence(rows, batch_first=True)  # Padding on the right needs no mask.
    places, ends = torch.arange(tokens.shape[1]), torch.tensor(list(map(len, rows)))[:, None]
    is_reply = (places < ends) & (places >= ends - torch.tensor([len(reply.ids) for reply in replies])[:, None])
    owners, places = (part.to(lm.device) for part in is_reply.nonzero(as_tuple=True))
    shares = (is_reply / is_reply.sum(1, keepdim=True).clamp(min=1)).repeat(sets, 1)[:, None]
    tokens, means = tokens.to(lm.device), list[Tensor]()

    def pool(layer: torch.nn.Module, args: Any, output: Any) -> None:
        states = residual_of(layer, output).float()
        means.append((shares.to(states) @ states).to(lm.device))

    with torch.autocast(lm.device.type, enabled=False), ExitStack() as hooks:
        cache = forward.prefill(starts * sets, lm.device, vectors=vectors)[0].branch(sharing)
        for index in pools:
            hooks.enter_context(forward.layers[index].register_forward_hook(pool))
        states = forward(cache, tokens.repeat(sets, 1), logits=0)[1].unflatten(0, (sets, -1))
    pooled = torch.cat(means, 1) if pools else states.new_empty(0)
    return Forced(states[:, owners, places - 1], tokens[owners, places], owners, pooled)


def _groups_by_length(replies: Sequence[Reply]) -> list[list[int]]:
    """The replies' indices, the longest first."""
    shared = shared_length(min(reply.context for reply in replies), max(reply.context for reply in replies))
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
        return force(lm, replies, copies=copies).states[0]
    states: dict[int, Tensor] = {}
    for group in _groups_by_length(replies):
        members = [replies[index] for index in group]
        parts = force(lm, members).states[0].split([len(reply.ids) for reply in members])
        states.update(zip(group, parts, strict=True))
    return torch.cat([states[index] for index in range(len(replies))])


def reply_log_probs(lm: FrozenLM, replies: Sequence[Reply], copies: int = 1) -> Tensor:
    """[N, vocabulary]. It is quicker than `next_log_probs`, and passes by any hook on the output layer."""
    return lm.output_layer.log_probs(reply_states(lm, replies, copies))


def tokens_of(replies: Sequence[Reply], device: torch.device) -> Tensor:
    """[N]"""
    return torch.tensor([token for reply in replies for token in reply.ids], device=device)


def token_log_probs(lm: FrozenLM, replies: Sequence[Reply]) -> Tensor:
    """[N]: that of each token."""
    return reply_log_probs(lm, replies).gather(1, tokens_of(replies, lm.device)[:, None])[:, 0]


def summed_by_reply(values: Tensor, replies: Sequence[Reply]) -> Tensor:
    """[N] as [replies]."""
    parts = values.split([len(reply.ids) for reply in replies])
    return torch.stack([part.sum() for part in parts])


def log_likelihoods(lm: FrozenLM, replies: Sequence[Reply], vectors: Vectors | None = None) -> Tensor:
    """[replies], in nats, under one set of vectors."""
    forced = force(lm, replies, vectors)
    log_p = lm.output_layer.log_probs(forced.states[0]).gather(1, forced.tokens[:, None])[:, 0]
    return forced.summed(log_p, len(replies))


def next_log_probs(lm: FrozenLM, replies: Sequence[Reply]) -> Tensor:
    """[N, vocabulary], before each of their tokens. It calls the model's own output layer, so hooks on that count."""
    states, layer = force(lm, replies).states[0], lm.output_layer
    with torch.autocast(lm.device.type, enabled=False):
        logits = lm.model.get_output_embeddings()(states).to(lm.device, torch.float32)
        return layer.capped(layer.scale * logits).log_softmax(-1)
