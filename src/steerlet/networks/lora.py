"""LoRA (Hu et al., 2022): a trained change of low rank to each of a model's linear maps, whose weights stay frozen.

The factors are a module of their own, and a hook adds their product to each map's output. No map is replaced and no
weight is read, so the base may be in any precision. The factors are in fp32. Under FSDP they lie outside the layers,
so they are whole for all of a step.

An adapter that is a guide lies on its frozen LM for one pass at a time, by `low_rank.changed`. A network that is
trained through an adapter keeps it, by `with_lora`.
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from types import UnionType
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from steerlet.errors import UserError
from steerlet.lm.frozen import FrozenLM, on_same_parameters
from steerlet.lm.low_rank import Changes, Factors, LoraHook, shape_of
from steerlet.lm.variants import in_precision
from steerlet.models.adapters import has_adapter
from steerlet.models.quantised import dequantise, omit_scales_from_state
from steerlet.models.wrappers import tower_modules
from steerlet.networks.expert_lora import ExpertLora

#: The peak learning rate of `with_lora`'s adapter, where none is given
LORA_LR = 5e-4
# That rate is for LoRA as it is usually trained: alpha is twice the rank, and `down` starts as a linear layer does.
_ALPHA_OVER_RANK = 2.0
_GAIN_OF_A_LINEAR_LAYER = 3**-0.5

_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_READ_BY_MAMBAS_KERNELS = ("out_proj", "dt_proj")


class Lora(nn.Module):
    """ΔW = up · downᵀ for each map. It starts as no change.

    Args:
        modules: The inputs and outputs of each map, by its name.
        rank: Of each change.
        gain: `down` starts with a standard deviation of gain / √inputs.
    """

    def __init__(self, modules: Mapping[str, Sequence[int]], rank: int, gain: float = 1.0) -> None:
        super().__init__()
        self.names = list(modules)
        self.downs = nn.ParameterList()
        self.ups = nn.ParameterList()
        for inputs, outputs in modules.values():
            self.downs.append(gain * torch.randn(inputs, rank) / inputs**0.5)
            self.ups.append(torch.zeros(outputs, rank))

    @classmethod
    def holding(cls, changes: Changes) -> Self:
        """A frozen LoRA with copies of those factors."""
        lora = cls({}, rank=0)
        for name, (down, up) in changes.items():
            lora.names.append(name)
            lora.downs.append(down.detach().clone())
            lora.ups.append(up.detach().clone())
        return lora.requires_grad_(False)

    @property
    def changes(self) -> Changes:
        """The factors themselves, by the name of each map."""
        changes = {}
        for name, down, up in zip(self.names, self.downs, self.ups, strict=True):
            changes[name] = Factors(down, up)
        return changes

    def change(self, index: int, weight: float) -> Factors:
        """The change to one of its maps at that weight, which autograd can follow."""
        return Factors(self.downs[index], weight * self.ups[index])

    def times(self, weight: float) -> Changes:
        """The changes to all of its maps at that weight."""
        return {name: self.change(index, weight) for index, name in enumerate(self.names)}


def _linear_maps(model: Any, on_output: bool, on_tower: bool) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of each map that a hook can change. Experts with fused weights are no such maps."""
    is_mamba = model.config.model_type in _MAMBAS
    left_out = set() if on_tower else tower_modules(model)
    shapes = {}
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear | Conv1D) or module in left_out:
            continue
        if module is model.get_output_embeddings() and not on_output:
            continue
        if type(module).__name__.endswith("Router"):  # Llama 4's and PhiMoE's are linear maps that return a tuple.
            continue
        if is_mamba and name.endswith(_READ_BY_MAMBAS_KERNELS):  # They take the weight, and never call the map.
            continue
        shapes[name] = shape_of(module)
    # Factors are stored by their number, which must not depend on the order in which transformers builds a layer.
    return dict(sorted(shapes.items()))


def _attach_lora(model: Any, shapes: Mapping[str, Sequence[int]], rank: int) -> None:
    model.lora = Lora(shapes, rank, _GAIN_OF_A_LINEAR_LAYER).to(model.device)
    for index, name in enumerate(model.lora.names):
        hook = LoraHook(partial(model.lora.change, index, _ALPHA_OVER_RANK))
        model.get_submodule(name).register_forward_hook(hook)


def with_lora(model: Any, rank: int, on_output: bool = False) -> Any:
    """The same model, frozen, with an adapter on its linear maps as its part `lora`.

    The hooks stay, so a layer that gradient checkpointing runs again in the backward pass still has its adapter.
    """
    model.requires_grad_(False)
    omit_scales_from_state(model)
    _attach_lora(model, _linear_maps(model, on_output, on_tower=False), rank)
    return model


def has_lora(model: nn.Module) -> bool:
    """Whether `with_lora` has given the model an adapter."""
    return isinstance(getattr(model, "lora", None), Lora)


def lora_changes(model: Any) -> Changes:
    """What the adapter of `with_lora` adds to the maps of the text model."""
    tower = tower_modules(model)
    changes = model.lora.times(_ALPHA_OVER_RANK)
    return {name: change for name, change in changes.items() if model.get_submodule(name) not in tower}


def adapt_stored_tower(model: Any, stored_maps: int) -> None:
    """Put the model's adapter on its tower too, if the weights that are about to be loaded are for that many maps.

    Factors are stored by number, so a run that has them for the tower needs them. Text never trains them.
    """
    if stored_maps <= len(model.lora.names) or not tower_modules(model):
        return
    on_output = any(model.get_submodule(name) is model.get_output_embeddings() for name in model.lora.names)
    shapes = _linear_maps(model, on_output, on_tower=True)
    if len(shapes) == stored_maps:
        _remove_hooks(model, LoraHook)
        _attach_lora(model, shapes, rank=model.lora.downs[0].shape[1])


def adapt_stored_experts(network: nn.Module, stored_names: Collection[str]) -> None:
    """Give the adapter in `network` its part `experts`, if the weights that are about to be loaded have that part.

    It adds parameters, so it must come before the network is sharded and before its optimiser is built.
    """
    if not any("lora.experts." in name for name in stored_names):
        return
    models: list[Any] = [module for module in network.modules() if has_lora(module)]
    for model in models:
        if not hasattr(model.lora, "experts"):
            first_down = model.lora.downs[0]  # [inputs, rank]
            model.lora.experts = ExpertLora(model, first_down.shape[1], _ALPHA_OVER_RANK).to(first_down.device)


def expert_changes(model: Any) -> Changes:
    """What the adapter of `with_lora` adds to the fused weights of experts and to their routers, if anything."""
    if hasattr(model.lora, "experts"):
        return model.lora.experts.changes
    return {}


class NewRows(nn.Module):
    """Trained rows for new tokens, which stand in for those of an LM's frozen embeddings and output layer.

    Attributes:
        rows: [new tokens, width], for the embeddings and then for the output layer. Tied tables share one.
    """

    def __init__(self, model: Any, tokens: range) -> None:
        super().__init__()
        self.span = slice(tokens.start, tokens.stop)
        embeddings = model.get_input_embeddings()
        output_layer = model.get_output_embeddings()
        tables = [embeddings.weight]
        if output_layer.weight is not embeddings.weight:
            tables.append(output_layer.weight)
        self.rows = nn.ParameterList(table[self.span].detach().float().clone() for table in tables)
        embeddings.register_forward_hook(self._embed)
        output_layer.register_forward_hook(self._predict)

    def _embed(self, embeddings: nn.Module, args: tuple[Tensor, ...], embedded: Tensor) -> Tensor:
        ids = args[0]
        is_new = (ids >= self.span.start) & (ids < self.span.stop)
        row_numbers = torch.where(is_new, ids - self.span.start, 0)
        scale = getattr(embeddings, "embed_scale", 1)  # Gemma's embeddings multiply their rows.
        trained = scale * F.embedding(row_numbers, self.rows[0])  # [..., width]
        return torch.where(is_new[..., None], trained.to(embedded.dtype), embedded)

    def _predict(self, output_layer: Any, args: tuple[Tensor, ...], logits: Tensor) -> None:
        bias = None
        if output_layer.bias is not None:
            bias = output_layer.bias[self.span].float()
        logits[..., self.span] = F.linear(args[0].float(), self.rows[-1], bias)  # In place, as logits are large

    def write_into(self, model: Any) -> None:
        """Copy the trained rows into the model's own tables."""
        model.get_input_embeddings().weight[self.span] = self.rows[0]
        model.get_output_embeddings().weight[self.span] = self.rows[-1]


def train_new_rows(model: Any, tokens: range) -> None:
    """Give a frozen LM trained rows for those tokens, as its part `new_rows`."""
    if tokens:
        model.new_rows = NewRows(model, tokens)


def _remove_hooks(model: nn.Module, owners: type | UnionType) -> None:
    """Remove each hook that is an instance of those classes, or a method of one."""
    for module in model.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                function = hook.func if isinstance(hook, partial) else hook
                if isinstance(getattr(function, "__self__", function), owners):
                    del hooks[key]


@torch.no_grad()
def merge_lora(model: Any) -> Any:
    """A plain copy of the model, whose weights hold its adapter and any new rows."""
    merged = copy.deepcopy(model)
    dequantise(merged)
    for name, (down, up) in lora_changes(merged).items():
        module = merged.get_submodule(name)
        if isinstance(module, Conv1D):
            module.weight += down @ up.T  # [inputs, outputs]
        else:
            module.weight += up @ down.T  # [outputs, inputs]
    if hasattr(merged.lora, "experts"):
        merged.lora.experts.write_into(merged)
    del merged.lora
    if hasattr(merged, "new_rows"):
        merged.new_rows.write_into(merged)
        del merged.new_rows
    _remove_hooks(merged, LoraHook | NewRows | ExpertLora)
    return merged


def sharing_lm(lm: FrozenLM) -> Any:
    """A second model on a frozen LM's own weights, to take an adapter."""
    if has_adapter(lm.model):
        raise UserError(f"{lm.name} is an adapter itself, and takes no second one. Merge it into its base first.")
    if lm.is_int8:  # Its maps are of a class of our own, which takes no adapter.
        lm = in_precision(lm, "fp32")
    return on_same_parameters(lm.model)


def without_base(network: nn.Module, base: str = "") -> dict[str, Tensor]:
    """A network's state, less the weights beneath the adapter of its part whose names start with `base`."""
    state = network.state_dict()
    return {name: state[name] for name in state if name.startswith(f"{base}lora.") or not name.startswith(base)}
