"""Products whose weights are rearranged once, for a CPU.

With few rows, most of `x @ W` goes on rearranging W. Doing that once costs a second copy of the weights. MKL's kernels
are the quicker on Intel's processors, and oneDNN's serve all others. Both are private to torch, so each is tried before
it is trusted, and the plain product stays for when they fail.
"""

from functools import cache

import torch
from torch import Tensor

from steerlet.lm.layers import Activation
from steerlet.lm.linear import FrozenLinear, needs_gradient

_TYPICAL_ROWS = 64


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
    values = torch.arange(200 * 136, dtype=torch.float32, device="cpu").sin().view(200, 136)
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


def packed(weight: Tensor, bias: Tensor | None = None) -> FrozenLinear:
    is_packable = weight.device.type == "cpu" and weight.dtype == torch.float32
    return (quickest_kind() if is_packable else FrozenLinear)(weight, bias)
