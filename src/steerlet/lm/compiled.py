"""Steps under `torch.compile`. On a GPU a decoding step is a CUDA graph, which launches all its kernels at once."""

import threading
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from steerlet.console import notice
from steerlet.errors import first_line

_TOLERANCE = 0.1  # Of the states' norm. It leaves room for bf16.


@cache
def _compiled(function: Any, as_graph: bool) -> Any:
    return torch.compile(function, mode="reduce-overhead" if as_graph else None)


class CompiledStep:
    """It goes back to the plain function, with a notice, if the compiled one fails. Both may be called on one input.

    A decoding step gives its states alone. Those are held to the plain function's, ever more seldom.
    """

    def __init__(self, function: Callable[..., Any], decodes_on: torch.device | None = None) -> None:
        self.function, self.decodes_on, self.calls, self.has_failed = function, decodes_on, 0, False

    def _tried(self, *arguments: Any) -> Any:
        if self.decodes_on is None:
            return _compiled(self.function, False)(*arguments)
        # torch keeps its graphs in the main thread's storage, and writes each replay over the last one's result.
        as_graph = self.decodes_on.type == "cuda" and threading.current_thread() is threading.main_thread()
        states = _compiled(self.function, as_graph)(*arguments).clone()
        self.calls += 1
        if self.calls.bit_count() == 1:
            plain = self.function(*arguments).float()
            if not (states - plain).norm() <= _TOLERANCE * plain.norm():
                raise ArithmeticError("its result differs from the plain step's")
        return states

    def __call__(self, *arguments: Any) -> Any:
        if not self.has_failed:
            try:
                return self._tried(*arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self.has_failed = True
                notice(f"A compiled step failed, so the plain one goes on: {first_line(error)}.")
        return self.function(*arguments)


class SpareCache:
    """A CUDA graph holds the addresses that it writes to, so one batch's cache serves the next of its shape."""

    def __init__(self) -> None:
        self.idle: dict[tuple[int, ...], list[list[Tensor]]] = {}

    def lent(self, owner: object, layers: list[Tensor], shape: tuple[int, ...]) -> list[list[Tensor]]:
        """Zeroed keys and values for each layer, which come back when `owner` is gone."""
        found = self.idle.pop(shape, None) or [[like.new_empty(shape) for _ in range(2)] for like in layers]
        self.idle.clear()
        for part in (part for pair in found for part in pair):
            torch._dynamo.mark_static_address(part.zero_(), guard=False)
        weakref.finalize(owner, self.idle.__setitem__, shape, found)
        return found
