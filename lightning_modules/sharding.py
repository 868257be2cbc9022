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


def _stacks_of_layers(module: nn.Module) -> Iterator[nn.ModuleList]:
    """Within each transformer in `module`, the lists of as many modules as it has layers."""
    for model in module.modules():
        if not isinstance(model, PreTrainedModel):
            continue
        depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
        for part in model.modules():
            if isinstance(part, nn.ModuleList) and len(part) == depth:
                yield part


def transformer_layers(module: nn.Module) -> list[nn.Module]:
    """The members of a transformer's stacks of layers, whatever its family calls them."""
    layers: list[nn.Module] = []
    for stack in _stacks_of_layers(module):
        for layer in stack:
            if any(layer.children()) and layer not in layers:  # A model within a model finds its stack again.
                layers.append(layer)

    within_layers: set[nn.Module] = set()  # A list of experts may be as long as the stack, by chance.
    for layer in layers:
        within_layers.update(part for part in layer.modules() if part is not layer)
    return [layer for layer in layers if layer not in within_layers]


def _weightless_copy(module: nn.Module) -> nn.ModuleDict:
    """A copy of the networks in `module`, by name, with parameters on the meta device."""
    stand_ins = {}  # `deepcopy` takes these in the place of the objects with those ids.
    for parameter in module.parameters():
        stand_ins[id(parameter)] = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
    networks = {name: child for name, child in module.named_children() if list(child.parameters())}
    return copy.deepcopy(nn.ModuleDict(networks), stand_ins)


def _shard_for_bf16(layer: nn.Module, shard: Callable[..., Any]) -> None:
    """Shard a layer so that its weights are gathered in bf16.

    Otherwise autocast makes a bf16 copy of each, which autograd keeps on every rank. Inputs are not cast, so the
    residual stream stays in fp32, as under DDP. A LayerNorm then needs fp32 weights.
    """
    for part in layer.modules():
        if isinstance(part, nn.LayerNorm):
            shard(part)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)
    shard(layer, mp_policy=policy)


class Sharding:
    """Shards `module`, but for the `whole` parameters, which it shares with a frozen LM that samples.

    Attributes:
        plain: The module's networks as they were before sharding, with no weights.
        device: Where `gathered` puts the weights.
    """

    def __init__(self, module: LightningModule, mesh: DeviceMesh, whole: Sequence[nn.Parameter]) -> None:
        self.module = unpack(module)
        self.is_first = mesh.get_local_rank() == 0
        ignored = set(whole) & set(module.parameters())
        ignored |= set(filter(is_quantised, module.parameters()))  # FSDP would part the codes from their scales.
        self.device = torch.device("cpu")
        if ignored:
            self.device = next(iter(ignored)).device
        self.plain = _weightless_copy(module)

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

    def _gather_weights(self) -> dict[int, Any]:
        """On the first rank, the whole value of each tensor of `plain`, by that one's id. All ranks must call it."""
        weights: dict[int, Any] = {}
        for name, stand_in in self.plain.named_parameters():
            value = self.module.get_parameter(name).detach()
            if isinstance(value, DTensor):
                value = value.full_tensor()
            if self.is_first:
                weights[id(stand_in)] = nn.Parameter(value.to(self.device), stand_in.requires_grad)
        if self.is_first:
            for name, buffer in self.plain.named_buffers():
                weights[id(buffer)] = self.module.get_buffer(name).to(self.device)
        return weights

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Meanwhile the first rank's module holds plain networks, which it may use by itself. All ranks enter."""
        weights = self._gather_weights()
        if not self.is_first:
            yield
            return
        sharded = {name: self.module._modules[name] for name in self.plain}
        plain = copy.deepcopy(self.plain, weights).train(self.module.training)
        self.module._modules.update({name: plain[name] for name in sharded})
        self.is_gathered = True
        try:
            yield
        finally:
            self.is_gathered = False
            self.module._modules.update(sharded)

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """Meanwhile what lies outside the layers is whole on each rank. All ranks enter, unless it is whole already."""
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
