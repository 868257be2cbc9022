"""The cache that PPLM moves. Each row has keys and values of its own, and autograd finds their gradient.

Only attention layers take gradient steps. In a hybrid, the gradient passes through the recurrent layers between them.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Self

import torch
from torch import Tensor

from steerlet.lm.cache import KVCache
from steerlet.lm.decoding import DecodeState, Prefill, grouped
from steerlet.lm.forward import Forward

# Where a family cannot share a row's cache among the tokens that are tried, this bounds the slots of all the copies.
_MOST_SLOTS_TRIED = 2**14


@dataclass(frozen=True)
class Graph:
    """A pass's logits as autograd knows them, and its leaves: each attention layer's keys and values in turn."""

    logits: Tensor
    leaves: list[Tensor]


@dataclass(frozen=True)
class Gradient:
    """`parts` go with a graph's leaves, and cover these `slots`."""

    parts: list[Tensor]
    slots: slice

    def norms(self) -> Tensor:
        """[layers, rows]"""
        each = (torch.linalg.vector_norm(part, dim=(1, 2, 3), dtype=torch.float32) for part in self.parts)
        return torch.stack([one.to(self.parts[0].device) for one in each]).unflatten(0, (-1, 2)).norm(dim=1)


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like).view(-1, *[1] * (like.ndim - 1))


def _saving_overwritten(cache: KVCache) -> torch.autograd.graph.saved_tensors_hooks | torch.enable_grad:
    """A pass overwrites recurrent states that the backward pass still needs, so autograd keeps copies of those."""
    if not (overwritten := {state.untyped_storage().data_ptr() for state in cache.recurrent_states()}):
        return torch.enable_grad()

    def saved(x: Tensor) -> Tensor:
        return x.detach().clone() if x.untyped_storage().data_ptr() in overwritten else x.detach()

    return torch.autograd.graph.saved_tensors_hooks(saved, lambda x: x)


class SteerableCache:
    """It starts with all of each context but the last token, which has been fed.

    Attributes:
        most_padding: Rows are padded on the left, by so many slots at most.
        earlier_states: The sum of each row's last hidden states at the start, in fp32.
    """

    ahead: KVCache  # With the token that was last read

    def __init__(self, prefill: Prefill, members: list[int], copies: int) -> None:
        self.forward: Forward = prefill.forward
        contexts, (added, vectors) = [prefill.contexts[index] for index in members], prefill.added_to(members)
        cache, _, states = self.forward.prefill([ids[:-1] for ids in contexts], prefill.device, added, vectors)
        states = states if cache.padding_mask is None else states.masked_fill(~cache.padding_mask[..., None], 0)
        self.earlier_states = states.sum(1, dtype=torch.float32).repeat_interleave(copies, 0)
        self.most_padding = max(map(len, contexts)) - min(map(len, contexts))
        self.cache = cache.branch(copies)
        self.cache.unshare()
        last = torch.tensor([ids[-1] for ids in contexts], device=prefill.device)
        added = added if added is None else added.take_along_dim(cache.positions[:, None, None], 1)[:, 0]
        self.feed(last.repeat_interleave(copies), added if added is None else added.repeat_interleave(copies, 0))

    @property
    def lengths(self) -> Tensor:
        """Each row's tokens in the cache."""
        return self.cache.positions

    @property
    def end(self) -> int:
        """The slots before it are filled."""
        return self.cache.length

    def feed(self, tokens: Tensor, added: Tensor | None) -> None:
        """Name each row's next token. `added` [rows, width] is added to its embedding."""
        self.fed = (tokens[:, None], None if added is None else added[:, None])

    def clone(self) -> Self:
        twin = copy.copy(self)
        twin.cache = self.cache.branch()
        twin.cache.unshare()
        return twin

    def select(self, rows: Tensor) -> None:
        self.cache.select(rows)

    def read(self, with_graph: bool = False) -> tuple[Tensor, Tensor, Graph]:
        """The fed tokens' states [rows, 1, width], and logits. Until `commit`, they may be read again."""
        ahead = self.ahead = self.cache.branch()
        ahead.shared = [
            (k.detach().requires_grad_(with_graph), v.detach().requires_grad_(with_graph)) for k, v in ahead.shared
        ]
        leaves = list(chain(*ahead.shared))
        with _saving_overwritten(ahead), torch.set_grad_enabled(with_graph):
            logits, states = self.forward(ahead, *self.fed)
            graph = Graph(logits[:, 0].float(), leaves)
        return states.detach(), graph.logits.detach(), graph

    def commit(self) -> None:
        """Keep what was last read."""
        self.cache = self.ahead
        self.cache.unshare()

    def gradient(self, of_logits: Tensor, graph: Graph, slots: slice, factors: Tensor | None) -> Gradient:
        """For `slots` of those that are filled, each times its one of `factors` [rows, slots]."""
        if graph.logits.requires_grad:
            parts = torch.autograd.grad(graph.logits, graph.leaves, of_logits, materialize_grads=True)
        else:  # The model read its whole text again.
            parts = tuple(map(torch.zeros_like, graph.leaves))
        found = [part[:, :, slots] for part in parts]
        return Gradient(found if factors is None else [x * factors[:, None, :, None].to(x) for x in found], slots)

    def descend(self, gradient: Gradient, sizes: Tensor) -> None:
        """`sizes` are [layers, rows]."""
        for own, part, size in zip(chain(*self.cache.own), gradient.parts, sizes.repeat_interleave(2, 0), strict=True):
            own[:, :, gradient.slots].addcmul_(part, _by_row(size, own), value=-1)

    def approach(self, other: Self, shares: Tensor) -> None:
        """Move each row that share of the way to `other`."""
        for own, target in zip(*(chain(*x.own, x.recurrent_states()) for x in (self.cache, other.cache)), strict=True):
            if own.is_floating_point():
                own.lerp_(target, _by_row(shares, own))

    def tried(self, tokens: Tensor) -> Tensor:
        """The state that each of tokens [rows, T] would have as the next one. Nothing is stored."""
        is_shared = self.forward.shares_contexts and not self.forward.is_recurrent
        at_once = tokens.shape[1] if is_shared else max(_MOST_SLOTS_TRIED // (len(tokens) * self.end), 1)
        parts = [
            self.forward(self.cache.branch(some.shape[1]), some.reshape(-1, 1), logits=0)[1].view(*some.shape, -1)
            for some in tokens.split(at_once, 1)
        ]
        return torch.cat(parts, 1)

    def followed(self, embedded: Tensor) -> Tensor:
        """The states of embeddings [rows, T, width] that come next in turn. Autograd can follow; nothing is stored."""
        branch = self.cache.branch()
        with _saving_overwritten(branch):
            return self.forward(branch, None, embedded, logits=0)[1]


def steered(prefill: Prefill, copies: int, steer: Callable[[SteerableCache], DecodeState]) -> DecodeState:
    """As `prefill.branch`, where `steer` makes the state."""
    states = [steer(SteerableCache(prefill, members, copies)) for members in prefill.batches]
    return grouped(states, prefill.batches, copies, prefill.device)
