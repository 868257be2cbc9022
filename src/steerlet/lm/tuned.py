"""The tuned path: branches of a context attend to one copy of its keys and values.

A branch stores only its own tokens, in a cache that is allocated once. Attention is two products, one with the shared
keys and one with the branch's own, under one softmax. The first is a real matrix product, since all the branches'
queries meet the same keys.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from steerlet.lm.architectures import Architecture
from steerlet.lm.paths import shifted
from steerlet.lm.tokens import Ids


class TunedPrefill:
    def __init__(self, network: Architecture, contexts: list[Ids], device: torch.device, added: Tensor | None) -> None:
        self.network = network
        longest = max(map(len, contexts))
        self.lengths = torch.tensor([len(context) for context in contexts], device=device)
        # Padding goes on the right, where causal attention never looks, so the prefill needs no mask.
        tokens = torch.tensor([context + [0] * (longest - len(context)) for context in contexts], device=device)
        positions = torch.arange(longest, device=device)
        is_ragged = min(map(len, contexts)) < longest
        self.padding = (positions >= self.lengths[:, None])[:, None, None] if is_ragged else None
        self.keys: list[Tensor] = []  # For each layer, [contexts, kv_heads, longest, D]
        self.values: list[Tensor] = []
        embedded = shifted(network.embedding(tokens), added)
        states = network(embedded, positions.expand_as(tokens), self._attend)
        self.state_sums = (states.float() * (positions < self.lengths[:, None])[..., None]).sum(1)
        last = (torch.arange(len(contexts), device=device), self.lengths - 1)
        self.last_state, self.last_embedded = states[last], embedded[last]

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        q, k, v = (part.transpose(1, 2).contiguous() for part in (q, k, v))
        self.keys.append(k)
        self.values.append(v)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(2)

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
        # [layers, keys and values, rows, kv_heads, positions, D]
        self.cache = prefill.keys[0].new_empty((len(prefill.keys), 2, contexts * copies, kv_heads, new_tokens, size))

    def logits(self) -> Tensor:
        head = self.prefill.network.head
        return head(self.prefill.last_state).float()[self.owners] if self.state is None else head(self.state).float()

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.state = self.read(tokens[:, None], None if added is None else added[:, None])[:, 0]

    def select(self, rows: Tensor) -> None:
        for part in self.cache[..., : self.written, :].flatten(0, 1):
            part[: len(rows)] = part[rows]
        self.cache, self.owners = self.cache[:, :, : len(rows)], self.owners[rows]
        ranks = torch.arange(len(rows), device=rows.device) - torch.searchsorted(self.owners, self.owners)
        self.copies = int(ranks.max()) + 1
        is_full = len(rows) == self.copies * len(self.prefill.lengths)
        self.slots = None if is_full else self.owners * self.copies + ranks

    def read(self, tokens: Tensor, added: Tensor | None = None) -> Tensor:
        """Append tokens [rows, T], and give their states [rows, T, width]."""
        network, count = self.prefill.network, tokens.shape[1]
        steps = torch.arange(self.written, self.written + count, device=tokens.device)
        positions = self.prefill.lengths[self.owners, None] + steps
        states = network(shifted(network.embedding(tokens), added), positions, self._attend)
        self.written += count
        return states

    def _with_shared(self, x: Tensor, shared: Tensor) -> Tensor:
        """x [rows, kv_heads, queries, A] times each row's context's matrix of shared [contexts, kv_heads, A, B]."""
        if self.slots is not None:
            x = x.new_zeros((len(shared) * self.copies, *x.shape[1:])).index_copy_(0, self.slots, x)
        product = x.unflatten(0, (-1, self.copies)).transpose(1, 2).flatten(2, 3) @ shared
        product = product.unflatten(2, (self.copies, -1)).transpose(1, 2).flatten(0, 1)
        return product if self.slots is None else product[self.slots]

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        shared_keys, shared_values = self.prefill.keys[layer], self.prefill.values[layer]
        _, kv_heads, shared, _ = shared_keys.shape
        count = q.shape[1]
        end = self.written + count
        keys, values = self.cache[layer, ..., :end, :]
        keys[..., self.written :, :] = k.transpose(1, 2)
        values[..., self.written :, :] = v.transpose(1, 2)
        q = (q * scale).unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3)  # [rows, kv_heads, T · group, D]

        on_shared = self._with_shared(q, shared_keys.mT)
        if self.prefill.padding is not None:
            on_shared.masked_fill_(self.prefill.padding[self.owners], -torch.inf)
        on_own = q @ keys.mT
        if count > 1:
            future = torch.ones(count, end, dtype=torch.bool, device=q.device).triu(self.written + 1)
            on_own.unflatten(2, (count, -1)).masked_fill_(future[:, None], -torch.inf)
        weights = torch.cat([on_shared, on_own], dim=-1).softmax(-1, dtype=torch.float32).to(q.dtype)

        mixed = self._with_shared(weights[..., :shared], shared_values) + weights[..., shared:] @ values
        return mixed.unflatten(2, (count, -1)).transpose(1, 2).flatten(2)


class TunedFollowed:
    def __init__(self, network: Architecture, first_states: Tensor, states: Tensor) -> None:
        self.head = network.head
        self.states = torch.cat([first_states[:, None], states], dim=1)

    def row(self, index: int) -> tuple[Tensor, Tensor]:
        return self.states[index, 1:], self.head(self.states[index, :-1]).float()
