"""fp32 arithmetic on bf16 weights, a few at a time, so that there is never an fp32 copy of a model."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

_COLUMNS_AT_ONCE = 256


def _upcast(value: Any) -> Any:
    """An operator's argument, with fp32 in the place of bf16, as a tensor or as a dtype."""
    if isinstance(value, Tensor) and value.dtype == torch.bfloat16:
        return value.float()
    if value is torch.bfloat16:
        return torch.float32
    return value


def _product(inputs: Tensor, weight: Tensor) -> Tensor:
    """[rows, inputs] in fp32 times a weight [inputs, outputs], of which a few columns at a time are upcast."""
    result = inputs.new_empty(len(inputs), weight.shape[1])
    buffer = inputs.new_empty(_COLUMNS_AT_ONCE, len(weight))
    weight_parts = weight.T.split(_COLUMNS_AT_ONCE)
    result_parts = result.split(_COLUMNS_AT_ONCE, 1)
    for weight_part, result_part in zip(weight_parts, result_parts, strict=True):
        in_fp32 = buffer[: len(weight_part)].copy_(weight_part)  # [columns, inputs]
        result_part.copy_(inputs @ in_fp32.T)
    return result


class Upcast(TorchDispatchMode):
    """Within this context, every operator that is given bf16 computes in fp32."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is torch.ops.aten.embedding.default:  # Only the rows that are looked up are copied.
            return _upcast(operator(*args, **kwargs))
        if operator.is_view or operator._schema.is_mutable:  # These must get the tensor itself.
            return operator(*args, **kwargs)
        if operator is torch.ops.aten.mm.default:
            return _product(_upcast(args[0]), args[1])
        return operator(*tree_map(_upcast, args), **tree_map(_upcast, kwargs))
