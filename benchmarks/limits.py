"""The least time that a workload's matrix products could take, given the machine's arithmetic and its memory."""

import time
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# Under inference mode, `linear` is not broken up into the others.
_PLAIN = ("linear", "mm", "bmm", "addmm", "baddbmm", "_mkl_linear", "_linear_pointwise")
_BYTES_OF_A_WEIGHT = {"linear_dynamic_fp16": 2, "_weight_int8pack_mm": 1}


def seconds_of(work: Callable[[], Any], device: str) -> tuple[float, Any]:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = work()
    wait()
    return time.perf_counter() - start, result


@cache
def _peak(dtype: torch.dtype, device: str) -> float:
    """Operations a second, in the best of several large square products."""
    size = 2048 if device == "cpu" else 8192
    a = torch.randint(8, (size, size), device=device).to(dtype)
    product = partial(torch.mm, a, a)
    return 2 * size**3 / min(seconds_of(product, device)[0] for _ in range(6))


@cache
def bandwidth(device: str) -> float:
    """Bytes a second, in the best of several reads of a matrix that no cache holds."""
    matrix = torch.ones(2**16, 2**12, device=device)
    return matrix.nbytes / min(seconds_of(lambda: matrix @ matrix[0], device)[0] for _ in range(6))


class Flops(TorchDispatchMode):
    """Counts the arithmetic of matrix products, and their weights' bytes. torch's counter knows no packed ones."""

    def __init__(self) -> None:
        super().__init__()
        self.products = Counter[tuple[torch.dtype, int, int]]()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = function.overloadpacket.__name__
        if name in _PLAIN or name in _BYTES_OF_A_WEIGHT:
            x = args[1] if name in ("addmm", "baddbmm") else args[0]  # Those two take their bias first.
            bytes_read = 0
            if "bmm" not in name:  # A batched product is attention's, which has no weights.
                bytes_read = x.shape[-1] * result.shape[-1] * _BYTES_OF_A_WEIGHT.get(name, x.element_size())
            self.products[x.dtype, 2 * result.numel() * x.shape[-1], bytes_read] += 1
        return result

    @property
    def total(self) -> int:
        return sum(flops * count for (_, flops, _), count in self.products.items())

    def least_seconds(self, device: str) -> tuple[float, float]:
        """In the products that arithmetic bounds, and in those that memory does."""
        bound = [0.0, 0.0]
        for (dtype, flops, read), count in self.products.items():
            times = (flops / _peak(dtype, device), read / bandwidth(device))
            bound[times[1] > times[0]] += count * max(times)
        return bound[0], bound[1]
