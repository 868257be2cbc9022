"""The small layers of the fused back end, each with its derivative.

A forward pass that is given a tape pushes what the derivative needs, and `back` pops it. Every tensor on a tape starts
with the rows, so the way back can be taken for some of them alone, which autograd cannot do.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Tape = list[Tensor]

_ROOT = math.sqrt(8 / math.pi)


def as_mask(unseen: Tensor, like: Tensor) -> Tensor:
    """What to add to attention's scores."""
    return torch.zeros_like(unseen, dtype=like.dtype).masked_fill_(unseen, -torch.inf)


def lanes_of(rows: Tensor, kv_heads: int) -> Tensor:
    return (rows[:, None] * kv_heads + torch.arange(kv_heads, device=rows.device)).flatten()


def _gelu(x: Tensor) -> Tensor:
    """The tanh form, as x · σ(√(8/π) · (x + 0.044715 x³)). On a CPU that takes half the time of torch's kernel."""
    if x.requires_grad or not x.is_cpu or x.dtype != torch.float32:
        return F.gelu(x, approximate="tanh")
    return torch.addcmul(x.new_full((), _ROOT), x, x, value=0.044715 * _ROOT).mul_(x).sigmoid_().mul_(x)


_GELU = (_gelu, partial(torch.ops.aten.gelu_backward, approximate="tanh"))
# By the name in a config: the function, its derivative, and oneDNN's name for it.
_KNOWN: dict[str, tuple[Any, ...]] = {
    "gelu_new": (*_GELU, ("gelu", "tanh")),
    "gelu_pytorch_tanh": (*_GELU, ("gelu", "tanh")),
    "silu": (F.silu, torch.ops.aten.silu_backward, ("swish", "")),
}


class Activation:
    def __init__(self, name: str, stock: Callable[[Tensor], Tensor]) -> None:
        self.function, self.derivative, self.fused = _KNOWN.get(name, (stock, None, None))

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x)

    def back(self, gradient: Tensor, x: Tensor) -> Tensor:
        if self.derivative:
            return self.derivative(gradient, x)
        with torch.inference_mode(False):  # Inside it, torch 2.11 gives zeros.
            return torch.func.vjp(self.function, x.clone())[1](gradient.clone())[0]


class LayerNorm:
    def __init__(self, stock: Any) -> None:
        self.shape, self.weight, self.bias, self.eps = stock.normalized_shape, stock.weight, stock.bias, stock.eps

    def __call__(self, x: Tensor, tape: Tape | None) -> Tensor:
        normed, mean, scale = torch.native_layer_norm(x, self.shape, self.weight, self.bias, self.eps)
        if tape is not None:
            tape += (scale, mean, x)
        return normed

    def back(self, gradient: Tensor, tape: Tape) -> Tensor:
        x, mean, scale = tape.pop(), tape.pop(), tape.pop()
        known = (self.shape, mean, scale, self.weight, self.bias)
        return torch.ops.aten.native_layer_norm_backward(gradient, x, *known, [True, False, False])[0]


class RmsNorm:
    def __init__(self, weight: Tensor, eps: float) -> None:
        self.weight, self.eps = weight, eps
        root = weight.shape[-1] ** 0.5
        self.gain, self.floor = self.weight * root, self.weight.new_full((), self.eps**0.5 * root)

    def __call__(self, x: Tensor, tape: Tape | None) -> Tensor:
        if tape is None and x.dtype == torch.float32:  # The same, in half as many kernels
            return x * self.gain / torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot(self.floor)
        wide = x.float()
        scale = (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        unit = wide * scale
        if tape is not None:
            tape += (scale, unit)
        return self.weight * unit.to(x.dtype)

    def back(self, gradient: Tensor, tape: Tape) -> Tensor:
        unit, scale, of_unit = tape.pop(), tape.pop(), (gradient * self.weight).float()
        return (scale * of_unit.addcmul(unit, (of_unit * unit).mean(-1, keepdim=True), value=-1)).to(gradient.dtype)
