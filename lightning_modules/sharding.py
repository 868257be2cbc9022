"""A module's weights under FSDP2: each transformer layer is gathered while it runs, and all else for a whole step."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from steerlet.lm.linear import unpack
from steerlet.models.quantised import is_quantised

_STEPS = ("training_step", "validation_step", "test_step")


def transformer_layers(module: nn.Module) -> list[nn.Module]:
    """The members of a transformer's stacks of layers, whatever its family calls them."""
    stacks = (
        stack
        for model in module.modules()
        if isinstance(model, PreTrainedModel)
        for stack in model.modules()
        if isinstance(stack, nn.ModuleList) and len(stack) == _depth(model)
    )
    layers = list(dict.fromkeys(layer for stack in stacks for layer in stack if any(layer.children())))
    inner = {part for layer in layers for part in layer.modules() if part is not layer}
    return [layer for layer in layers if layer not in inner]


def _depth(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "num_hidden_layers", None)


def _shard_for_bf16(layer: nn.Module, shard: Callable[..., Any]) -> None:
    """Gather its weights in bf16. Otherwise autocast makes a bf16 copy of each, which autograd keeps on every rank.

    Inputs are not cast, so the residual stream stays in fp32, as under DDP. A LayerNorm then needs fp32 weights.
    """
    for part in layer.modules():
        if isinstance(part, nn.LayerNorm):
            shard(part)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)
    shard(layer, mp_policy=policy)


class Sharding:
    """It shards `module`, but for the `whole` parameters, which it shares with a frozen LM that samples."""

    def __init__(self, module: LightningModule, mesh: DeviceMesh, whole: Sequence[nn.Parameter]) -> None:
        self.module, self.is_first = unpack(module), mesh.get_local_rank() == 0
        ignored = set(whole) & set(module.parameters())
        ignored |= set(filter(is_quantised, module.parameters()))  # FSDP would part the codes from their scales.
        self.device = next(iter(ignored)).device if ignored else torch.device("cpu")
        shapes = {id(x): nn.Parameter(torch.empty_like(x, device="meta"), x.requires_grad) for x in module.parameters()}
        networks = {name: child for name, child in module.named_children() if list(child.parameters())}
        self.plain = copy.deepcopy(nn.ModuleDict(networks), shapes)
        shard = partial(fully_shard, mesh=mesh, reshard_after_forward=True, ignored_params=ignored)
        for layer in transformer_layers(module):
            if module.trainer.precision == "bf16-mixed":
                _shard_for_bf16(layer, shard)
            else:
                shard(layer)
        shard(module)  # Always in fp32: heads that lie outside the layers turn autocast off.
        for name in _STEPS:
            register_fsdp_forward_method(module, name)
        self.is_gathered = False
        self.is_unsharded = False

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """All ranks enter. Meanwhile the first one's module holds plain networks, which it may use by itself."""
        values = {}
        for name, shape in self.plain.named_parameters():
            value = self.module.get_parameter(name).detach()
            value = value.full_tensor() if isinstance(value, DTensor) else value
            if self.is_first:
                values[id(shape)] = nn.Parameter(value.to(self.device), shape.requires_grad)
        if not self.is_first:
            yield
            return
        values.update({id(x): self.module.get_buffer(name).to(self.device) for name, x in self.plain.named_buffers()})
        sharded = {name: self.module._modules[name] for name in self.plain}
        plain = copy.deepcopy(self.plain, values).train(self.module.training)
        self.module._modules.update({name: plain[name] for name in sharded})
        self.is_gathered = True
        try:
            yield
        finally:
            self.is_gathered = False
            self.module._modules.update(sharded)

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """All ranks enter, unless it is whole already. Meanwhile what lies outside the layers is whole on each."""
        root: Any = self.module
        if self.is_gathered or self.is_unsharded:
            yield
            return
        root.unshard()
        self.is_unsharded = True
        try:
            yield
        finally:
            self.is_unsharded = False
            root.reshard()
