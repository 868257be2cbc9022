"""Steps that several batches take in one pass of their LM, with one read of its weights."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steerlet.lm.adapting import Terms, joined_terms
from steerlet.lm.decoding import Rows
from steerlet.lm.forward import Forward
from steerlet.lm.joint_cache import JointCache, PagedCache, PagePools


class Step(NamedTuple):
    """A batch, and the token [rows] that each of its rows is to get."""

    batch: Rows
    tokens: Tensor


class JointSteps:
    """Takes such steps, and holds the pages in which the batches' keys and values lie between them."""

    def __init__(self) -> None:
        self.pools = PagePools()

    @property
    def slots_to_come(self) -> int:
        """For how many more tokens the batches may yet need memory. Pages are taken only as they are filled."""
        return self.pools.own.slots_to_come

    def take(self, steps: Sequence[Step]) -> None:
        """Free the pages of batches that have ended, and append the tokens. Each keeps its vectors and adapters."""
        with torch.inference_mode():
            self.pools.own.compact()
            self.pools.shared.compact()
        if len(steps) == 1:
            steps[0].batch.step_alone(steps[0].tokens)
        elif steps:
            self._take_together(steps)

    def _take_together(self, steps: Sequence[Step]) -> None:
        with torch.inference_mode():
            for step in steps:
                if step.batch.paged is None:
                    self._move_in(step.batch, steps)
            steps, forward = _ordered_by_adapters(steps)
            cache = JointCache([step.batch.paged for step in steps if step.batch.paged], self.pools)
            tokens = torch.cat([step.tokens for step in steps])
            logits, states = forward(cache, tokens[:, None])
        each_logits = logits[:, 0].split(cache.sizes)
        each_states = states[:, 0].clone().split(cache.sizes)  # Autograd can use a copy, and no inference tensor.
        for step, its_logits, its_states in zip(steps, each_logits, each_states, strict=True):
            step.batch.next_logits = its_logits
            step.batch.states = its_states

    def _move_in(self, batch: Rows, steps: Sequence[Step]) -> None:
        """Put a batch's cache into pages. It takes the `Forward` of any batch there that has the same adapters."""
        batch.static = None
        batch.cache.free_shapes()
        if batch.forward.terms:
            in_pages = {step.batch.forward for step in steps if step.batch.paged}
            batch.forward = _first_alike(batch.forward, in_pages)
        batch.paged = PagedCache(batch.cache, self.pools)


def _first_alike(forward: Forward, others: Iterable[Forward]) -> Forward:
    """The first of the others whose adapters equal those of `forward`, or else that itself."""
    for other in others:
        if _are_equal(forward.terms, other.terms):
            return other
    return forward


def _are_equal(first: Terms, second: Terms) -> bool:
    if first.keys() != second.keys():
        return False
    for name, (term,) in first.items():
        (other,) = second[name]
        if not (torch.equal(term.up, other.up) and torch.equal(term.down, other.down)):
            return False
    return True


def _ordered_by_adapters(steps: Sequence[Step]) -> tuple[list[Step], Forward]:
    """The steps, and a `Forward` for them all. Those with the same adapters lie together, and share their products."""
    by_forward = defaultdict(list)
    for step in steps:
        by_forward[step.batch.forward].append(step)
    ordered = []
    sizes = []
    for group in by_forward.values():
        ordered += group
        sizes.append(sum(len(step.tokens) for step in group))
    terms = joined_terms([forward.terms for forward in by_forward], sizes)
    return ordered, steps[0].batch.forward.adapted(terms)
