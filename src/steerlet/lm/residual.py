"""The residual stream: what each decoder layer gives the next. Steering vectors are added to it.

A layer gets its hook when a vector is first added after it, and keeps it. The hook adds only what the running pass
holds, so no vector reaches another batch or thread, and a CUDA graph can replay the addition.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from steerlet.errors import UserError
from steerlet.lm.attention import running

#: What is added after each layer, counted from 0: [width] for all rows, or [rows, width].
Vectors = Mapping[int, Tensor]


def decoder_layers(model: Any) -> list[nn.Module]:
    """Each family has its own name for them. They are its largest list of as many modules as it has layers."""
    config = model.config.get_text_config()
    count = getattr(config, "decoder_layers", None) or config.num_hidden_layers
    lists = [x for x in model.get_decoder().modules() if isinstance(x, nn.ModuleList) and len(x) == count]
    if not lists:
        raise UserError(f"{type(model).__name__} has no list of {count} layers, so no vector can be added after one.")
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters())))


def _stream_axis(layer: nn.Module) -> int:
    """A few families have several residual streams, which all get the vector. Gemma 3n's come before the rows."""
    return 0 if hasattr(layer, "altup") else 2


def residual_of(layer: nn.Module, output: Any) -> Tensor:
    """[rows, T, width], from what a layer gave."""
    states = output if isinstance(output, Tensor) else output[0]
    return states if states.ndim == 3 else states.mean(_stream_axis(layer))


def with_vector(layer: nn.Module, output: Any, vector: Tensor) -> Any:
    """What a layer gave, with `vector` added at every position."""
    states = output if isinstance(output, Tensor) else output[0]
    vector = vector.to(states).view(-1, 1, vector.shape[-1])
    states = states + (vector if states.ndim == 3 else vector.unsqueeze(_stream_axis(layer)))
    return states if isinstance(output, Tensor) else type(output)((states, *output[1:]))


@dataclass(frozen=True)
class VectorHook:
    index: int

    def __call__(self, layer: nn.Module, args: Any, output: Any) -> Any:
        return with_vector(layer, output, running.vectors[self.index]) if self.index in running.vectors else None


def hook_for_vectors(layer: nn.Module, index: int) -> None:
    if VectorHook(index) not in layer._forward_hooks.values():
        layer.register_forward_hook(VectorHook(index))


@contextmanager
def adding(model: Any, vectors: Vectors) -> Iterator[None]:
    """Meanwhile, every pass of the model adds them, whoever calls it."""
    layers = decoder_layers(model)
    with ExitStack() as hooks:
        for index, vector in vectors.items():
            hook = layers[index].register_forward_hook(lambda x, _, output, own=vector: with_vector(x, output, own))
            hooks.enter_context(hook)
        yield
