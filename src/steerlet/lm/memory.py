"""Batches that fit: by an estimate from the LM's shape first, and by halving where that was too low.

Draws are keyed by what is drawn, so the parts of a batch give the samples that the whole would have.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
import torch

from steerlet.console import notice

A = TypeVar("A")
B = TypeVar("B")
_SHARE_OF_FREE_MEMORY = 0.8
_LOGITS_HELD = 6  # The LM's, a copy for the guides, and the sampler's sorted values and sums
_ALWAYS_FITS = 2**26  # Bytes, below which the device is not asked


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        held = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + held
    return psutil.virtual_memory().available


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def size_in(config: Any, name: str) -> int:
    """A size from a model's config, or the usual one."""
    config = config.get_text_config()
    heads, width = (getattr(config, x, None) or 1 for x in ("num_attention_heads", "hidden_size"))
    usual = {"intermediate_size": 4 * width, "head_dim": width // heads, "num_key_value_heads": heads}
    return found if isinstance(found := getattr(config, name, None), int) else usual.get(name, 1)


@dataclass
class Footprint:
    """What a batch takes beside the LM's weights, in bytes. `most` falls each time that the device runs out."""

    cached_per_token: int
    working_per_token: int
    logits_per_row: int
    most: float = math.inf

    @classmethod
    def of(cls, config: Any, bytes_per_value: int) -> "Footprint":
        layers, heads, size, width, inner, vocabulary = (
            size_in(config, name)
            for name in (
                *("num_hidden_layers", "num_key_value_heads", "head_dim"),
                *("hidden_size", "intermediate_size", "vocab_size"),
            )
        )
        working = 2 * 4 * width + bytes_per_value * (7 * width + 3 * inner)
        return cls(2 * layers * heads * size * bytes_per_value, working, _LOGITS_HELD * 4 * vocabulary)

    def of_batch(self, contexts: int, longest: int, copies: int = 0, new_tokens: int = 0) -> int:
        """The cache counts twice, since it is copied when finished rows leave."""
        rows, read = contexts * copies, contexts * longest
        cached = (2 * read + 2 * rows * new_tokens) * self.cached_per_token
        return cached + read * self.working_per_token + rows * self.logits_per_row

    def fits(self, count: int, device: torch.device) -> bool:
        return count <= self.most and (count < _ALWAYS_FITS or count <= _SHARE_OF_FREE_MEMORY * free_bytes(device))

    def in_parts(
        self,
        items: Sequence[A],
        device: torch.device,
        cost: Callable[[Sequence[A]], int],
        work: Callable[[Sequence[A]], list[B]],
    ) -> list[B]:
        """`work` on all the items, or else on each half in turn."""
        if len(items) == 1:
            return work(items)
        if self.fits(count := cost(items), device):
            try:
                return work(items)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if self.most == math.inf:
                notice(f"The {device.type} ran out of memory, so batches are now smaller. The samples stay the same.")
            self.most = min(self.most, 0.75 * count)
        halves = items[: (len(items) + 1) // 2], items[(len(items) + 1) // 2 :]
        return [found for half in halves for found in self.in_parts(half, device, cost, work)]
