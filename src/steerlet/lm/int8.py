"""Matrix products in 8-bit integers, on a CPU.

Weights are rounded for each output, and inputs for each row. A few of an LM's input features dwarf the rest. So each is
centred, and half of its spread is moved into the weights (as in SmoothQuant, arXiv 2211.10438), by the statistics of
the first input, which the builder supplies. Gradients take no such product. Nor do contexts: a text's first position
has activations that 8 bits cannot hold, and all later ones attend to it.
"""

import torch
from torch import Tensor

from steerlet.lm.linear import FrozenLinear, side_by_side
from steerlet.lm.packed import packed

_TINY = 1e-8
_FEW_ROWS, _VECTOR = 6, 16


def _top_level() -> int:
    """Without VNNI, x86 adds pairs of products in 16 bits, which only 7-bit inputs cannot overflow."""
    return 255 if getattr(torch.cpu, "_is_vnni_supported", bool)() else 127


class Int8Linear(FrozenLinear):
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__(weight, bias)
        self.top = _top_level()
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


class QuickInt8Linear(Int8Linear):
    """For few rows, rounding the inputs would take longer than their product. So they stay in bf16."""

    is_joined = False

    def beside(self, other: FrozenLinear) -> FrozenLinear:
        both = QuickInt8Linear(*side_by_side([self, other]))
        both.is_joined = True
        return both

    def _fit(self, x: Tensor) -> None:
        super()._fit(x)
        weight = self.plain / self.gain
        self.has_common = bool(self.common.square().sum() > 0.05 * weight.square().sum(1).mean())
        weight -= self.common * self.has_common
        self.steps = (weight.abs().amax(1).clamp(min=_TINY) / 126).bfloat16()
        self.levels = weight.div_(self.steps[:, None]).round_().to(torch.int8).contiguous()
        # torch's kernel reads whole vectors.
        self.most = _FEW_ROWS * len(self.gain) * (len(self.gain) % _VECTOR == 0)

    def product(self, x: Tensor) -> Tensor:
        if self.rounded is None:
            exact = super().product(x)
            if self.is_joined:
                del self.plain
            return exact
        if x.numel() > self.most:
            return super().product(x)
        rows = torch.addcmul(self.shift, x, self.gain).flatten(0, -2)
        y = self.offset + torch._weight_int8pack_mm(rows.bfloat16(), self.levels, self.steps)
        return (y.add_(rows @ self.common[:, None]) if self.has_common else y).view(*x.shape[:-1], -1)


def has_int8() -> bool:
    """Its operators are private to torch, and not in every build."""
    values = torch.arange(16 * 64, dtype=torch.float32).square().sin().view(16, 64)
    try:
        linear = QuickInt8Linear(values)
        exact = linear(values)  # The first call is in fp32.
        return all(torch.allclose(linear(values[:rows]), exact[:rows], atol=1) for rows in (1, 16))
    except (AttributeError, RuntimeError, TypeError):
        return False
