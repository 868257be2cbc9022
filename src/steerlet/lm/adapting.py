"""Adapters while the LM generates. Each change is a product beside its map: y = W x + up · (downᵀ x).

It is not folded into W. W + ΔW in 16 bits would round much of a weak adapter away. In fp32 it doubles the bytes that a
CPU reads for that map (see linear.py), which costs more than the two thin products do. A fold would also need a copy of
W, packed anew, for each weight that a server is asked for and at each step of training.

A map gets its hook when it is first changed, and keeps it. As with vectors, the hook adds only what the running pass
holds, so no adapter reaches another batch or thread, and a CUDA graph can replay the products. Training needs
gradients for the factors, and uses `low_rank.changed`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steerlet.lm.attention import running
from steerlet.lm.low_rank import Changes


class Term(NamedTuple):
    """x @ down @ up, which is added to a map's output.

    Attributes:
        down: [inputs, rank]
        up: [rank, outputs], which is the transpose of what `Factors` holds.
        rows: The rows of the pass that get it, if not all do.
    """

    down: Tensor
    up: Tensor
    rows: slice | None = None


#: The terms that are added to each map, by its name
Terms = Mapping[str, Sequence[Term]]


def _add_in_place(term: Term, inputs: Tensor, output: Tensor) -> None:
    """Add a term to a map's `output` [rows, ..., outputs], given its `inputs` [rows, ..., inputs]."""
    if term.rows is not None:
        inputs = inputs[term.rows]
        output = output[term.rows]
    # `to` does nothing, unless the LM is spread over devices or this map has a dtype of its own.
    narrow = inputs.flatten(0, -2).to(output).mm(term.down.to(output))  # [tokens, rank]
    output.view(-1, output.shape[-1]).addmm_(narrow, term.up.to(output))  # One kernel multiplies and adds.


@dataclass(frozen=True)
class AdapterHook:
    """A forward hook on the map `name`, which adds the terms that the running pass holds for it, if any."""

    name: str

    def __call__(self, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if self.name not in running.terms:
            return output
        if output.requires_grad:  # Under PPLM. Autograd would not let the map's own output be overwritten.
            output = output.clone()
        for term in running.terms[self.name]:
            _add_in_place(term, args[0], output)
        return output


def hook_for_changes(model: Any, changes: Changes) -> None:
    """Give each map that is changed its `AdapterHook`, unless it has it."""
    for name in changes:
        module = model.get_submodule(name)
        if AdapterHook(name) not in module._forward_hooks.values():
            module.register_forward_hook(AdapterHook(name))


def terms_of(changes: Changes, device: torch.device, dtype: torch.dtype) -> Terms:
    """The changes as terms, in the LM's dtype. Rounding a factor loses only a share of a change, however weak."""
    terms = {}
    for name, change in changes.items():
        # For a few rows, a product is quickest where each factor's long side is contiguous.
        down = change.down.detach().to(device, dtype).T.contiguous()  # [rank, inputs]
        up = change.up.detach().to(device, dtype).T.contiguous()  # [rank, outputs]
        terms[name] = [Term(down.T, up)]
    return terms


def joined_terms(each: Sequence[Terms], sizes: Sequence[int]) -> Terms:
    """The terms of a pass that batches of `sizes` rows share, one after another. Each batch keeps its own."""
    joined: dict[str, list[Term]] = {}
    start = 0
    for terms, size in zip(each, sizes, strict=True):
        rows = slice(start, start + size)
        for name, (term,) in terms.items():
            joined.setdefault(name, []).append(Term(term.down, term.up, rows))
        start += size
    return joined


def can_be_joined(terms: Terms) -> bool:
    """Whether terms can share a pass. An expert gets only the tokens routed to it, and cannot tell their rows."""
    return not any(".experts." in name for name in terms)
