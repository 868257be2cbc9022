"""Other products for a frozen LM's linear layers. The family's forward pass calls them as it would its own.

On a CPU, most of `x @ W` for a few rows goes on rearranging W. Packing does that once, for a second copy of the
weights. Most LMs are published in 16 bits, so FBGEMM can hold that copy in half the bytes with nothing lost, and still
multiply in fp32. These operators are private to torch, so each is tried before it is trusted.
"""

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
_TYPICAL_ROWS, _ROWS_AT_ONCE, _INT8_ALIGNMENT, _MOST_INT8_ROWS = 64, 1024, 16, 8


def fbgemm(weight: Tensor, bias: Tensor | None) -> Product:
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
    """Whether it gives the plain product, for fewer rows than it packs for, and for more."""
    x = torch.arange(200 * 136, dtype=torch.float32, device="cpu").sin().view(200, 136).half().float()
    try:
        product = pack(x, x[:, 0] * 2)
        return all(torch.allclose(product(x[:n]), F.linear(x[:n], x, x[:, 0] * 2), atol=1e-2) for n in (1, 10, 150))
    except (AttributeError, RuntimeError, TypeError):
        return False


def _is_exact_in_fp16(weight: Tensor) -> bool:
    """To within fp32's own error, which the few bits that bf16's tiniest values lose stay under."""
    return all((rows.half() - rows).norm() <= 2**-24 * rows.norm() for rows in weight.split(_ROWS_AT_ONCE))


def _is_packed_in_bf16(weight: Tensor) -> bool:
    """oneDNN packs bf16 only on a processor that multiplies in it."""
    return weight.is_cpu and weight.dtype == torch.bfloat16 and multiplies_in_bf16(weight.device) and works(onednn)


def _quickest(weight: Tensor, bias: Tensor | None) -> Product:
    """Chosen by the processor, not by timing: a resumed run must round as it did before."""
    if weight.is_cpu and weight.dtype == torch.float32:
        is_intel = "intel" in cpu_capabilities().get("cpu_name", "").lower()
        for pack in filter(works, [fbgemm] * _is_exact_in_fp16(weight) + [mkl] * is_intel + [onednn]):
            return pack(weight, bias)
    if _is_packed_in_bf16(weight):
        return onednn(weight, bias)
    return lambda x: F.linear(x, weight, bias)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, linear: "FrozenLinear") -> Tensor:
        ctx.linear = linear
        return linear.product(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.linear.transposed(gradients[0].to(ctx.linear.weight.dtype).contiguous()), None


class FrozenLinear:
    """x @ weightᵀ + bias, packed when it is first used. Gradients reach x alone, through a third copy."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight, self.bias = weight, bias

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
        return [_quickest(rows.float(), None) for rows in self.weight.split(8 * _ROWS_AT_ONCE)]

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


class Int8Linear(nn.Module):
    """Weights in 8 bits, with a scale for each output. Inputs are not rounded."""

    levels: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("scales", weight.abs().amax(1).clamp(min=1e-12) / 127)
        self.register_buffer("levels", (weight / self.scales[:, None]).round().to(torch.int8).contiguous())
        self.bias = bias
        self.out_features, self.in_features = weight.shape

    @property
    def weight(self) -> Tensor:
        return self.levels * self.scales[:, None]

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad or not 0 < x.numel() <= _MOST_INT8_ROWS * x.shape[-1]:
            y = F.linear(x, self.levels.float()) * self.scales
        else:
            y = torch._weight_int8pack_mm(x.flatten(0, -2).contiguous(), self.levels, self.scales)
        y = y.view(*x.shape[:-1], len(self.scales))
        return y if self.bias is None else y + self.bias


def _weight_of(module: Any) -> Tensor | None:
    """[out, in], of exactly a plain layer. An adapter's or a quantised one's `weight` is not all that it computes."""
    if "forward" in vars(module):  # `device_map` has replaced it.
        return None
    return module.weight if type(module) is nn.Linear else module.weight.T if type(module) is Conv1D else None


def fuse_activations(model: Any) -> Any:
    """GPT-2's GELU and Llama's norm are each one function of torch's, written as eight passes over memory."""
    for module in (x for x in model.modules() if "forward" not in vars(x)):
        if type(module).__name__ == "NewGELUActivation":
            module.forward = partial(F.gelu, approximate="tanh")
        if type(module).__name__ in _PLAIN_RMS_NORMS and not module.weight.requires_grad:
            shape, eps = module.weight.shape, module.variance_epsilon
            module.forward = partial(torch.rms_norm, normalized_shape=shape, weight=module.weight, eps=eps)
    return model


def pack(model: Any) -> None:
    """Its weights must not change until `unpack`."""
    head = model.get_output_embeddings()
    for module in model.modules():
        weight = _weight_of(module)
        if weight is None:
            continue
        if module is head and weight.dtype != torch.float32:
            module.forward = Fp32Output(weight, module.bias)
        elif weight.is_cpu and (weight.dtype == torch.float32 or _is_packed_in_bf16(weight)):
            module.forward = FrozenLinear(weight, module.bias)


def unpack(model: Any) -> Any:
    for module in model.modules():
        if isinstance(own := vars(module).get("forward"), FrozenLinear) or getattr(own, "func", None) is torch.rms_norm:
            del module.forward
    return model


def quantise(model: Any) -> Any:
    """In place. The output layer stays, as it is most often the table of embeddings too."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            weight = None if child is model.get_output_embeddings() else _weight_of(child)
            if weight is not None and weight.shape[1] % _INT8_ALIGNMENT == 0:
                setattr(parent, name, Int8Linear(weight, child.bias))
    return model
