"""The cache that PPLM moves. Each row has keys and values of its own, and autograd finds their gradient.

Only attention layers take gradient steps. In a hybrid, the gradient passes through the recurrent layers between them.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import torch
from torch import Tensor

from steerlet.lm.cache import KeysValues, KVCache
from steerlet.lm.decoding import DecodeState, Prefill, grouped
from steerlet.lm.forward import Forward

# Where a family cannot share a row's cache among the tokens that are tried, this bounds the slots of all the copies.
_MOST_SLOTS_TRIED = 2**14


@dataclass(frozen=True)
class Graph:
    """A pass's logits as autograd knows them, and its leaves: each attention layer's keys and values in turn."""

    logits: Tensor
    leaves: list[Tensor]


class Output(NamedTuple):
    """What the LM makes of each row's fed token. Only the `graph` is attached to autograd."""

    states: Tensor  # [rows, 1, width]
    logits: Tensor  # [rows, vocabulary]
    graph: Graph


@dataclass(frozen=True)
class Gradient:
    """A gradient by some `slots` of the cache. It has a part [rows, heads, slots, head size] for each leaf."""

    parts: list[Tensor]
    slots: slice

    def norms(self) -> Tensor:
        """The norm over each layer's keys and values together, as [layers, rows]."""
        device = self.parts[0].device  # The layers may lie on several.
        norms = []
        for part in self.parts:
            norms.append(torch.linalg.vector_norm(part, dim=(1, 2, 3), dtype=torch.float32).to(device))
        by_layer = torch.stack(norms).unflatten(0, (-1, 2))  # [layers, keys or values, rows]
        return by_layer.norm(dim=1)


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    """`values` [rows] as [rows, 1, …, 1], ready to multiply `like`."""
    ones = [1] * (like.ndim - 1)
    return values.to(like).view(-1, *ones)


def _saving_overwritten(cache: KVCache) -> torch.autograd.graph.saved_tensors_hooks | torch.enable_grad:
    """A context in which autograd copies the recurrent states: a pass overwrites them, and backward needs them."""
    overwritten = {state.untyped_storage().data_ptr() for state in cache.recurrent_states()}
    if not overwritten:
        return torch.enable_grad()

    def pack(tensor: Tensor) -> Tensor:
        if tensor.untyped_storage().data_ptr() in overwritten:
            return tensor.detach().clone()
        return tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)


def _all_tensors(cache: KVCache) -> list[Tensor]:
    """Each attention layer's keys and values in turn, and then the recurrent states."""
    return list(chain(*cache.own, cache.recurrent_states()))


class SteerableCache:
    """A cache whose keys and values can be changed, row by row.

    A token enters in three steps: `feed` names it, `read` runs the LM on it as often as needed, and `commit` stores it.
    At the start the cache holds all of each context but the last token, which has been fed.

    Attributes:
        most_padding: Rows are padded on the left, by so many slots at most.
        earlier_states: The sum of each row's last hidden states at the start, as [rows, width] in fp32.
    """

    ahead: KVCache  # With the token that was last read

    def __init__(self, prefill: Prefill, members: list[int], copies: int) -> None:
        """There are `copies` rows for each of the prefill's contexts that `members` lists."""
        self.forward: Forward = prefill.forward
        contexts = [prefill.contexts[index] for index in members]
        added, vectors = prefill.added_to(members)
        all_but_last = [ids[:-1] for ids in contexts]
        cache, _, states = self.forward.prefill(all_but_last, prefill.device, added, vectors)
        if cache.padding_mask is not None:
            states = states.masked_fill(~cache.padding_mask[..., None], 0)  # [contexts, slots, width]
        self.earlier_states = states.sum(1, dtype=torch.float32).repeat_interleave(copies, 0)
        self.most_padding = max(map(len, contexts)) - min(map(len, contexts))
        self.cache = cache.branch(copies)
        self.cache.unshare()

        last_tokens = torch.tensor([ids[-1] for ids in contexts], device=prefill.device)
        added_to_last = None
        if added is not None:
            added_to_last = added.take_along_dim(cache.positions[:, None, None], 1)[:, 0]  # [contexts, width]
            added_to_last = added_to_last.repeat_interleave(copies, 0)
        self.feed(last_tokens.repeat_interleave(copies), added_to_last)

    @property
    def lengths(self) -> Tensor:
        """How many tokens each row has in the cache."""
        return self.cache.positions

    @property
    def end(self) -> int:
        """The number of filled slots, padding included."""
        return self.cache.length

    def feed(self, tokens: Tensor, added: Tensor | None) -> None:
        """Name each row's next token. `added` [rows, width] is added to its embedding."""
        self.fed_tokens = tokens[:, None]
        self.fed_added = None if added is None else added[:, None]

    def clone(self) -> Self:
        """A copy whose keys and values can be changed apart from these."""
        twin = copy.copy(self)
        twin.cache = self.cache.branch()
        twin.cache.unshare()
        return twin

    def select(self, rows: Tensor) -> None:
        self.cache.select(rows)

    def read(self, with_graph: bool = False) -> Output:
        """Run the LM on the fed tokens. Until `commit`, they may be read again."""
        self.ahead = self.cache.branch()
        layers = []
        for keys, values in self.ahead.shared:
            keys = keys.detach().requires_grad_(with_graph)
            values = values.detach().requires_grad_(with_graph)
            layers.append(KeysValues(keys, values))
        self.ahead.shared = layers
        leaves = list(chain(*layers))
        with _saving_overwritten(self.ahead), torch.set_grad_enabled(with_graph):
            logits, states = self.forward(self.ahead, self.fed_tokens, self.fed_added)
            graph = Graph(logits[:, 0].float(), leaves)
        return Output(states.detach(), graph.logits.detach(), graph)

    def commit(self) -> None:
        """Store the keys and values of the tokens that were last read."""
        self.cache = self.ahead
        self.cache.unshare()

    def gradient(self, logit_gradient: Tensor, graph: Graph, slots: slice, factors: Tensor | None) -> Gradient:
        """Carry ∂loss/∂logits back to `slots` of the filled ones, each times its one of `factors` [rows, slots]."""
        if graph.logits.requires_grad:
            whole = torch.autograd.grad(graph.logits, graph.leaves, logit_gradient, materialize_grads=True)
        else:  # The model read its whole text again, so its logits do not depend on the cache.
            whole = tuple(map(torch.zeros_like, graph.leaves))
        parts = [part[:, :, slots] for part in whole]
        if factors is not None:
            parts = [part * factors[:, None, :, None].to(part) for part in parts]
        return Gradient(parts, slots)

    def descend(self, gradient: Gradient, sizes: Tensor) -> None:
        """Subtract the gradient times `sizes` [layers, rows] from the keys and values, in place."""
        sizes = sizes.repeat_interleave(2, 0)  # A layer's keys and values share a size.
        for stored, part, size in zip(chain(*self.cache.own), gradient.parts, sizes, strict=True):
            stored[:, :, gradient.slots].addcmul_(part, _by_row(size, stored), value=-1)

    def approach(self, other: Self, shares: Tensor) -> None:
        """Move each row its one of `shares` [rows] of the way to `other`."""
        for stored, target in zip(_all_tensors(self.cache), _all_tensors(other.cache), strict=True):
            if stored.is_floating_point():
                stored.lerp_(target, _by_row(shares, stored))

    def tried(self, tokens: Tensor) -> Tensor:
        """The state [rows, T, width] that each of `tokens` [rows, T] would have as the next one. Nothing is stored."""
        rows, count = tokens.shape
        if self.forward.shares_contexts and not self.forward.is_recurrent:
            at_once = count
        else:
            at_once = max(_MOST_SLOTS_TRIED // (rows * self.end), 1)
        parts = []
        for chunk in tokens.split(at_once, 1):
            states = self.forward(self.cache.branch(chunk.shape[1]), chunk.reshape(-1, 1), logits=0).states
            parts.append(states.view(*chunk.shape, -1))
        return torch.cat(parts, 1)

    def states_after(self, embeddings: Tensor) -> Tensor:
        """The states of `embeddings` [rows, T, width], fed next in turn. Autograd can follow; nothing is stored."""
        branch = self.cache.branch()
        with _saving_overwritten(branch):
            return self.forward(branch, None, embeddings, logits=0).states


def steered(prefill: Prefill, copies: int, steer: Callable[[SteerableCache], DecodeState]) -> DecodeState:
    """The state of `copies` rows for each context, as from `prefill.branch`, but made by `steer` from their cache."""
    states = [steer(SteerableCache(prefill, members, copies)) for members in prefill.batches]
    return grouped(states, prefill.batches, copies, prefill.device)
