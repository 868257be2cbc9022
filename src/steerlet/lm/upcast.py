"""fp32 arithmetic on bf16 weights, a few at a time, so that there is never an fp32 copy of a model."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

_COLUMNS_AT_ONCE = 256


def _upcast(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype == torch.bfloat16 else value
    return torch.float32 if value is torch.bfloat16 else value


def _product(x: Tensor, weight: Tensor) -> Tensor:
    result, buffer = x.new_empty(len(x), weight.shape[1]), x.new_empty(_COLUMNS_AT_ONCE, len(weight))
    for part, place in zip(weight.T.split(_COLUMNS_AT_ONCE), result.split(_COLUMNS_AT_ONCE, 1), strict=True):
        place.copy_(x @ buffer[: len(part)].copy_(part).T)
    return result


class Upcast(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.is_view or operator._schema.is_mutable or operator is torch.ops.aten.embedding.default:
            result = operator(*args, **(kwargs or {}))
            return _upcast(result) if operator is torch.ops.aten.embedding.default else result
        if operator is torch.ops.aten.mm.default:
            return _product(_upcast(args[0]), args[1])
        return operator(*tree_map(_upcast, args), **tree_map(_upcast, kwargs or {}))
