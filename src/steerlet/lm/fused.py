"""The fused back end: branches of a context attend to one copy of its keys and values.

A branch stores only its own tokens, in a cache that is allocated once. Attention is two products, one with the shared
keys and one with the branch's own, under one softmax. The first is a real matrix product, since all the branches'
queries meet the same keys.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from steerlet.lm.architectures import Architecture
from steerlet.lm.back_ends import DecodeState, SteerableCache, shifted
from steerlet.lm.layers import as_mask, lanes_of
from steerlet.lm.one_row import OneRow
from steerlet.lm.row_cache import RowCache
from steerlet.lm.tokens import Ids

_STATIC_LENGTH = 64


def _room(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """NumPy asks Linux for huge pages, which spares most of the page faults of filling a new cache."""
    is_plain = like.device.type == "cpu" and like.dtype == torch.float32
    return torch.from_numpy(np.zeros(shape, np.float32)) if is_plain else like.new_zeros(shape)


class FusedPrefill:
    """Only attention sees padding. The matrix products are given the real tokens, end to end."""

    def __init__(self, network: Architecture, contexts: list[Ids], device: torch.device, added: Tensor | None) -> None:
        self.network = network
        lengths = torch.tensor([len(context) for context in contexts])
        self.shortest, self.longest = int(lengths.min()), int(lengths.max())
        # Padding goes on the right, where causal attention never looks, so the prefill needs no mask.
        is_real = torch.arange(self.longest) < lengths[:, None]
        self.lengths, self.real = lengths.to(device), is_real.flatten().nonzero()[:, 0].to(device)
        self.is_padded = self.shortest < self.longest
        self.keys: list[Tensor] = []  # For each layer, [contexts, kv_heads, longest, D]
        self.values: list[Tensor] = []
        tokens = torch.tensor([[token for context in contexts for token in context]], device=device)
        embedded = shifted(network.embedding(tokens), None if added is None else self._packed(added))
        states = network.for_contexts(embedded, self.real[None] % self.longest, self._attend)
        self._states = states
        self.state_sums = self.states().float().sum(1)
        last = self.lengths.cumsum(0) - 1
        self.last_state, self.last_embedded = states[0, last], embedded[0, last]

    def _packed(self, x: Tensor) -> Tensor:
        return (x.flatten(0, 1)[self.real] if self.is_padded else x.flatten(0, 1))[None]

    def _padded(self, x: Tensor) -> Tensor:
        if self.is_padded:
            x = x.new_zeros((1, len(self.lengths) * self.longest, *x.shape[2:])).index_copy_(1, self.real, x)
        return x[0].unflatten(0, (-1, self.longest))

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        q, k, v = (self._padded(part).transpose(1, 2).contiguous() for part in (q, k, v))
        self.keys.append(k)
        self.values.append(v)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        return self._packed(mixed.transpose(1, 2).flatten(2))

    def branch(self, copies: int, new_tokens: int) -> DecodeState:
        if copies == len(self.lengths) == 1 and self.network.has_one_row_path:
            return OneRow(self, new_tokens)
        return FusedState(self, copies, new_tokens, self.network.is_compiled)

    def steered(self, copies: int, new_tokens: int, steer: Callable[[SteerableCache], DecodeState]) -> DecodeState:
        return steer(RowCache(self, copies, new_tokens))

    def states(self) -> Tensor:
        return self._padded(self._states)

    def mean_states(self) -> Tensor:
        return self.state_sums / self.lengths[:, None]

    def follow(self, continuations: Tensor) -> "FusedFollowed":
        _, copies, length = continuations.shape
        states = FusedState(self, copies, length).read(continuations.flatten(0, 1))
        return FusedFollowed(self.network, self.last_state.repeat_interleave(copies, dim=0), states)


class FusedState:
    """Queries meet the shared keys in a grid of [contexts, copies]. Once rows have left, `slots` are their places.

    Rows and key-value heads share one axis, called lanes, which makes each part of attention one batched product.
    Where it `is_static`, contexts are padded to a few lengths, so that batches share a compiled step.
    """

    def __init__(self, prefill: FusedPrefill, copies: int, new_tokens: int, is_static: bool = False) -> None:
        self.prefill, self.copies = prefill, copies
        self.contexts, self.kv_heads, _, size = prefill.keys[0].shape
        self.owners = torch.arange(self.contexts, device=prefill.lengths.device).repeat_interleave(copies)
        self.slots: Tensor | None = None
        self.written = 0
        self.state: Tensor | None = None
        padding = -prefill.longest % _STATIC_LENGTH if is_static else 0
        keys, values = (
            [(F.pad(part, (0, 0, 0, padding)) if padding else part).flatten(0, 1) for part in layers]
            for layers in (prefill.keys, prefill.values)
        )
        self.shared = [(part.mT, other) for part, other in zip(keys, values, strict=True)]
        unseen = torch.arange(prefill.longest + padding, device=self.owners.device) >= prefill.lengths[:, None, None]
        self.mask = as_mask(unseen.repeat_interleave(self.kv_heads, dim=0), prefill.keys[0])
        # For each layer, the keys and the values [positions, lanes, D]. So what is written is one run of memory.
        shape = (new_tokens, len(self.owners) * self.kv_heads, size)
        if is_static:
            self.cache = prefill.network.spare_cache.lent(self, keys, shape)
        else:
            self.cache = [[_room(like, shape), _room(like, shape)] for like in keys]

    def logits(self) -> Tensor:
        head = self.prefill.network.head
        return head(self.prefill.last_state).float()[self.owners] if self.state is None else head(self.state).float()

    def hidden(self) -> Tensor:
        return self.prefill.last_state[self.owners] if self.state is None else self.state

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.state = self.read(tokens[:, None], None if added is None else added[:, None])[:, 0]

    def select(self, rows: Tensor) -> None:
        lanes = lanes_of(rows, self.kv_heads)
        for part in (part[: self.written] for pair in self.cache for part in pair):
            part[:, : len(lanes)] = part.index_select(1, lanes)
        if len(rows) < len(self.owners):
            self.cache = [[part[:, : len(lanes)] for part in pair] for pair in self.cache]
        self.owners = self.owners[rows]
        ranks = torch.arange(len(rows), device=rows.device) - torch.searchsorted(self.owners, self.owners)
        self.copies = int(ranks.max()) + 1
        self.slots = None if len(rows) == self.copies * self.contexts else self.owners * self.copies + ranks

    def read(self, tokens: Tensor, added: Tensor | None = None) -> Tensor:
        """Append tokens [rows, T], and give their states [rows, T, width]."""
        network, count = self.prefill.network, tokens.shape[1]
        steps = torch.arange(self.written, self.written + count, device=tokens.device)
        self.written += count
        embedded = shifted(network.embedding(tokens), added)
        if count == 1:
            span = None if network.is_compiled else self.written
            return network.step(FusedState._states, tokens.device)(self, embedded, steps, span)
        return self._states(embedded, steps, self.written)

    def _states(self, embedded: Tensor, steps: Tensor, span: int | None) -> Tensor:
        """Attention reads the first `span` of each row's own positions, or with None all of them."""
        (rows, count), known = embedded.shape[:2], self.mask.shape[-1]
        lanes, grid = rows * self.kv_heads, (self.contexts, self.kv_heads, self.copies)
        future = None
        if span is None or count > 1:
            future = (torch.arange(span or len(self.cache[0][0]), device=steps.device) > steps[:, None])[:, None]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            (keys, values), (shared_keys, shared_values), size = self.cache[layer], self.shared[layer], q.shape[-1]
            for part, new in ((keys, k), (values, v)):
                if future is None:
                    part[self.written - 1].view_as(new).copy_(new)
                else:
                    part.index_copy_(0, steps, new.transpose(0, 1).flatten(1, 2))
            q = (q * scale).reshape(rows, count, self.kv_heads, -1).transpose(1, 2).reshape(lanes, -1, size)
            on_own = q.bmm(keys[:span].permute(1, 2, 0))  # [lanes, T · group, span]
            if future is not None:
                on_own = on_own.unflatten(1, (count, -1)).masked_fill(future, -torch.inf).flatten(1, 2)
            on_shared = self.mask.baddbmm(self._to_grid(q).reshape(len(shared_keys), -1, size), shared_keys)
            weights = torch.cat([on_shared.view(*grid, -1, known), self._to_grid(on_own)], dim=-1).softmax(-1)
            from_shared = weights.view(*on_shared.shape[:2], -1)[..., :known].bmm(shared_values)
            mixed = self._to_rows(weights[..., known:]).bmm(values[:span].transpose(0, 1))
            mixed += self._to_rows(from_shared.view(*grid, -1, size))
            return mixed.view(rows, self.kv_heads, count, -1).transpose(1, 2).flatten(2)

        return self.prefill.network(embedded, self.prefill.lengths[self.owners, None] + steps, attend)

    def _to_grid(self, x: Tensor) -> Tensor:
        """[lanes, A, B] to [contexts, kv_heads, copies, A, B], with zeros for the rows that have left."""
        inner = (self.kv_heads, *x.shape[1:])
        if self.slots is not None:
            x = x.new_zeros((self.contexts * self.copies, *inner)).index_copy_(0, self.slots, x.view(-1, *inner))
        return x.view(self.contexts, self.copies, *inner).transpose(1, 2)

    def _to_rows(self, x: Tensor) -> Tensor:
        x = x.transpose(1, 2)
        return x.flatten(0, 2) if self.slots is None else x.flatten(0, 1)[self.slots].flatten(0, 1)


class FusedFollowed:
    def __init__(self, network: Architecture, first_states: Tensor, states: Tensor) -> None:
        self.head = network.head
        self.states = torch.cat([first_states[:, None], states], dim=1)

    def row(self, index: int) -> tuple[Tensor, Tensor]:
        return self.states[index, 1:], self.head(self.states[index, :-1]).float()
