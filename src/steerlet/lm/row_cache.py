"""A cache in which each row has its own copy of every key and value, so that steering can change them."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from steerlet.lm.tuned import TunedPrefill


@dataclass(frozen=True)
class Tap:
    """What one layer's attention made of the cache. Each starts with [rows, kv_heads, queries]."""

    queries: Tensor
    scores: Tensor
    weights: Tensor
    mixed: Tensor


@dataclass(frozen=True)
class Gradient:
    """A layer's gradient, as Σ over queries of `by_position` ⊗ `by_feature`: it is never formed, as it is cache-sized.

    Both start with [keys and values, rows, kv_heads, queries].
    """

    by_position: Tensor
    by_feature: Tensor

    def norm(self) -> Tensor:
        """For each row."""
        a, b = self.by_position.float(), self.by_feature.float()
        return ((a @ a.mT) * (b @ b.mT)).sum((0, 2, 3, 4)).clamp(min=0).sqrt()

    def descend(self, layer: Tensor, sizes: Tensor) -> None:
        scaled = self.by_position * sizes[:, None, None, None]
        for a, b in zip(scaled.unbind(3), self.by_feature.unbind(3), strict=True):
            layer.addcmul_(a[..., None], b[..., None, :], value=-1)


def gradients(loss: Tensor, taps: list[Tap], window: Tensor | None) -> list[Gradient]:
    """∂loss/∂K = ∂loss/∂scores ⊗ q, and ∂loss/∂V = weights ⊗ ∂loss/∂mixed. `window` [rows, positions] scales them."""
    found = torch.autograd.grad(loss, [part for tap in taps for part in (tap.scores, tap.mixed)])
    factor = 1 if window is None else window[:, None, None]
    return [
        Gradient(torch.stack([of_scores, tap.weights]) * factor, torch.stack([tap.queries, of_mixed]))
        for tap, of_scores, of_mixed in zip(taps, found[::2], found[1::2], strict=True)
    ]


class RowCache:
    """It starts with all of each context but its last token. A row's positions begin at 0; padding is on the right."""

    def __init__(self, prefill: TunedPrefill, copies: int, new_tokens: int) -> None:
        self.network = prefill.network
        self.lengths = prefill.lengths.repeat_interleave(copies) - 1
        self.longest = prefill.keys[0].shape[2] - 1
        # For each layer, [keys and values, rows, kv_heads, positions, D]
        self.layers = [
            torch.nn.functional.pad(torch.stack(pair).repeat_interleave(copies, dim=1), (0, 0, 0, new_tokens))
            for pair in zip(prefill.keys, prefill.values, strict=True)
        ]

    def clone(self) -> "RowCache":
        twin = copy.copy(self)
        twin.layers = [layer.clone() for layer in self.layers]
        return twin

    def select(self, rows: Tensor) -> None:
        self.layers, self.lengths = [layer[:, rows] for layer in self.layers], self.lengths[rows]

    def filled(self) -> list[Tensor]:
        """Views of each layer, up to the longest row."""
        return [layer[..., : self.longest, :] for layer in self.layers]

    def run(
        self, embedded: Tensor, taps: list[Tap] | None = None, in_sequence: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        """States [rows, T, width] for embeddings that follow each row, and their keys and values. Nothing is stored.

        The T embeddings are alternatives for the next position, or with `in_sequence` follow one another. `taps` is
        filled for `gradients`.
        """
        layers, device = self.filled(), embedded.device
        rows, count = embedded.shape[:2]
        steps = torch.arange(count, device=device)
        unseen_own = steps > steps[:, None] if in_sequence else steps != steps[:, None]
        unseen_past = torch.arange(self.longest, device=device) >= self.lengths[:, None]
        unseen = torch.cat([unseen_past[:, None].expand(-1, count, -1), unseen_own.expand(rows, -1, -1)], dim=-1)
        fresh = []

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            keys, values = layers[layer]
            k, v = k.transpose(1, 2), v.transpose(1, 2)
            fresh.append(torch.stack([k, v]).detach())
            q = (q * scale).unflatten(2, (k.shape[1], -1)).transpose(1, 2).flatten(2, 3)  # [rows, kv, T · group, D]
            with_past = q @ keys.mT
            if taps == []:  # Gradients start here. The later layers' scores depend on these.
                with_past.requires_grad_()
            scores = torch.cat([with_past, q @ k.mT], dim=-1).unflatten(2, (count, -1))
            weights = scores.masked_fill(unseen[:, None, :, None], -torch.inf).softmax(-1, dtype=torch.float32)
            on_past, on_own = weights.to(q.dtype).flatten(2, 3).split([self.longest, count], dim=-1)
            mixed = on_past @ values
            if taps is not None:
                taps.append(Tap(q.detach(), with_past, on_past.detach(), mixed))
            return (mixed + on_own @ v).unflatten(2, (count, -1)).transpose(1, 2).flatten(2)

        positions = self.lengths[:, None] + steps * in_sequence
        return self.network(embedded, positions, attend), fresh

    def append(self, fresh: list[Tensor]) -> None:
        """Store the keys and values that `run` gave for one position."""
        rows = torch.arange(len(self.lengths), device=self.lengths.device)
        for layer, pair in zip(self.layers, fresh, strict=True):
            layer.permute(1, 3, 0, 2, 4)[rows, self.lengths] = pair[..., 0, :].transpose(0, 1)
        self.lengths = self.lengths + 1
        self.longest += 1
