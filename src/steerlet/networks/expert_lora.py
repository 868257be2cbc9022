"""LoRA on the fused weights of a mixture of experts, and on its routers.

Such a weight belongs to no linear map, so there is no output to add a change to. Its module is given W + ΔW while it
runs, which costs a second copy of the weight. A new run therefore leaves experts alone. A run whose checkpoint holds
these factors goes on training them.

Their layout is PEFT's, so that an export is a PEFT folder.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steerlet.lm.low_rank import Changes, Factors

# The gate and the up projection of each expert, in one tensor. It takes a rank for each of the two.
_GATE_AND_UP = ".gate_up_proj"
_DOWN_PROJECTION = ".down_proj"
_ROUTER = ".gate.weight"


def fused_weights(model: nn.Module) -> list[str]:
    """The names of the experts' and the routers' weights. They are sorted, since factors are stored by number."""
    names = []
    for name, _ in model.named_parameters():
        if not name.endswith((_GATE_AND_UP, _DOWN_PROJECTION, _ROUTER)):
            continue
        module_name = name.rpartition(".")[0]
        if not isinstance(model.get_submodule(module_name), nn.Linear):  # Some routers are plain linear maps.
            names.append(name)
    return sorted(names)


def peft_module_name(weight_name: str) -> str:
    """Where PEFT keeps a fused weight's factors. It wraps a module once for each weight, the first one innermost."""
    module_name = weight_name.rpartition(".")[0]
    if weight_name.endswith(_GATE_AND_UP):
        return f"{module_name}.base_layer"
    return module_name


def rank_on(weight_name: str, rank: int) -> int:
    """The rank of each expert's change to that weight, in an adapter whose linear maps have `rank`."""
    if weight_name.endswith(_GATE_AND_UP):
        return 2 * rank
    return rank


def _by_expert(weight: Tensor) -> Tensor:
    """A view of the weight as [experts, outputs, inputs]. A router counts as one expert."""
    if weight.ndim == 2:
        return weight[None]
    return weight


class ExpertLora(nn.Module):
    """ΔW = scale · up · downᵀ for each expert and router of `model`, on which it puts its hooks.

    Its factors are all zeros, and cannot learn, until stored ones are loaded.

    Attributes:
        downs: [inputs, experts * rank] for each weight.
        ups: [outputs, rank * experts] for each weight.
    """

    def __init__(self, model: nn.Module, rank: int, scale: float) -> None:
        super().__init__()
        self.names = fused_weights(model)
        self.scale = scale
        self.downs = nn.ParameterList()
        self.ups = nn.ParameterList()
        for index, name in enumerate(self.names):
            module = model.get_submodule(name.rpartition(".")[0])
            experts, outputs, inputs = _by_expert(model.get_parameter(name)).shape
            columns = experts * rank_on(name, rank)
            self.downs.append(torch.zeros(inputs, columns))
            self.ups.append(torch.zeros(outputs, columns))
            module.register_forward_pre_hook(partial(self._shadow_weight, index))
            module.register_forward_hook(partial(self._restore_weight, index), always_call=True)

    @property
    def changes(self) -> Changes:
        """The change to each weight, by its name, with the scale in `up`."""
        return {name: Factors(self.downs[index], self.scale * self.ups[index]) for index, name in enumerate(self.names)}

    def _attribute(self, index: int) -> str:
        """What its module calls one of the weights."""
        return self.names[index].rpartition(".")[2]

    def _changed_weight(self, index: int, module: nn.Module) -> Tensor:
        """W + ΔW, in the shape and precision of W."""
        weight = getattr(module, self._attribute(index))
        by_expert = _by_expert(weight)
        experts = len(by_expert)
        down = self.downs[index].to(weight).unflatten(1, (experts, -1))  # [inputs, experts, rank]
        down = down.permute(1, 2, 0)  # [experts, rank, inputs]
        up = self.ups[index].to(weight).unflatten(1, (-1, experts))  # [outputs, rank, experts]
        up = up.permute(2, 0, 1)  # [experts, outputs, rank]
        with torch.autocast(weight.device.type, enabled=False):
            changed = torch.baddbmm(by_expert, up, down, alpha=self.scale)  # It never holds ΔW by itself.
        return changed.view_as(weight)

    def _shadow_weight(self, index: int, module: nn.Module, args: Any) -> None:
        """Give the module W + ΔW as a plain attribute. Python finds that first, so the parameter stays as it is."""
        vars(module)[self._attribute(index)] = self._changed_weight(index, module)

    def _restore_weight(self, index: int, module: nn.Module, args: Any, output: Any) -> None:
        vars(module).pop(self._attribute(index), None)

    def write_into(self, model: nn.Module) -> None:
        """Add the changes to the model's own weights."""
        for index, name in enumerate(self.names):
            module = model.get_submodule(name.rpartition(".")[0])
            model.get_parameter(name).copy_(self._changed_weight(index, module))
