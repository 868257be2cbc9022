"""A frozen matrix product.

With few rows, a CPU spends much of `x @ W` rearranging W. oneDNN can do that once, at the price of a second copy of the
weights. Its operators are private to torch, so they are tried first, and the plain product stays for when they fail.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

_TYPICAL_ROWS = 64


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)


def _packed_product(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


@cache
def can_pack() -> bool:
    weight = torch.arange(32.0).view(4, 8)
    try:
        return torch.allclose(_packed_product(weight, _pack(weight), None), weight @ weight.T)
    except (AttributeError, RuntimeError, TypeError):
        return False


class FrozenLinear:
    """x @ weightᵀ + bias, for a weight of shape [out, in]."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.packed = weight.device.type == "cpu" and weight.dtype == torch.float32 and can_pack()
        self.weight = _pack(weight) if self.packed else weight
        self.bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        if self.packed:
            return _packed_product(x, self.weight, self.bias)
        return F.linear(x, self.weight, self.bias)
