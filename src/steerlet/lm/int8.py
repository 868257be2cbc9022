"""Matrix products in 8-bit integers, on a CPU.

Weights are rounded for each output, and inputs for each row, so a sample still does not depend on its batch. A few of
an LM's input features dwarf the rest. So each is centred, and half of its spread is moved into the weights (as in
SmoothQuant, arXiv 2211.10438), by the statistics of the first input, which the builder supplies. Gradients stay fp32.
So do contexts: a text's first position has activations that 8 bits cannot hold, and all later ones attend to it.
"""

import torch
from torch import Tensor

from steerlet.lm.linear import FrozenLinear
from steerlet.lm.packed import packed

_TINY = 1e-8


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


def has_int8() -> bool:
    """Its operators are private to torch, and not in every build."""
    values = torch.arange(16 * 64, dtype=torch.float32).square().sin().view(16, 64)
    try:
        linear = Int8Linear(values)
        return torch.allclose(linear(values), linear(values), atol=1)  # The first call is in fp32.
    except (AttributeError, RuntimeError, TypeError):
        return False
