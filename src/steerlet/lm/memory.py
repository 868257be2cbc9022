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

Item = TypeVar("Item")
Result = TypeVar("Result")
_SHARE_OF_FREE_MEMORY = 0.8
_LOGITS_HELD = 6  # The LM's, a copy for the guides, and the sampler's sorted values and sums
_FP32_BYTES = 4
_SHRINKAGE = 0.75  # After running out, a batch may take this share of the estimate that was too much.
_ALWAYS_FITS = 2**26  # Bytes, below which the device is not asked


def free_bytes(device: torch.device) -> float:
    """What can still be allocated on a device, with what torch holds there unused."""
    if device.type == "cuda":
        held = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + held
    return psutil.virtual_memory().available


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def size_in(config: Any, name: str) -> int:
    """A size from a model's config, or the usual one."""
    config = config.get_text_config()
    size = getattr(config, name, None)
    if isinstance(size, int):
        return size
    heads = getattr(config, "num_attention_heads", None) or 1
    width = getattr(config, "hidden_size", None) or 1
    usual = {"intermediate_size": 4 * width, "head_dim": width // heads, "num_key_value_heads": heads}
    return usual.get(name, 1)


@dataclass
class Footprint:
    """What a batch takes beside the LM's weights, in bytes.

    Attributes:
        cached_per_token: A token's keys and values, in all layers.
        working_per_token: What one layer holds for a token while it reads a context.
        most: The most that a batch may take. It falls each time that the device runs out.
    """

    cached_per_token: int
    working_per_token: int
    logits_per_row: int
    most: float = math.inf

    @classmethod
    def of(cls, config: Any, bytes_per_value: int) -> "Footprint":
        layers = size_in(config, "num_hidden_layers")
        key_width = size_in(config, "num_key_value_heads") * size_in(config, "head_dim")
        cached = 2 * layers * key_width * bytes_per_value

        width = size_in(config, "hidden_size")
        in_a_norm = 2 * _FP32_BYTES * width
        in_attention_and_mlp = bytes_per_value * (7 * width + 3 * size_in(config, "intermediate_size"))

        logits = _LOGITS_HELD * _FP32_BYTES * size_in(config, "vocab_size")
        return cls(cached, in_a_norm + in_attention_and_mlp, logits)

    def of_batch(self, contexts: int, longest: int, copies: int = 0, new_tokens: int = 0) -> int:
        """The bytes of a batch. The cache counts twice, since it is copied when finished rows leave."""
        rows = contexts * copies
        read = contexts * longest
        cached = 2 * (read + rows * new_tokens) * self.cached_per_token
        return cached + read * self.working_per_token + rows * self.logits_per_row

    def fits(self, count: int, device: torch.device) -> bool:
        """Whether a batch of so many bytes may be tried."""
        if count > self.most:
            return False
        return count < _ALWAYS_FITS or count <= _SHARE_OF_FREE_MEMORY * free_bytes(device)

    def in_parts(
        self,
        items: Sequence[Item],
        device: torch.device,
        cost: Callable[[Sequence[Item]], int],
        work: Callable[[Sequence[Item]], list[Result]],
    ) -> list[Result]:
        """`work` on all the items if their `cost` in bytes fits, or else on each half in turn."""
        if len(items) == 1:
            return work(items)
        count = cost(items)
        if self.fits(count, device):
            try:
                return work(items)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if self.most == math.inf:
                notice(f"The {device.type} ran out of memory, so batches are now smaller. The samples stay the same.")
            self.most = min(self.most, _SHRINKAGE * count)
        middle = (len(items) + 1) // 2
        first = self.in_parts(items[:middle], device, cost, work)
        second = self.in_parts(items[middle:], device, cost, work)
        return [*first, *second]
