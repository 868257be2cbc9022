"""A cache in which each row has its own copy of every key and value, so that steering can change them."""

import copy

import torch
from torch import Tensor

from steerlet.lm.tuned import TunedPrefill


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
        self, embedded: Tensor, past: list[Tensor] | None = None, in_sequence: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        """States [rows, T, width] for embeddings that follow each row, and their keys and values. Nothing is stored.

        The T embeddings are alternatives for the next position, or with `in_sequence` follow one another. `past` stands
        in for `filled()`, so that gradients can be taken with respect to it.
        """
        layers, device = past or self.filled(), embedded.device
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
            q = (
                (q * scale).unflatten(2, (k.shape[1], -1)).transpose(1, 2).flatten(2, 3)
            )  # [rows, kv_heads, T · group, D]
            scores = torch.cat([q @ keys.mT, q @ k.mT], dim=-1).unflatten(2, (count, -1))
            weights = scores.masked_fill(unseen[:, None, :, None], -torch.inf).softmax(-1, dtype=torch.float32)
            on_past, on_own = weights.to(q.dtype).flatten(2, 3).split([self.longest, count], dim=-1)
            return (on_past @ values + on_own @ v).unflatten(2, (count, -1)).transpose(1, 2).flatten(2)

        positions = self.lengths[:, None] + steps * in_sequence
        return self.network(embedded, positions, attend), fresh

    def append(self, fresh: list[Tensor]) -> None:
        """Store the keys and values that `run` gave for one position."""
        rows = torch.arange(len(self.lengths), device=self.lengths.device)
        for layer, pair in zip(self.layers, fresh, strict=True):
            layer.permute(1, 3, 0, 2, 4)[rows, self.lengths] = pair[..., 0, :].transpose(0, 1)
        self.lengths = self.lengths + 1
        self.longest += 1
