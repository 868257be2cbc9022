"""The tuned path: branches of a context attend to one copy of its keys and values.

A branch stores only its own tokens, in a cache that is allocated once. Attention is two products, one with the shared
keys and one with the branch's own, under one softmax. The first is a real matrix product, since all the branches'
queries meet the same keys.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from steerlet.lm.architectures import Architecture
from steerlet.lm.tokens import Ids


class TunedPrefill:
    def __init__(self, network: Architecture, contexts: list[Ids], device: torch.device) -> None:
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
        states = network(network.embedding(tokens), positions.expand_as(tokens), self._attend)
        self.state_sums = (states.float() * (positions < self.lengths[:, None])[..., None]).sum(1)
        self.last_state = states[torch.arange(len(contexts), device=device), self.lengths - 1]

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
    def __init__(self, prefill: TunedPrefill, copies: int, new_tokens: int) -> None:
        self.prefill = prefill
        self.copies = copies
        self.written = 0
        self.starts = prefill.lengths.repeat_interleave(copies)[:, None]
        self.state: Tensor | None = None
        contexts, kv_heads, _, size = prefill.keys[0].shape
        shape = (len(prefill.keys), contexts, kv_heads, copies, new_tokens, size)
        self.keys = prefill.keys[0].new_empty(shape)
        self.values = prefill.keys[0].new_empty(shape)

    def logits(self) -> Tensor:
        head = self.prefill.network.head
        if self.state is None:
            return head(self.prefill.last_state).float().repeat_interleave(self.copies, dim=0)
        return head(self.state).float()

    def step(self, tokens: Tensor) -> None:
        self.state = self.read(tokens[:, None])[:, 0]

    def read(self, tokens: Tensor) -> Tensor:
        """Append tokens [rows, T], and give their states [rows, T, width]."""
        count = tokens.shape[1]
        positions = self.starts + torch.arange(self.written, self.written + count, device=tokens.device)
        states = self.prefill.network(self.prefill.network.embedding(tokens), positions, self._attend)
        self.written += count
        return states

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        shared_keys, shared_values = self.prefill.keys[layer], self.prefill.values[layer]
        contexts, kv_heads, shared, size = shared_keys.shape
        rows, count = q.shape[:2]
        end = self.written + count

        def by_head(x: Tensor) -> Tensor:  # -> [contexts, kv_heads, copies, T · heads in a group, D]
            x = x.reshape(contexts, self.copies, count, kv_heads, -1, size)
            return x.permute(0, 3, 1, 2, 4, 5).flatten(3, 4)

        keys, values = self.keys[layer, ..., :end, :], self.values[layer, ..., :end, :]
        keys[..., self.written :, :] = by_head(k)
        values[..., self.written :, :] = by_head(v)
        q = by_head(q).contiguous() * scale

        on_shared = q.flatten(2, 3) @ shared_keys.mT
        if self.prefill.padding is not None:
            on_shared.masked_fill_(self.prefill.padding, -torch.inf)
        on_own = q @ keys.mT
        if count > 1:
            future = torch.ones(count, end, dtype=torch.bool, device=q.device).triu(self.written + 1)
            on_own.unflatten(3, (count, -1)).masked_fill_(future[:, None], -torch.inf)
        scores = torch.cat([on_shared.unflatten(2, (self.copies, -1)), on_own], dim=-1)
        weights = scores.softmax(-1, dtype=torch.float32).to(q.dtype)

        mixed = (weights[..., :shared].flatten(2, 3) @ shared_values).view_as(q) + weights[..., shared:] @ values
        return mixed.unflatten(3, (count, -1)).permute(0, 2, 3, 1, 4, 5).reshape(rows, count, -1)


class TunedFollowed:
    def __init__(self, network: Architecture, first_states: Tensor, states: Tensor) -> None:
        self.head = network.head
        self.states = torch.cat([first_states[:, None], states], dim=1)

    def row(self, index: int) -> tuple[Tensor, Tensor]:
        return self.states[index, 1:], self.head(self.states[index, :-1]).float()
