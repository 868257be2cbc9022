"""A frozen matrix product.

With few rows, a CPU spends much of `x @ W` rearranging W. oneDNN can do that once, at the price of a second copy of the
weights. Its operators are private to torch, so they are tried first, and the plain product stays for when they fail.
"""

from functools import cache, cached_property
from typing import Any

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
    """x @ weightᵀ + bias, for a weight of shape [out, in]. Gradients reach x alone."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.plain, self.bias = weight, bias
        is_packable = weight.device.type == "cpu" and weight.dtype == torch.float32 and can_pack()
        self.packed = _pack(weight) if is_packable else None

    @cached_property
    def transposed(self) -> "FrozenLinear":
        """A third copy of the weights, which only steering needs."""
        twin = FrozenLinear(self.plain.T)
        twin.transposed = self
        return twin

    def __call__(self, x: Tensor) -> Tensor:
        if self.packed is None:
            return F.linear(x, self.plain, self.bias)
        if x.requires_grad and torch.is_grad_enabled():
            return _PackedProduct.apply(x, self)
        return _packed_product(x, self.packed, self.bias)


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, linear: FrozenLinear) -> Tensor:
        ctx.linear = linear
        return linear(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.linear.transposed(gradients[0].contiguous()), None
