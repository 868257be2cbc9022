"""A decoding step of fixed shapes. On a GPU it is a CUDA graph: one launch, where the forward pass makes hundreds.

The first step of a batch runs as it is, which warms the kernels up. The second is captured, and later ones replay it.
A batch whose rows change is captured again.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache as once
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from steerlet.console import notice
from steerlet.errors import first_line
from steerlet.lm.cache import KVCache
from steerlet.lm.forward import Forward
from steerlet.lm.hooks import has_hooks
from steerlet.lm.kernels import without_cudnn_attention
from steerlet.models.devices import is_spread


class _Thread(threading.local):
    def __init__(self) -> None:
        self.may_capture = True
        # For each device: the stream that captures, and the last graph, whose pool of memory the next one uses.
        self.streams: dict[torch.device, Any] = {}
        self.graphs: dict[torch.device, Any] = {}


_thread = _Thread()


def has_graphs(device: torch.device) -> bool:
    return device.type != "cpu" and hasattr(torch.get_device_module(device), "CUDAGraph")


def has_static_steps(forward: Forward, device: torch.device, compiles: bool = False) -> bool:
    is_fit = forward.shares_contexts and forward.allows_padding and not forward.is_recurrent
    is_fit = is_fit and forward.model._can_compile_fullgraph and not is_spread(forward.model)
    return is_fit and (compiles or has_graphs(device))


@contextmanager
def without_capture() -> Iterator[None]:
    """For a thread that runs beside training, whose dropout could not draw while a graph is being captured."""
    _thread.may_capture = False
    try:
        yield
    finally:
        _thread.may_capture = True


@contextmanager
def _side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured. Only captures may run on this one, and no warm-up.

    cuBLAS takes a workspace for a stream at its first product there. Graphs hold that address, and destroying any of
    them frees it (pytorch#193402). One that is taken during a capture lies in the graphs' pool, where no tensor that
    outlives a step can be put in its place.
    """
    runtime = torch.get_device_module(device)
    if device not in _thread.streams:
        _thread.streams[device] = runtime.Stream(device)
    side, main = _thread.streams[device], runtime.current_stream(device)
    side.wait_stream(main)
    with runtime.stream(side):
        yield
    main.wait_stream(side)


def _captured(step: Callable[[], Any], device: torch.device) -> tuple[Any, Any]:
    """A graph, and the tensors that it writes. `torch.cuda.graph` would also wait for the GPU, and empty its cache."""
    graph, last = torch.get_device_module(device).CUDAGraph(), _thread.graphs.get(device)
    with _side_stream(device):
        graph.capture_begin(last.pool() if last else None, capture_error_mode="thread_local")
        try:
            outputs = step()
        finally:
            graph.capture_end()
    _thread.graphs[device] = graph
    return graph, outputs


@once
def _compiled() -> Callable[..., Any]:
    return torch.compile(Forward.__call__)


class StaticStep:
    """Neither a graph nor compiled code would call a hook, so a model that has one takes its steps as they are."""

    def __init__(self, forward: Forward, cache: KVCache, compiles: bool) -> None:
        cache.fix_shapes()
        self.forward, self.cache, self.compiles = forward, cache, compiles
        self.hooks_seen, self.is_hooked = -1, False
        self.forget()

    def forget(self) -> None:
        self.graph: Any = None
        self.warm_for: bool | None = None  # Whether embeddings were added in the step that warmed up

    def _step(self, *given: Any) -> tuple[Tensor, Tensor]:
        if not self.compiles:
            return self.forward(self.cache, *given)
        with without_cudnn_attention():
            return _compiled()(self.forward, self.cache, *given)

    def _replayed(self, tokens: Tensor, added: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.warm_for != (added is None):
            self.graph, self.warm_for = None, added is None
            return self._step(tokens, added)
        if self.graph is None:
            self.inputs = [x if x is None else x.clone() for x in (tokens, added)]
            self.graph, self.outputs = _captured(lambda: self._step(*self.inputs), tokens.device)
        for place, given in zip(self.inputs, (tokens, added), strict=True):
            if place is not None and given is not None:
                place.copy_(given)
        self.graph.replay()
        return self.outputs[0].clone(), self.outputs[1].clone()  # Another graph in the pool may write over them.

    def __call__(self, tokens: Tensor, added: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.hooks_seen != RemovableHandle.next_id:
            self.hooks_seen, self.is_hooked = RemovableHandle.next_id, has_hooks(self.forward.model)
        if not (self.is_hooked or self.forward.static_step_errors):
            try:
                is_replayed = has_graphs(tokens.device) and _thread.may_capture
                return (self._replayed if is_replayed else self._step)(tokens, added)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # The compiler and CUDA each have many kinds.
                self.forward.static_step_errors.append(first_line(error))
                notice(f"The LM's step could not be captured or compiled, and runs as it is: {first_line(error)}.")
        return self.forward(self.cache, tokens, added)
