"""A decoding step of fixed shapes. On a GPU it is a CUDA graph: one launch, where the forward pass makes hundreds.

The first step of a batch runs as it is, which warms the kernels up. The second is captured, and later ones replay it.
A batch whose rows change is captured again.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache as once
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from steerlet.console import notice
from steerlet.errors import first_line
from steerlet.lm.cache import KVCache
from steerlet.lm.forward import Forward, Outputs
from steerlet.lm.hooks import has_hooks
from steerlet.lm.kernels import without_cudnn_attention
from steerlet.models.devices import is_spread


class _Thread(threading.local):
    """What a thread keeps between captures."""

    def __init__(self) -> None:
        self.may_capture = True
        # For each device: the stream that captures, and the last graph, whose pool of memory the next one uses.
        self.streams: dict[torch.device, Any] = {}
        self.graphs: dict[torch.device, Any] = {}


_thread = _Thread()


def has_graphs(device: torch.device) -> bool:
    return device.type != "cpu" and hasattr(torch.get_device_module(device), "CUDAGraph")


def has_static_steps(forward: Forward, device: torch.device, compiles: bool = False) -> bool:
    """Whether the LM's steps are taken with fixed shapes: the family must allow it, and something must gain by it."""
    if not (forward.shares_contexts and forward.allows_padding) or forward.is_recurrent:
        return False
    if not forward.model._can_compile_fullgraph or is_spread(forward.model):
        return False
    return compiles or has_graphs(device)


@contextmanager
def without_capture() -> Iterator[None]:
    """A context in which this thread captures no graph. Training beside it could draw no dropout during a capture."""
    _thread.may_capture = False
    try:
        yield
    finally:
        _thread.may_capture = True


@contextmanager
def _side_stream(device: torch.device) -> Iterator[None]:
    """A context on the stream for captures, since the default one cannot be captured. No warm-up may run on it.

    cuBLAS takes a workspace for a stream at its first product there. Graphs hold that address, and destroying any of
    them frees it (pytorch#193402). One that is taken during a capture lies in the graphs' pool, where no tensor that
    outlives a step can be put in its place.
    """
    runtime = torch.get_device_module(device)
    if device not in _thread.streams:
        _thread.streams[device] = runtime.Stream(device)
    side = _thread.streams[device]
    main = runtime.current_stream(device)
    side.wait_stream(main)
    with runtime.stream(side):
        yield
    main.wait_stream(side)


class _Capture(NamedTuple):
    """A CUDA graph, and the tensors that it writes."""

    graph: Any
    outputs: Outputs


def _captured(step: Callable[[], Outputs], device: torch.device) -> _Capture:
    """Capture a step. `torch.cuda.graph` would also wait for the GPU, and empty its cache."""
    graph = torch.get_device_module(device).CUDAGraph()
    last = _thread.graphs.get(device)
    with _side_stream(device):
        graph.capture_begin(last.pool() if last else None, capture_error_mode="thread_local")
        try:
            outputs = step()
        finally:
            graph.capture_end()
    _thread.graphs[device] = graph
    return _Capture(graph, outputs)


@once
def _compiled() -> Callable[..., Outputs]:
    return torch.compile(Forward.__call__)


class StaticStep:
    """A batch's step of one token, as a graph or as compiled code.

    Neither would call a hook, so a model that has one takes its steps as they are.

    Attributes:
        searched_at: What the next hook's id was when the model was last searched for hooks.
        warm_with_added: Whether embeddings were added in the step that warmed up. It is None before that step.
        tokens, added: The tensors that the graph reads.
    """

    tokens: Tensor
    added: Tensor | None

    def __init__(self, forward: Forward, cache: KVCache, compiles: bool) -> None:
        cache.fix_shapes()
        self.forward = forward
        self.cache = cache
        self.compiles = compiles
        self.searched_at = -1
        self.is_hooked = False
        self.forget()

    def forget(self) -> None:
        """Drop the graph, as when the batch's rows have changed."""
        self.capture: _Capture | None = None
        self.warm_with_added: bool | None = None

    def __call__(self, tokens: Tensor, added: Tensor | None) -> Outputs:
        if self.searched_at != RemovableHandle.next_id:
            self.searched_at = RemovableHandle.next_id
            self.is_hooked = has_hooks(self.forward.model)
        if not (self.is_hooked or self.forward.static_step_errors):
            try:
                if has_graphs(tokens.device) and _thread.may_capture:
                    return self._replayed(tokens, added)
                return self._step(tokens, added)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # The compiler and CUDA each have many kinds.
                self.forward.static_step_errors.append(first_line(error))
                notice(f"The LM's step could not be captured or compiled, and runs as it is: {first_line(error)}.")
        return self.forward(self.cache, tokens, added)

    def _step(self, tokens: Tensor, added: Tensor | None) -> Outputs:
        if not self.compiles:
            return self.forward(self.cache, tokens, added)
        with without_cudnn_attention():
            return _compiled()(self.forward, self.cache, tokens, added)

    def _replayed(self, tokens: Tensor, added: Tensor | None) -> Outputs:
        """Warm up, or else replay the graph, which is first captured if there is none."""
        has_added = added is not None
        if self.warm_with_added != has_added:
            self.capture = None
            self.warm_with_added = has_added
            return self._step(tokens, added)
        if self.capture is None:
            self.tokens = tokens.clone()
            self.added = None if added is None else added.clone()
            self.capture = _captured(lambda: self._step(self.tokens, self.added), tokens.device)
        self.tokens.copy_(tokens)
        if self.added is not None and added is not None:
            self.added.copy_(added)
        self.capture.graph.replay()
        logits, states = self.capture.outputs
        return Outputs(logits.clone(), states.clone())  # Another graph in the pool may write over them.
