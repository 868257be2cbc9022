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
    """One map's change, ΔW = up · downᵀ. `down` is [inputs, rank], and `up` is [outputs, rank]."""

    down: Tensor
    up: Tensor

    @property
    def rank(self) -> int:
        return self.down.shape[1]

    def of_rank(self, rank: int) -> "Factors":
        """The change with zeros added, or else the nearest change of that rank."""
        missing = rank - self.rank
        if missing >= 0:
            return Factors(nn.functional.pad(self.down, (0, missing)), nn.functional.pad(self.up, (0, missing)))
        # The truncated SVD of ΔW (Eckart and Young, 1936), from that of its small core, so that ΔW is never built.
        up_basis, up_core = torch.linalg.qr(self.up)
        down_basis, down_core = torch.linalg.qr(self.down)
        left, singular_values, right = torch.linalg.svd(up_core @ down_core.T, full_matrices=False)
        down = down_basis @ right[:rank].T
        up = up_basis @ left[:, :rank] * singular_values[:rank]
        return Factors(down, up).of_rank(rank)  # A narrow map may have fewer singular values than that.


#: The change to each linear map, by the map's name
Changes = Mapping[str, Factors]


def summed(every: Iterable[Changes]) -> dict[str, Factors]:
    """The sum of several sets of changes. Where two change one map, their factors stand side by side."""
    total: dict[str, Factors] = {}
    for changes in every:
        for name, factors in changes.items():
            terms = [total[name], factors] if name in total else [factors]
            down = torch.cat([term.down for term in terms], 1)
            up = torch.cat([term.up for term in terms], 1)
            total[name] = Factors(down, up)
    return total


def _balanced(factors: Factors) -> Factors:
    """The same change with each pair of columns equally long, so that neither leaves the range of fp16."""
    down, up = factors
    ratio = (up.norm(dim=0) / down.norm(dim=0)).sqrt()  # [rank]
    ratio = ratio.nan_to_num(nan=1, posinf=1).clamp(1e-6, 1e6)  # A column may be all zeros.
    return Factors((down * ratio).detach(), (up / ratio).detach())


def of_one_rank(changes: Changes) -> dict[str, Factors]:
    """The same changes for a file: balanced, and padded to the largest rank among them."""
    rank = max(factors.rank for factors in changes.values())
    return {name: _balanced(factors).of_rank(rank) for name, factors in changes.items()}


def named_for(model: Any, changes: Changes) -> dict[str, Factors]:
    """The changes under the model's own names for their maps, which differ with and without a multimodal wrapper."""
    return {name_for(model, name): factors for name, factors in changes.items()}


def shape_of(module: Any) -> tuple[int, int]:
    """A linear map's inputs and outputs."""
    if isinstance(module, Conv1D):
        return module.nx, module.nf
    return module.in_features, module.out_features


def stores_transposed(model: nn.Module) -> bool:
    """Whether the model's checkpoint stores a map as [inputs, outputs], as GPT-2's does."""
    return any(map(is_conv1d, model.modules()))


def residual_maps(model: Any, index: int) -> list[str]:
    """The names of a layer's maps that write to the residual stream at every token. The MLP's comes last.

    Every engine takes a change to these, and no converter reorders them, as llama.cpp's does queries and keys.
    """
    layer = decoder_layers(model)[index]
    all_names = [name for name, _ in layer.named_modules(prefix=name_in(model, layer))]
    names = [name for name in all_names if "expert" not in name]
    of_attention = [name for name in names if name.endswith(_OF_ATTENTION)]
    of_the_mlp = [name for name in names if name.endswith(_OF_AN_MLP)]
    maps = of_attention + of_the_mlp
    if not maps:  # As in Mamba, whose layer is one mixer
        maps = [name for name in names if name.endswith("out_proj")]
    if not maps:  # A layer of experts alone, as in Nemotron-H. Its shared expert gets every token.
        maps = [name for name in all_names if name.endswith("shared_experts.down_proj")]
    if not maps:
        raise UserError(f"layer {index} of {type(model).__name__} has no linear map that is known to take an adapter.")
    return maps


def _plus_change(factors: Factors, inputs: Tensor, output: Tensor) -> Tensor:
    """W x + up · (downᵀ x), from `inputs` [..., inputs] and the map's own `output` [..., outputs]."""
    down = factors.down.to(output.device)
    up = factors.up.to(output.device)
    return output + (inputs.float() @ down @ up.T).to(output.dtype)


@dataclass(eq=False)
class LoraHook:
    """A forward hook that adds a change to a map of a trained network. It follows autocast, as the map does.

    It asks for the factors at each call, since FSDP swaps parameters as it gathers them.
    """

    factors: Callable[[], Factors]

    def __call__(self, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return _plus_change(self.factors(), args[0], output)


def _add_in_fp32(factors: Factors, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    with torch.autocast(output.device.type, enabled=False):
        return _plus_change(factors, args[0], output)


@contextmanager
def changed(model: nn.Module, changes: Changes) -> Iterator[None]:
    """Meanwhile the model runs with the changes. Its weights stay as they are, and autograd reaches the factors."""
    with ExitStack() as hooks:
        for name, factors in changes.items():
            handle = model.get_submodule(name).register_forward_hook(partial(_add_in_fp32, factors))
            hooks.enter_context(handle)
        yield
