"""One text alone on the fused back end, as a chat asks for it. With nothing to share, attention is a single kernel."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from steerlet.lm.back_ends import shifted

if TYPE_CHECKING:
    from steerlet.lm.fused import FusedPrefill


class OneRow:
    def __init__(self, prefill: "FusedPrefill", new_tokens: int) -> None:
        self.network, self.state, self.length = prefill.network, prefill.last_state, prefill.longest
        self.positions = torch.arange(self.length + new_tokens, device=self.state.device)
        # The keys and the values, each as [layers, 1, kv_heads, positions, D]
        self.cache = [F.pad(torch.stack(part), (0, 0, 0, new_tokens)) for part in (prefill.keys, prefill.values)]

    def logits(self) -> Tensor:
        return self.network.head(self.state).float()

    def hidden(self) -> Tensor:
        return self.state

    def select(self, rows: Tensor) -> None:
        pass

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        embedded = shifted(self.network.embedding(tokens), added)[:, None]
        self.state = self.network.step(OneRow._state)(self, embedded)[:, 0]
        self.length += 1

    def _state(self, embedded: Tensor) -> Tensor:
        """Even a view takes microseconds, so those of all layers are made at once."""
        keys, values = (part[..., : self.length + 1, :].unbind() for part in self.cache)
        new_key, new_value = (part[:, :, None, :, self.length].unbind() for part in self.cache)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
            new_key[layer].copy_(k)
            new_value[layer].copy_(v)
            # The heads that share keys stand where a text's positions would.
            q = q.view(1, k.shape[2], -1, k.shape[3])
            return F.scaled_dot_product_attention(q, keys[layer], values[layer], scale=scale).reshape(1, 1, -1)

        return self.network(embedded, self.positions[None, self.length, None], attend)
