"""Low-rank changes to an LM's linear maps, ΔW = up · downᵀ, as LoRA has them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from steerlet.errors import UserError
from steerlet.lm.residual import decoder_layers
from steerlet.models.quantised import is_conv1d
from steerlet.models.wrappers import name_for
from steerlet.models.wrappers import name_in as name_in

# What the families call the maps that write to the residual stream, in an MLP and in attention
_OF_AN_MLP = ("down_proj", "mlp.c_proj", "dense_4h_to_h", "fc2", "fc_out", "w2", "output_linear")
_OF_ATTENTION = ("o_proj", "attn.out_proj", "attn.c_proj", "attention.dense", "attn.dense")


class Factors(NamedTuple):
    """`down` is [inputs, rank], and `up` is [outputs, rank]."""

    down: Tensor
    up: Tensor

    @property
    def rank(self) -> int:
        return self.down.shape[1]

    def of_rank(self, rank: int) -> "Factors":
        """With zeros added, or else the nearest change of that rank."""
        if (missing := rank - self.rank) >= 0:
            return Factors(*(nn.functional.pad(part, (0, missing)) for part in self))
        (left, of_up), (right, of_down) = torch.linalg.qr(self.up), torch.linalg.qr(self.down)
        u, sizes, v = torch.linalg.svd(of_up @ of_down.T, full_matrices=False)
        return Factors(right @ v[:rank].T, left @ u[:, :rank] * sizes[:rank]).of_rank(rank)


#: By the name of each module
Changes = Mapping[str, Factors]


def summed(every: Iterable[Changes]) -> dict[str, Factors]:
    total: dict[str, Factors] = {}
    for changes in every:
        for name, factors in changes.items():
            parts = zip(total[name], factors, strict=True) if name in total else zip(factors)
            total[name] = Factors(*(torch.cat(part, 1) for part in parts))
    return total


def of_one_rank(changes: Changes) -> dict[str, Factors]:
    """Each pair of columns is also made equally long, so that neither leaves the range of fp16."""
    rank, found = max(factors.rank for factors in changes.values()), {}
    for name, (down, up) in changes.items():
        ratio = (up.norm(dim=0) / down.norm(dim=0)).sqrt().nan_to_num(1, 1).clamp(1e-6, 1e6)
        found[name] = Factors((down * ratio).detach(), (up / ratio).detach()).of_rank(rank)
    return found


def named_for(model: Any, changes: Changes) -> dict[str, Factors]:
    """The changes under the model's own names for their maps, which differ with and without a multimodal wrapper."""
    return {name_for(model, name): factors for name, factors in changes.items()}


def shape_of(module: Any) -> tuple[int, int]:
    """A linear map's inputs and outputs."""
    return (module.nx, module.nf) if isinstance(module, Conv1D) else (module.in_features, module.out_features)


def stores_transposed(model: nn.Module) -> bool:
    """Whether the model's checkpoint stores a map as [inputs, outputs], as GPT-2's does."""
    return any(map(is_conv1d, model.modules()))


def residual_maps(model: Any, index: int) -> list[str]:
    """The names of a layer's maps that write to the residual stream at every token. The MLP's comes last.

    Every engine takes a change to these, and no converter reorders them, as llama.cpp's does queries and keys.
    """
    layer = decoder_layers(model)[index]
    names = [name for name, _ in layer.named_modules(prefix=name_in(model, layer)) if "expert" not in name]
    found = [name for ends in (_OF_ATTENTION, _OF_AN_MLP) for name in names if name.endswith(ends)]
    if not (found := found or [name for name in names if name.endswith("out_proj")]):
        raise UserError(f"layer {index} of {type(model).__name__} has no linear map that is known to take an adapter.")
    return found


def _plus_change(factors: Factors, inputs: Tensor, output: Tensor) -> Tensor:
    """W x + up · (downᵀ x), from `inputs` [..., inputs] and the map's own `output` [..., outputs]."""
    down, up = (part.to(output.device) for part in factors)
    return output + (inputs.float() @ down @ up.T).to(output.dtype)


@dataclass(eq=False)
class LoraHook:
    """It stays on a map of a network that is trained, and follows a trainer's autocast as the map does.

    It asks for the factors at each call, since FSDP swaps parameters as it gathers them.
    """

    factors: Callable[[], Factors]

    def __call__(self, _: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return _plus_change(self.factors(), given[0], output)


def _add(factors: Factors, _: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
    with torch.autocast(output.device.type, enabled=False):
        return _plus_change(factors, given[0], output)


@contextmanager
def changed(model: nn.Module, changes: Changes) -> Iterator[None]:
    """The model meanwhile runs as if it held them. Its weights stay as they are, and autograd reaches the factors."""
    with ExitStack() as hooks:
        for name, factors in changes.items():
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(_add, factors)))
        yield
