"""Other products for a frozen LM's linear layers. The family's forward pass calls them as it would its own.

On a CPU, most of `x @ W` for a few rows goes on rearranging W. Packing does that once, for a second copy of the
weights. Most LMs are published in 16 bits, so FBGEMM can hold that copy in half the bytes with nothing lost, and still
multiply in fp32. These operators are private to torch, so each is tried before it is trusted.
"""

import math
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from steerlet.models.devices import cpu_capabilities, multiplies_in_bf16

Product = Callable[[Tensor], Tensor]
_PLAIN_RMS_NORMS = {f"{name}RMSNorm" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3", "Phi3", "Granite")}
_TYPICAL_ROWS = 64  # Of an input. MKL and oneDNN choose their layout by it.
# Rows of a weight that are cast at once, so that there is never a whole copy in another dtype
_ROWS_CHECKED_AT_ONCE = 1024
_ROWS_UPCAST_AT_ONCE = 8192
#: For a weight with fewer entries, setting up a packed product takes longer than the plain one.
_LEAST_PACKED = 2**16
_FP32_ERROR = 2**-24
_INT8_ALIGNMENT = 16  # The int8 kernel takes only inputs whose width is a multiple of it.
_MOST_INT8_ROWS = 8  # For more, casting the weights to fp32 is quicker than that kernel.
_HIGHEST_INT8_LEVEL = 127


def fbgemm(weight: Tensor, bias: Tensor | None) -> Product:
    """A product in fp32, with the weights packed in fp16."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    product = torch.ops.quantized.linear_dynamic_fp16.default._op  # Its wrapper searches the arguments at each call.
    return lambda x: product(x, packed)


def mkl(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
    # torch uses the packed weights only when told that they are for this many rows. They serve any number.
    return lambda x: torch.ops.mkl._mkl_linear.default(x, packed, weight, bias, x.numel() // x.shape[-1])


def onednn(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
    return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


@cache
def works(pack: Callable[[Tensor, Tensor], Product]) -> bool:
    """Whether a way to pack gives the plain product, for fewer rows than it packs for, and for more."""
    weight = torch.arange(200 * 136, dtype=torch.float32, device="cpu").sin().view(200, 136).half().float()
    bias = weight[:, 0] * 2
    try:
        product = pack(weight, bias)
        for rows in (1, 10, 150):
            inputs = weight[:rows]
            if not torch.allclose(product(inputs), F.linear(inputs, weight, bias), atol=1e-2):
                return False
    except (AttributeError, RuntimeError, TypeError):
        return False
    return True


def _is_exact_in_fp16(weight: Tensor) -> bool:
    """Whether fp16 holds it to within fp32's own error, which the bits that bf16's tiniest values lose stay under."""
    for rows in weight.split(_ROWS_CHECKED_AT_ONCE):
        error = (rows.half() - rows).norm()
        if not error <= _FP32_ERROR * rows.norm():  # So written that a NaN fails too
            return False
    return True


def _is_packed_in_bf16(weight: Tensor) -> bool:
    """oneDNN packs bf16 only on a processor that multiplies in it."""
    return weight.is_cpu and weight.dtype == torch.bfloat16 and multiplies_in_bf16(weight.device) and works(onednn)


def _quickest(weight: Tensor, bias: Tensor | None) -> Product:
    """The quickest product. It is chosen by the processor, not by timing: a resumed run must round as it did before."""
    if weight.is_cpu and weight.numel() < _LEAST_PACKED:
        return partial(F.linear, weight=weight.clone(), bias=bias)  # A copy, as a packed weight is
    if weight.is_cpu and weight.dtype == torch.float32:
        if _is_exact_in_fp16(weight) and works(fbgemm):
            return fbgemm(weight, bias)
        is_intel = "intel" in cpu_capabilities().get("cpu_name", "").lower()
        if is_intel and works(mkl):
            return mkl(weight, bias)
        if works(onednn):
            return onednn(weight, bias)
    if _is_packed_in_bf16(weight):
        return onednn(weight, bias)
    return lambda x: F.linear(x, weight, bias)


class _WithGradient(torch.autograd.Function):
    """A packed product that autograd can follow to its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, linear: "FrozenLinear") -> Tensor:
        ctx.linear = linear
        return linear.product(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        of_output = gradients[0].to(ctx.linear.weight.dtype).contiguous()
        return ctx.linear.transposed(of_output), None


class FrozenLinear:
    """x @ weightᵀ + bias, packed when it is first used. Gradients reach x alone, through a third copy."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight = weight
        self.bias = bias

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    @cached_property
    def product(self) -> Product:
        return _quickest(self.weight, self.bias)

    @cached_property
    def transposed(self) -> Product:
        return _quickest(self.weight.T, None)

    def __call__(self, x: Tensor) -> Tensor:
        if not x.numel() or torch.compiler.is_compiling():
            return F.linear(x, self.weight, self.bias)
        return _WithGradient.apply(x, self) if x.requires_grad else self.product(x)


class Fp32Output(FrozenLinear):
    """An output layer in 16 bits whose sums are not rounded. GPT-2's logits lie near −100, where bf16 steps by 0.5."""

    @cached_property
    def _packed(self) -> list[Product]:
        return [_quickest(rows.float(), None) for rows in self.weight.split(_ROWS_UPCAST_AT_ONCE)]

    def product(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if x.is_cuda:
            logits = torch.mm(x.flatten(0, -2), self.weight.T, out_dtype=torch.float32).unflatten(0, x.shape[:-1])
        elif not x.numel():
            logits = F.linear(x, self.weight).float()
        elif torch.compiler.is_compiling():
            logits = F.linear(x.float(), self.weight.float())
        else:
            logits = torch.cat([part(x.float()) for part in self._packed], -1)
        return logits if self.bias is None else logits + self.bias

    def __call__(self, x: Tensor) -> Tensor:
        return _WithGradient.apply(x, self) if x.requires_grad else self.product(x)


class FrozenRMSNorm:
    """An RMS norm in four operators, for a CPU. There `torch.rms_norm` is twice as many, a tenth of a small step.

    weight · x / √(mean(x²) + ε) = (√width · weight) · x / hypot(‖x‖, √(width · ε))
    """

    def __init__(self, weight: Tensor, eps: float) -> None:
        width = len(weight)
        self.scaled_weight = weight * math.sqrt(width)
        self.least_length = weight.new_tensor(math.sqrt(width * eps))

    def __call__(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot(self.least_length)
        return (x / length).mul_(self.scaled_weight)


class Int8Linear(nn.Module):
    """A linear map whose weights are in 8 bits, with a scale for each output. Inputs are not rounded."""

    levels: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("scales", weight.abs().amax(1).clamp(min=1e-12) / _HIGHEST_INT8_LEVEL)
        self.register_buffer("levels", (weight / self.scales[:, None]).round().to(torch.int8).contiguous())
        self.bias = bias
        self.out_features, self.in_features = weight.shape

    @property
    def weight(self) -> Tensor:
        return self.levels * self.scales[:, None]

    def forward(self, x: Tensor) -> Tensor:
        has_few_rows = 0 < x.numel() <= _MOST_INT8_ROWS * x.shape[-1]
        if has_few_rows and not x.requires_grad:
            output = torch._weight_int8pack_mm(x.flatten(0, -2).contiguous(), self.levels, self.scales)
        else:
            output = F.linear(x, self.levels.float()) * self.scales
        output = output.view(*x.shape[:-1], len(self.scales))
        return output if self.bias is None else output + self.bias


def _weight_of(module: Any) -> Tensor | None:
    """The weight [out, in] of exactly a plain layer. An adapter's or a quantised one's is not all that it computes."""
    if "forward" in vars(module):  # `device_map` has replaced it.
        return None
    if type(module) is nn.Linear:
        return module.weight
    if type(module) is Conv1D:
        return module.weight.T
    return None


def fuse_elementwise(model: Any) -> Any:
    """Put one function in place of GPT-2's GELU and of Llama's norm, which are each written as eight passes."""
    for module in model.modules():
        if "forward" in vars(module):
            continue
        kind = type(module).__name__
        if kind == "NewGELUActivation":
            module.forward = partial(F.gelu, approximate="tanh")
        elif kind in _PLAIN_RMS_NORMS and not module.weight.requires_grad:
            module.forward = partial(
                torch.rms_norm, normalized_shape=module.weight.shape, weight=module.weight, eps=module.variance_epsilon
            )
    return model


def _is_fused_norm(module: nn.Module) -> bool:
    """Whether `fuse_elementwise` has given it `torch.rms_norm`."""
    return getattr(vars(module).get("forward"), "func", None) is torch.rms_norm


def pack(model: Any) -> None:
    """Give a model's plain linear layers and norms these functions. Its weights must not change until `unpack`."""
    head = model.get_output_embeddings()
    for module in model.modules():
        if _is_fused_norm(module) and module.weight.is_cpu and module.weight.dtype == torch.float32:
            module.forward = FrozenRMSNorm(module.weight, module.variance_epsilon)
        weight = _weight_of(module)
        if weight is None:
            continue
        if module is head and weight.dtype != torch.float32:
            module.forward = Fp32Output(weight, module.bias)
        elif weight.is_cpu and (weight.dtype == torch.float32 or _is_packed_in_bf16(weight)):
            module.forward = FrozenLinear(weight, module.bias)


def unpack(model: Any) -> Any:
    """Give back its own `forward` to each module whose replacement holds weights."""
    for module in model.modules():
        replacement = vars(module).get("forward")
        if isinstance(replacement, FrozenLinear | FrozenRMSNorm) or _is_fused_norm(module):
            del module.forward
    return model


def quantise(model: Any) -> Any:
    """Put its linear layers in int8, in place. The output layer stays, as it is most often the embeddings too."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if child is model.get_output_embeddings():
                continue
            weight = _weight_of(child)
            if weight is not None and weight.shape[1] % _INT8_ALIGNMENT == 0:
                setattr(parent, name, Int8Linear(weight, child.bias))
    return model
