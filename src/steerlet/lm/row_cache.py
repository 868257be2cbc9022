"""The fused back end's `SteerableCache`, whose gradient is taken by hand.

Rows are padded on the left, so all of them write their next token into one slot. Rows and key-value heads share one
axis, called lanes here, which makes each half of attention a single batched product.
"""

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from steerlet.lm.back_ends import shifted
from steerlet.lm.layers import Tape, as_mask, lanes_of

if TYPE_CHECKING:
    from steerlet.lm.fused import FusedPrefill


@dataclass(frozen=True)
class Trace:
    """What a pass leaves for its gradient: the network's tape, and each layer's queries and attention weights."""

    tape: Tape
    queries: list[Tensor]
    weights: list[Tensor]


@dataclass(frozen=True)
class Gradient:
    """The cache's gradient, as Σ over queries of `by_slot` ⊗ `by_feature`: it is never formed, as it is cache-sized.

    ∂loss/∂K = ∂loss/∂scores ⊗ q, and ∂loss/∂V = weights ⊗ ∂loss/∂mixed. Both factors start with [layers, keys and
    values, rows, kv_heads, queries], and the first covers only `slots`.
    """

    by_slot: Tensor
    by_feature: Tensor
    slots: slice

    def norms(self) -> Tensor:
        a, b = self.by_slot.float(), self.by_feature.float()
        products = [x.square().sum(-1, keepdim=True) if x.shape[-2] == 1 else x @ x.mT for x in (a, b)]
        return (products[0] * products[1]).sum((1, 3, 4, 5)).clamp(min=0).sqrt()


class RowCache:
    def __init__(self, prefill: "FusedPrefill", copies: int, new_tokens: int) -> None:
        self.network, self.later_network = prefill.network.for_contexts, prefill.network
        self.kv_heads = prefill.keys[0].shape[1]
        self.lengths = prefill.lengths.repeat_interleave(copies) - 1
        self.end, self.most_padding = prefill.longest - 1, prefill.longest - prefill.shortest
        slots = torch.arange(self.end + new_tokens + 1, device=self.lengths.device)
        self.slot = slots[self.end, None].clone()
        positions = slots - (prefill.longest - prefill.lengths)[:, None]
        sources = positions.clamp(0, self.end)[None, :, None, :, None]
        # For each layer, [keys and values, lanes, slots, D]. What a slot holds before it is written is masked.
        self.layers = [
            torch.stack(pair).take_along_dim(sources, dim=3).repeat_interleave(copies, dim=1).flatten(1, 2)
            for pair in zip(prefill.keys, prefill.values, strict=True)
        ]
        unseen = ((positions < 0) | (slots > self.end)).repeat_interleave(copies * self.kv_heads, dim=0)[:, None]
        self.mask = as_mask(unseen, self.layers[0])
        self.embedded = prefill.last_embedded.repeat_interleave(copies, dim=0)[:, None]
        self.earlier_states = (prefill.state_sums - prefill.last_state).repeat_interleave(copies, dim=0)

    def feed(self, tokens: Tensor, added: Tensor | None) -> None:
        self.embedded = shifted(self.network.embedding(tokens), added)[:, None]

    def clone(self) -> "RowCache":
        twin = copy.copy(self)
        twin.layers, twin.mask = [layer.clone() for layer in self.layers], self.mask.clone()
        return twin

    def select(self, rows: Tensor) -> None:
        lanes = lanes_of(rows, self.kv_heads)
        self.layers = [layer[:, lanes] for layer in self.layers]
        self.mask, self.lengths = self.mask[lanes], self.lengths[rows]

    def commit(self) -> None:
        self.end, self.slot, self.lengths = self.end + 1, self.slot + 1, self.lengths + 1
        self.mask.index_fill_(2, self.slot, 0)
        self.network = self.later_network

    def _span(self) -> int | None:
        return None if self.network.is_compiled else self.end + 1

    def read(self, beside: "RowCache | None" = None, traces: bool = False) -> tuple[Tensor, Tensor, Trace]:
        """Both caches are read in one pass over the weights."""
        caches = [self] if beside is None else [self, beside]
        states, tape, queries, weights = self.network.step(_read)(caches, self.embedded, self._span(), traces)
        tape = tape if beside is None else [saved[: len(self.embedded)] for saved in tape]
        return states, self.later_network.head(states[:, 0]).float(), Trace(tape, queries, weights)

    def gradient(self, of_logits: Tensor, trace: Trace, slots: slice, factors: Tensor | None) -> Gradient:
        of_states = self.later_network.head.transposed(of_logits.to(self.mask.dtype))[:, None]
        if self.network.is_compiled:
            self.network.transposes()
        found = self.network.step(_back)(self, of_states, trace.tape, trace.queries, trace.weights, self._span())
        by_slot, by_feature = (part.unflatten(2, (-1, self.kv_heads)) for part in found)
        by_slot = by_slot[..., slots]
        return Gradient(by_slot if factors is None else by_slot * factors[:, None, None], by_feature, slots)

    def descend(self, gradient: Gradient, sizes: Tensor) -> None:
        by_slot = (gradient.by_slot * sizes[:, None, :, None, None, None]).flatten(2, 3)[..., None]
        by_feature = gradient.by_feature.flatten(2, 3)[..., None, :]
        for query in range(by_slot.shape[3]):
            for layer, a, b in zip(self.layers, by_slot[:, :, :, query], by_feature[:, :, :, query], strict=True):
                layer[:, :, gradient.slots].addcmul_(a, b, value=-1)

    def approach(self, other: "RowCache", shares: Tensor) -> None:
        shares = shares[:, None].expand(-1, self.kv_heads).reshape(-1, 1, 1).to(self.mask.dtype)
        for own, target in zip(self.layers, other.layers, strict=True):
            own[:, :, : self.end].lerp_(target[:, :, : self.end], shares)

    def tried(self, tokens: Tensor) -> Tensor:
        return self._look_ahead(self.network.embedding(tokens), in_sequence=False)

    def followed(self, embedded: Tensor) -> Tensor:
        return self._look_ahead(embedded, in_sequence=True)

    def _look_ahead(self, embedded: Tensor, in_sequence: bool) -> Tensor:
        count, steps = embedded.shape[1], torch.arange(embedded.shape[1], device=embedded.device)
        unseen = (steps > steps[:, None] if in_sequence else steps != steps[:, None])[:, None]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            keys, values = self.layers[layer][:, :, : self.end]
            k, v = (part.transpose(1, 2).flatten(0, 1) for part in (k, v))
            q = (q * scale).unflatten(2, (self.kv_heads, -1)).transpose(1, 2).reshape(len(k), -1, k.shape[-1])
            on_own = (q @ k.mT).unflatten(1, (count, -1)).masked_fill(unseen, -torch.inf).flatten(1, 2)
            weights = torch.cat([q @ keys.mT + self.mask[..., : self.end], on_own], dim=-1).softmax(-1)
            mixed = weights[..., : self.end] @ values + weights[..., self.end :] @ v
            return mixed.view(len(embedded), self.kv_heads, count, -1).transpose(1, 2).flatten(2)

        return self.network(embedded, self.lengths[:, None] + steps * in_sequence, attend)


def _read(
    caches: list[RowCache], embedded: Tensor, span: int | None, traces: bool
) -> tuple[Tensor, Tape, list[Tensor], list[Tensor]]:
    own, rows = caches[0], len(embedded)
    tape: Tape = []
    mask, queries, weights = own.mask[..., :span], [], []

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        lanes = (len(caches), len(mask), -1, q.shape[-1])
        q, fresh, mixed = q.reshape(lanes), torch.stack([k, v]).view(2, *lanes), []
        for place, cache in enumerate(caches):
            pair = cache.layers[layer].index_copy_(2, own.slot, fresh[:, place])
            shares = torch.baddbmm(mask, q[place], pair[0, :, :span].mT, alpha=scale).softmax(-1)
            mixed.append(shares.bmm(pair[1, :, :span]))
            if traces and not place:
                queries.append(q[0])
                weights.append(shares)
        return (torch.cat(mixed) if len(caches) > 1 else mixed[0]).view(len(caches) * rows, 1, -1)

    positions = own.lengths.repeat(len(caches))[:, None]
    states = own.network(embedded.repeat(len(caches), 1, 1), positions, attend, tape if traces else None)
    return states, tape, queries, weights


def _back(
    cache: RowCache, of_states: Tensor, tape: Tape, queries: list[Tensor], weights: list[Tensor], span: int | None
) -> tuple[Tensor, Tensor]:
    by_slot, by_feature = [], []

    def attend(layer: int, gradient: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
        pair, q, shares = cache.layers[layer], queries[layer], weights[layer]
        of_mixed = gradient.view_as(q)
        of_shares = of_mixed.bmm(pair[1, :, :span].mT)
        of_scores = torch._softmax_backward_data(of_shares, shares, -1, shares.dtype).mul_(scale)
        by_slot.append(torch.stack([of_scores, shares]))
        by_feature.append(torch.stack([q, of_mixed]))
        heads = (len(gradient), 1, -1, q.shape[-1])
        own = (by_slot[-1].index_select(3, cache.slot) * by_feature[-1]).sum(2).view(2, *heads)
        return of_scores.bmm(pair[0, :, :span]).view(heads), own[0], own[1]

    cache.network.back(of_states, attend, list(tape))
    return torch.stack(by_slot[::-1]), torch.stack(by_feature[::-1])
