"""A steerable cache for any LM: its own forward pass, with autograd for the way back.

Only attention layers take gradient steps. In a hybrid, the gradient passes through the recurrent layers between them.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from steerlet.lm.stock_cache import CachedRows

# Each token that is tried needs a copy of its row's cache. This bounds the slots of all those copies together.
_MOST_SLOTS_TRIED = 2**14


@dataclass(frozen=True)
class _Trace:
    """A pass's logits, with their graph, and each attention layer's keys and values in turn."""

    logits: Tensor
    leaves: list[Tensor]


@dataclass(frozen=True)
class _Gradient:
    """`parts` go with a trace's leaves."""

    parts: list[Tensor]
    device: torch.device

    def norms(self) -> Tensor:
        squares = torch.stack([part.float().square().flatten(1).sum(1).to(self.device) for part in self.parts])
        return squares.unflatten(0, (-1, 2)).sum(1).sqrt()


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.device).view(-1, *[1] * (like.ndim - 1))


def _keeping_overwritten(reader: CachedRows) -> torch.autograd.graph.saved_tensors_hooks:
    """A pass overwrites recurrent states that the way back still needs, so autograd keeps copies of those."""
    overwritten = {state.untyped_storage().data_ptr() for state in reader.recurrent_states()}

    def kept(saved: Tensor) -> Tensor:
        return saved.detach().clone() if saved.untyped_storage().data_ptr() in overwritten else saved.detach()

    return torch.autograd.graph.saved_tensors_hooks(kept, lambda saved: saved)


class AutogradCache:
    """A `SteerableCache` whose rows are equally long."""

    most_padding = 0
    ahead: CachedRows  # With the token that was last read

    def __init__(self, model: Any, contexts: Tensor, added: Tensor | None, copies: int) -> None:
        self.reader, self.end = CachedRows(model), contexts.shape[1] - 1
        rows = torch.arange(len(contexts), device=contexts.device).repeat_interleave(copies)
        self.lengths = torch.full_like(rows, self.end)
        self.earlier_states = torch.zeros(len(rows), 1, device=rows.device)
        if self.end:
            states = self.reader.states(contexts[:, :-1], None if added is None else added[:, :-1])
            self.earlier_states = states.float().sum(1)[rows]
            self.reader.select(rows)
        self.feed(contexts[rows, -1], None if added is None else added[rows, -1])

    def feed(self, tokens: Tensor, added: Tensor | None) -> None:
        self.fed = (tokens[:, None], None if added is None else added[:, None])

    def clone(self) -> "AutogradCache":
        twin = copy.copy(self)
        twin.reader = self.reader.fork()
        return twin

    def select(self, rows: Tensor) -> None:
        self.reader.select(rows)
        self.lengths = self.lengths[rows]

    def commit(self) -> None:
        self.reader, self.end, self.lengths = self.ahead, self.end + 1, self.lengths + 1

    def read(self, beside: "AutogradCache | None" = None, traces: bool = False) -> tuple[Tensor, Tensor, _Trace]:
        self.ahead, leaves = self.reader.fork(), list[Tensor]()
        for layer in self.ahead.attention_layers if traces else ():
            layer.keys, layer.values = layer.keys.detach().requires_grad_(), layer.values.detach().requires_grad_()
            leaves += (layer.keys, layer.values)
        with torch.set_grad_enabled(traces), _keeping_overwritten(self.ahead):
            output, states = self.ahead.read(*self.fed)
            trace = _Trace(output.logits[:, -1].float(), leaves)
        states, logits = states.detach(), trace.logits.detach()
        if beside is None:
            return states, logits, trace
        other_states, other_logits, _ = beside.read()
        return torch.cat([states, other_states]), torch.cat([logits, other_logits]), trace

    def gradient(self, of_logits: Tensor, trace: _Trace, slots: slice, factors: Tensor | None) -> _Gradient:
        if trace.logits.requires_grad:
            parts = list(torch.autograd.grad(trace.logits, trace.leaves, of_logits, materialize_grads=True))
        else:  # The model read its whole text again.
            parts = list(map(torch.zeros_like, trace.leaves))
        if factors is not None:
            start, stop, _ = slots.indices(self.end)
            everywhere = F.pad(factors, (start, self.end - stop))[:, None, :, None]
            parts = [part * everywhere[:, :, self.end - part.shape[2] :].to(part) for part in parts]
        return _Gradient(parts, of_logits.device)

    def descend(self, gradient: _Gradient, sizes: Tensor) -> None:
        parts = iter(gradient.parts)
        for layer, size in zip(self.reader.attention_layers, sizes, strict=True):
            layer.keys, layer.values = (
                (own - _by_row(size, own) * next(parts)).to(own.dtype) for own in (layer.keys, layer.values)
            )

    def approach(self, other: "AutogradCache", shares: Tensor) -> None:
        for own, target in zip(self.reader.attention_layers, other.reader.attention_layers, strict=True):
            share = _by_row(shares, own.keys).to(own.keys.dtype)
            own.keys, own.values = own.keys.lerp(target.keys, share), own.values.lerp(target.values, share)
        for state, plain in zip(self.reader.recurrent_states(), other.reader.recurrent_states(), strict=True):
            if state.is_floating_point():
                state.lerp_(plain, _by_row(shares, state).to(state.dtype))

    def tried(self, tokens: Tensor) -> Tensor:
        rows, found = torch.arange(len(tokens), device=tokens.device), []
        for some in tokens.split(max(_MOST_SLOTS_TRIED // (len(rows) * self.end), 1), dim=1):
            states = self.reader.fork(rows.repeat_interleave(some.shape[1])).states(some.reshape(-1, 1))
            found.append(states.view(*some.shape, -1))
        return torch.cat(found, dim=1)

    def followed(self, embedded: Tensor) -> Tensor:
        reader = self.reader.fork()
        with _keeping_overwritten(reader):
            return reader.states(None, embedded)
