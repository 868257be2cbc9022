"""Matrix products in 8-bit integers, on a CPU.

Weights are rounded for each output, and inputs for each row. A few of an LM's input features dwarf the rest. So each is
centred, and half of its spread is moved into the weights (as in SmoothQuant, arXiv 2211.10438), by the statistics of
the first input, which the builder supplies. Gradients take no such product. Nor do contexts: a text's first position
has activations that 8 bits cannot hold, and all later ones attend to it.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from steerlet.lm.linear import FrozenLinear, side_by_side
from steerlet.lm.packed import ROUNDED, HalfLinear, narrowest, packed

_TINY = 1e-8
_MOST_COLUMNS, _VECTOR = 192, 16  # Sums for this many outputs stay in registers.


def _has_vnni() -> bool:
    """Without it, x86 adds pairs of products in 16 bits, which is slower, and overflows unless inputs have 7 bits."""
    return bool(getattr(torch.cpu, "_is_vnni_supported", bool)())


class Int8Linear(FrozenLinear):
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__(weight, bias)
        self.top = 255 if _has_vnni() else 127
        self.rounded: Tensor | None = None

    def _backward_of(self, weight: Tensor) -> FrozenLinear:
        return packed(weight)

    def _fit(self, x: Tensor) -> None:
        x = x.flatten(0, -2)
        spread = x.std(0)
        self.gain = (self.plain.std(0).clamp(min=_TINY) / (spread + 0.1 * spread.mean() + _TINY)).sqrt()
        self.shift, weight = -x.mean(0) * self.gain, self.plain / self.gain
        self.offset = torch.nn.functional.linear(x.mean(0), self.plain, self.bias)
        # A part that all outputs share, as an output layer's do, is kept out of the rounding.
        self.common = weight.mean(0)
        weight -= self.common
        self.scales = weight.abs().amax(1).clamp(min=_TINY) / 127
        levels = weight.div_(self.scales[:, None]).round_()
        self.sums, self.zeros = levels.sum(1) * self.scales, torch.zeros(len(weight), dtype=torch.long)
        self.rounded = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8).contiguous(), None)

    def product(self, x: Tensor) -> Tensor:
        if self.rounded is None:
            self._fit(x)
            return super().product(x)
        x = torch.addcmul(self.shift, x, self.gain)
        common, low = x @ self.common[:, None], x.amin(-1, keepdim=True)
        step = (x.sub_(low).amax(-1, keepdim=True) / self.top).clamp_(min=_TINY)
        levels, weight = x.div_(step).round_().to(torch.uint8), (self.rounded, self.scales, self.zeros, None)
        y = torch.ops.onednn.qlinear_pointwise(levels, 1.0, 0, *weight, 1.0, 0, torch.float32, "none", [], "")
        return torch.addcmul(common, y, step, out=y).addcmul_(low, self.sums).add_(self.offset)


class _WeightedRows:
    """One row's product as Σᵢ xᵢ · Wᵀ[i], by FBGEMM's kernel for 8-bit embedding bags.

    A bag is a block of outputs. Each input's weights have a scale of their own in it, and inputs are not rounded.
    """

    def __init__(self, weight: Tensor) -> None:
        self.outputs, inputs = weight.shape
        self.bags = 2 * math.ceil(self.outputs / _MOST_COLUMNS / 2)  # Threads share them out.
        columns = _VECTOR * math.ceil(self.outputs / self.bags / _VECTOR)
        blocks = F.pad(weight.T, (0, self.bags * columns - self.outputs), "replicate").unflatten(1, (-1, columns))
        self.table = torch.ops.quantized.embedding_bag_byte_prepack(blocks.transpose(0, 1).flatten(0, 1).contiguous())
        self.rows = torch.arange(len(self.table), dtype=torch.int32)
        self.starts = torch.arange(0, len(self.table) + 1, inputs, dtype=torch.int32)

    def __call__(self, x: Tensor) -> Tensor:
        weights = x.expand(self.bags, *x.shape).flatten()
        bags = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default
        y = bags(self.table, self.rows, self.starts, False, 0, False, weights, None, True).view(*x.shape[:-1], -1)
        return y if y.shape[-1] == self.outputs else y[..., : self.outputs]


class QuickInt8Linear(Int8Linear):
    """The quickest kernel for each number of rows. For a few, no 8-bit one beats fp16, which reads contexts too."""

    is_joined = False

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__(weight, bias)
        self.wide, self.inputs = narrowest(weight, bias, ROUNDED), weight.shape[1]
        self.few_rows = 12 if _has_vnni() else 48

    def beside(self, other: FrozenLinear) -> FrozenLinear | None:
        if not isinstance(self.wide, HalfLinear):
            return None
        both = QuickInt8Linear(*side_by_side([self, other]))
        both.is_joined = True
        return both

    def product(self, x: Tensor) -> Tensor:
        if self.rounded is None:
            self._fit(x)
            self.one_row, near = _WeightedRows(self.plain), self.wide.product(x)
            if self.is_joined and isinstance(self.wide, HalfLinear):
                del self.plain, self.wide.plain
            return near
        if x.numel() == self.inputs:
            return self.one_row(x) if self.bias is None else self.one_row(x).add_(self.bias)
        return self.wide.product(x) if x.numel() <= self.few_rows * self.inputs else super().product(x)


def widened(linear: FrozenLinear) -> FrozenLinear:
    """What reads contexts in its place."""
    return linear.wide if isinstance(linear, QuickInt8Linear) else FrozenLinear(linear.plain, linear.bias)


def has_int8() -> bool:
    """Its operators are private to torch, and not in every build."""
    values = torch.arange(16 * 64, dtype=torch.float32).square().sin().view(16, 64)
    try:
        linear = QuickInt8Linear(values)
        exact = linear(values)  # The first call fits it.
        return all(torch.allclose(linear(values[:rows]), exact[:rows], atol=1) for rows in (1, 16))
    except (AttributeError, RuntimeError, TypeError):
        return False
