"""Products whose weights are rearranged once, for a CPU.

With few rows, most of `x @ W` goes on rearranging W. Doing that once costs a second copy of the weights. MKL's kernels
are the quicker on Intel's processors, and oneDNN's serve all others. Both are private to torch, so each is tried before
it is trusted, and the plain product stays for when they fail.

Reading the weights bounds a step of few rows. Most LMs are published in 16 bits, so FBGEMM holds those in half the
bytes with nothing lost, and still multiplies in fp32.
"""

from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from steerlet.lm.layers import Activation
from steerlet.lm.linear import FrozenLinear, needs_gradient, side_by_side

_TYPICAL_ROWS = 64
_ROWS_CHECKED = 1024
#: Relative errors: fp32's own, which the few bits that bf16's tiniest values lose stay under, and fp16's.
EXACT, ROUNDED = 2**-24, 2**-10


class HalfLinear(FrozenLinear):
    """Its weights are rounded to fp16, and packed when they are first used."""

    @cached_property
    def packed(self) -> Any:
        return torch.ops.quantized.linear_prepack_fp16(self.plain, self.bias)

    def beside(self, other: FrozenLinear) -> FrozenLinear | None:
        if not isinstance(other, HalfLinear):
            return None
        both = HalfLinear(*side_by_side([self, other]))
        _ = both.packed
        del both.plain
        return both

    def product(self, x: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16.default(x, self.packed)


class MklLinear(FrozenLinear):
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__(weight, bias)
        self.packed = torch.ops.mkl._mkl_reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)

    def product(self, x: Tensor) -> Tensor:
        # torch uses the packed weights only when told that they are for this many rows. They serve any number.
        return torch.ops.mkl._mkl_linear.default(x, self.packed, self.plain, self.bias, x.numel() // x.shape[-1])


class OneDnnLinear(FrozenLinear):
    """It applies an activation, or adds a residual, while the result is still in registers."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__(weight, bias)
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)

    def product(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")

    def then(self, activation: Activation, x: Tensor) -> Tensor:
        if activation.fused is None or needs_gradient(x):
            return super().then(activation, x)
        name, algorithm = activation.fused
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, name, [], algorithm)

    def onto(self, residual: Tensor, x: Tensor) -> Tensor:
        if needs_gradient(x):
            return super().onto(residual, x)
        return torch.ops.mkldnn._linear_pointwise.binary(x, residual, self.packed, self.bias, "add")


def works(kind: type[FrozenLinear]) -> bool:
    """Whether it gives what the plain product does, for fewer rows than it was packed for, and for more."""
    values = torch.arange(200 * 136, dtype=torch.float32, device="cpu").sin().view(200, 136).half().float()
    activations = [Activation(name, torch.nn.Identity()) for name in ("gelu_new", "silu")]

    def results(linear: FrozenLinear) -> Tensor:
        inputs = (values[:1], values[:10], values[:150])
        found = [linear.then(activation, x) for x in inputs for activation in activations]
        return torch.cat([*found, *(linear.onto(linear(x), x) for x in inputs)])

    try:
        with torch.autocast("cpu", enabled=False):
            found, expected = (results(one(values, values[:, 0] * 2)) for one in (kind, FrozenLinear))
    except (AttributeError, RuntimeError, TypeError):
        return False
    return torch.allclose(found, expected, atol=1e-2)


@cache
def quickest_kind() -> type[FrozenLinear]:
    """Chosen by the processor, not by timing: a resumed run must round as it did before."""
    about = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    is_intel = "intel" in about.get("cpu_name", "").lower()
    return next(filter(works, (MklLinear, OneDnnLinear) if is_intel else (OneDnnLinear,)), FrozenLinear)


@cache
def has_half() -> bool:
    return works(HalfLinear)


def rounding_to_half(weight: Tensor) -> float:
    """The largest relative error, over blocks of its rows. It is infinite where fp16 overflows."""
    errors = [(rows.half() - rows).norm() / rows.norm().clamp(min=1e-30) for rows in weight.split(_ROWS_CHECKED)]
    return float(torch.stack(errors).max())


def narrowest(weight: Tensor, bias: Tensor | None = None, error: float = EXACT) -> FrozenLinear:
    """In fp16, where that rounds it by no more than `error`."""
    is_narrow = weight.is_cpu and weight.dtype == torch.float32 and has_half() and rounding_to_half(weight) <= error
    return (HalfLinear if is_narrow else packed)(weight, bias)


def packed(weight: Tensor, bias: Tensor | None = None) -> FrozenLinear:
    is_packable = weight.device.type == "cpu" and weight.dtype == torch.float32
    return (quickest_kind() if is_packable else FrozenLinear)(weight, bias)
