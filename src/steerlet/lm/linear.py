"""A frozen matrix product.

With few rows, a CPU spends much of `x @ W` rearranging W. oneDNN can do that once, at the price of a second copy of the
weights, and it can apply an activation or add a residual while the result is still in registers. Its operators are
private to torch, so they are tried first, and the plain product stays for when they fail.
"""

from functools import cache, cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from steerlet.lm.layers import Activation

_TYPICAL_ROWS = 64


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)


@cache
def can_pack() -> bool:
    weight = torch.arange(32.0).view(4, 8)
    product, expected = torch.ops.mkldnn, weight @ weight.T
    try:
        plain = product._linear_pointwise(weight, _pack(weight), None, "none", [], "")
        added = product._linear_pointwise.binary(weight, expected, _pack(weight), None, "add")
    except (AttributeError, RuntimeError, TypeError):
        return False
    return torch.allclose(plain, expected) and torch.allclose(added, 2 * expected)


def _needs_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


class FrozenLinear:
    """x @ weightᵀ + bias, for a weight of shape [out, in]. Gradients reach x alone."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, packs: bool = True) -> None:
        self.plain, self.bias, self.packs = weight, bias, packs
        is_packable = packs and weight.device.type == "cpu" and weight.dtype == torch.float32 and can_pack()
        self.packed = _pack(weight) if is_packable else None

    @cached_property
    def transposed(self) -> "FrozenLinear":
        """A third copy of the weights, which only steering needs."""
        twin = FrozenLinear(self.plain.T, packs=self.packs)
        twin.transposed = self
        return twin

    def product(self, x: Tensor) -> Tensor:
        if self.packed is None:
            return F.linear(x, self.plain, self.bias)
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")

    def __call__(self, x: Tensor) -> Tensor:
        return _Product.apply(x, self) if _needs_gradient(x) else self.product(x)

    def then(self, activation: Activation, x: Tensor) -> Tensor:
        if self.packed is None or activation.fused is None or _needs_gradient(x):
            return activation(self(x))
        name, algorithm = activation.fused
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, name, [], algorithm)

    def onto(self, residual: Tensor, x: Tensor) -> Tensor:
        if self.packed is None or _needs_gradient(x):
            return residual + self(x)
        return torch.ops.mkldnn._linear_pointwise.binary(x, residual, self.packed, self.bias, "add")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, linear: FrozenLinear) -> Tensor:
        ctx.linear = linear
        return linear.product(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.linear.transposed(gradients[0].contiguous()), None
