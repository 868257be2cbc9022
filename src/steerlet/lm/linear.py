"""A frozen matrix product."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from steerlet.lm.layers import Activation


def needs_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


class FrozenLinear:
    """x @ weightᵀ + bias, for a weight of shape [out, in]. Gradients reach x alone."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.plain, self.bias = weight, bias

    def _backward_of(self, weight: Tensor) -> "FrozenLinear":
        return type(self)(weight)

    @cached_property
    def transposed(self) -> "FrozenLinear":
        """Only steering needs it. Where weights are packed, it is a third copy of them."""
        twin = self._backward_of(self.plain.T)
        twin.transposed = self
        return twin

    def beside(self, other: "FrozenLinear") -> "FrozenLinear | None":
        """Both products as one, where that takes no more memory than the two."""
        return None

    def product(self, x: Tensor) -> Tensor:
        return F.linear(x, self.plain, self.bias)

    def __call__(self, x: Tensor) -> Tensor:
        return _Product.apply(x, self) if needs_gradient(x) else self.product(x)

    def then(self, activation: Activation, x: Tensor) -> Tensor:
        return activation(self(x))

    def onto(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual + self(x)


def side_by_side(parts: Sequence[FrozenLinear]) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of one product that gives all of theirs."""
    biases = [part.bias for part in parts if part.bias is not None]
    return torch.cat([part.plain for part in parts]), torch.cat(biases) if biases else None


class Stacked(FrozenLinear):
    """Several products of one input, side by side, with no joined copy of their weights."""

    def __init__(self, parts: list[FrozenLinear]) -> None:
        self.parts = parts

    @cached_property
    def transposed(self) -> FrozenLinear:
        return FrozenLinear(torch.cat([part.plain for part in self.parts]).T)

    def product(self, x: Tensor) -> Tensor:
        return torch.cat([part.product(x) for part in self.parts], dim=-1)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, linear: FrozenLinear) -> Tensor:
        ctx.linear = linear
        return linear.product(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.linear.transposed(gradients[0].contiguous()), None
