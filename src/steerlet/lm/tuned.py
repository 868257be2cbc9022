"""The tuned path: branches of a context attend to one copy of its keys and values.

A branch stores only its own tokens, in a cache that is allocated once. Attention is two products, one with the shared
keys and one with the branch's own, under one softmax. The first is a real matrix product, since all the branches'
queries meet the same keys.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from steerlet.lm.architectures import Architecture
from steerlet.lm.paths import shifted
from steerlet.lm.tokens import Ids


def _room(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """NumPy asks Linux for huge pages, which spares most of the page faults of filling a new cache."""
    is_plain = like.device.type == "cpu" and like.dtype == torch.float32
    return torch.from_numpy(np.zeros(shape, np.float32)) if is_plain else like.new_zeros(shape)


class TunedPrefill:
    """Only attention sees padding. The matrix products are given the real tokens, end to end."""

    def __init__(self, network: Architecture, contexts: list[Ids], device: torch.device, added: Tensor | None) -> None:
        self.network = network
        lengths = torch.tensor([len(context) for context in contexts])
        self.shortest, self.longest = int(lengths.min()), int(lengths.max())
        # Padding goes on the right, where causal attention never looks, so the prefill needs no mask.
        is_real = torch.arange(self.longest) < lengths[:, None]
        self.lengths, self.real = lengths.to(device), is_real.flatten().nonzero()[:, 0].to(device)
        self.padding = (~is_real)[:, None, None].to(device) if self.shortest < self.longest else None
        self.keys: list[Tensor] = []  # For each layer, [contexts, kv_heads, longest, D]
        self.values: list[Tensor] = []
        tokens = torch.tensor([[token for context in contexts for token in context]], device=device)
        embedded = shifted(network.embedding(tokens), None if added is None else self._packed(added))
        states = network.for_contexts(embedded, self.real[None] % self.longest, self._attend)
        self.state_sums = self._padded(states).float().sum(1)
        last = self.lengths.cumsum(0) - 1
        self.last_state, self.last_embedded = states[0, last], embedded[0, last]

    def _packed(self, x: Tensor) -> Tensor:
        return (x.flatten(0, 1) if self.padding is None else x.flatten(0, 1)[self.real])[None]

    def _padded(self, x: Tensor) -> Tensor:
        if self.padding is not None:
            x = x.new_zeros((1, len(self.lengths) * self.longest, *x.shape[2:])).index_copy_(1, self.real, x)
        return x[0].unflatten(0, (-1, self.longest))

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        q, k, v = (self._padded(part).transpose(1, 2).contiguous() for part in (q, k, v))
        self.keys.append(k)
        self.values.append(v)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        return self._packed(mixed.transpose(1, 2).flatten(2))

    def branch(self, copies: int, new_tokens: int) -> "TunedBranches":
        return TunedBranches(self, copies, new_tokens)

    def mean_states(self) -> Tensor:
        return self.state_sums / self.lengths[:, None]

    def follow(self, continuations: Tensor) -> "TunedFollowed":
        _, copies, length = continuations.shape
        states = self.branch(copies, length).read(continuations.flatten(0, 1))
        return TunedFollowed(self.network, self.last_state.repeat_interleave(copies, dim=0), states)


class TunedBranches:
    """Queries meet the shared keys in a grid of [contexts, copies]. Once rows have left, `slots` are their places."""

    def __init__(self, prefill: TunedPrefill, copies: int, new_tokens: int) -> None:
        self.prefill, self.copies = prefill, copies
        contexts, kv_heads, _, size = prefill.keys[0].shape
        self.owners = torch.arange(contexts, device=prefill.lengths.device).repeat_interleave(copies)
        self.slots: Tensor | None = None
        self.written = 0
        self.state: Tensor | None = None
        # For each layer, the keys and the values [rows, kv_heads, positions, D]
        shape = (contexts * copies, kv_heads, new_tokens, size)
        self.cache = [[_room(keys, shape), _room(keys, shape)] for keys in prefill.keys]

    def logits(self) -> Tensor:
        head = self.prefill.network.head
        return head(self.prefill.last_state).float()[self.owners] if self.state is None else head(self.state).float()

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.state = self.read(tokens[:, None], None if added is None else added[:, None])[:, 0]

    def select(self, rows: Tensor) -> None:
        for part in (part[:, :, : self.written] for pair in self.cache for part in pair):
            part[: len(rows)] = part[rows]
        self.cache, self.owners = [[part[: len(rows)] for part in pair] for pair in self.cache], self.owners[rows]
        ranks = torch.arange(len(rows), device=rows.device) - torch.searchsorted(self.owners, self.owners)
        self.copies = int(ranks.max()) + 1
        is_full = len(rows) == self.copies * len(self.prefill.lengths)
        self.slots = None if is_full else self.owners * self.copies + ranks

    def read(self, tokens: Tensor, added: Tensor | None = None) -> Tensor:
        """Append tokens [rows, T], and give their states [rows, T, width]."""
        network, count = self.prefill.network, tokens.shape[1]
        steps = torch.arange(self.written, self.written + count, device=tokens.device)
        self.written += count
        embedded = shifted(network.embedding(tokens), added)
        if network.is_compiled and count == 1:
            return network.step(TunedBranches._states)(self, embedded, steps, None)
        return self._states(embedded, steps, self.written)

    def _states(self, embedded: Tensor, steps: Tensor, span: int | None) -> Tensor:
        """Attention reads the first `span` of each row's own positions, or with None all of them."""
        prefill, future = self.prefill, None
        if span is None or len(steps) > 1:
            future = (torch.arange(span or self.cache[0][0].shape[2], device=steps.device) > steps[:, None])[:, None]
        padding = None if prefill.padding is None else prefill.padding[self.owners]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            keys, values = (
                part.index_copy_(2, steps, new.transpose(1, 2))[:, :, :span]
                for part, new in zip(self.cache[layer], (k, v), strict=True)
            )
            count, kv_heads = k.shape[1:3]
            q = (q * scale).unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3)  # [rows, kv_heads, T · group, D]
            on_shared, on_own = self._with_shared(q, prefill.keys[layer].mT), q @ keys.mT
            if padding is not None:
                on_shared = on_shared.masked_fill(padding, -torch.inf)
            if future is not None:
                on_own = on_own.unflatten(2, (count, -1)).masked_fill(future, -torch.inf).flatten(2, 3)
            weights, shared = torch.cat([on_shared, on_own], dim=-1).softmax(-1), on_shared.shape[-1]
            mixed = self._with_shared(weights[..., :shared], prefill.values[layer]) + weights[..., shared:] @ values
            return mixed.unflatten(2, (count, -1)).transpose(1, 2).flatten(2)

        return prefill.network(embedded, prefill.lengths[self.owners, None] + steps, attend)

    def _with_shared(self, x: Tensor, shared: Tensor) -> Tensor:
        """x [rows, kv_heads, queries, A] times each row's context's matrix of shared [contexts, kv_heads, A, B]."""
        if self.slots is not None:
            x = x.new_zeros((len(shared) * self.copies, *x.shape[1:])).index_copy_(0, self.slots, x)
        product = x.unflatten(0, (-1, self.copies)).transpose(1, 2).flatten(2, 3) @ shared
        product = product.unflatten(2, (self.copies, -1)).transpose(1, 2).flatten(0, 1)
        return product if self.slots is None else product[self.slots]


class TunedFollowed:
    def __init__(self, network: Architecture, first_states: Tensor, states: Tensor) -> None:
        self.head = network.head
        self.states = torch.cat([first_states[:, None], states], dim=1)

    def row(self, index: int) -> tuple[Tensor, Tensor]:
        return self.states[index, 1:], self.head(self.states[index, :-1]).float()
