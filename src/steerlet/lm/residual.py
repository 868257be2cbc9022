"""The residual stream: what each decoder layer gives the next. Steering vectors are added to it.

A layer gets its hook when a vector is first added after it, and keeps it. The hook adds only what the running pass
holds, so no vector reaches another batch or thread, and a CUDA graph can replay the addition.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from steerlet.errors import UserError
from steerlet.lm.attention import running

#: What is added after each layer, counted from 0: [width] for all rows, or [rows, width].
Vectors = Mapping[int, Tensor]


def _parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def decoder_layers(model: Any) -> list[nn.Module]:
    """A model's decoder layers. Families name them differently, so they are its largest list of the right length."""
    config = model.config.get_text_config()
    count = getattr(config, "decoder_layers", None) or config.num_hidden_layers  # BART's kin count an encoder's.
    candidates = []
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            candidates.append(module)
    if not candidates:
        raise UserError(f"{type(model).__name__} has no list of {count} layers, so no vector can be added after one.")
    largest = max(candidates, key=_parameter_count)
    return list(largest)


def _stream_axis(layer: nn.Module) -> int:
    """The axis of the residual streams, in a family that has several. Gemma 3n's comes before the rows."""
    return 0 if hasattr(layer, "altup") else 2


def _states_in(output: Any) -> Tensor:
    """The hidden states in a layer's output, which is a tensor or a tuple that starts with one."""
    return output if isinstance(output, Tensor) else output[0]


def residual_of(layer: nn.Module, output: Any) -> Tensor:
    """The residual stream in a layer's output, [rows, T, width]. Several streams are averaged."""
    states = _states_in(output)
    if states.ndim == 3:
        return states
    return states.mean(_stream_axis(layer))


def with_vector(layer: nn.Module, output: Any, vector: Tensor) -> Any:
    """A layer's output, with `vector` added at every position, and to every stream."""
    states = _states_in(output)
    vector = vector.to(states).view(-1, 1, vector.shape[-1])  # [rows or 1, 1, width]
    if states.ndim != 3:
        vector = vector.unsqueeze(_stream_axis(layer))
    states = states + vector
    if isinstance(output, Tensor):
        return states
    return type(output)((states, *output[1:]))


@dataclass(frozen=True)
class VectorHook:
    """A forward hook on the layer `index`, which adds the vector that the running pass holds for it, if any."""

    index: int

    def __call__(self, layer: nn.Module, args: Any, output: Any) -> Any:
        if self.index not in running.vectors:
            return None
        return with_vector(layer, output, running.vectors[self.index])


def hook_for_vectors(layer: nn.Module, index: int) -> None:
    """Give a layer its `VectorHook`, unless it has it."""
    if VectorHook(index) not in layer._forward_hooks.values():
        layer.register_forward_hook(VectorHook(index))


def _add_vector(vector: Tensor, layer: nn.Module, args: Any, output: Any) -> Any:
    return with_vector(layer, output, vector)


@contextmanager
def adding(model: Any, vectors: Vectors) -> Iterator[None]:
    """Meanwhile, every pass of the model adds the vectors, whoever calls it."""
    layers = decoder_layers(model)
    with ExitStack() as hooks:
        for index, vector in vectors.items():
            hooks.enter_context(layers[index].register_forward_hook(partial(_add_vector, vector)))
        yield
