"""What the LM makes of continuations: read from given tokens, or noted while it writes them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from steerlet.lm.decoding import DecodeState, Prefill


@dataclass(frozen=True)
class Reading:
    """What the LM made of each token of some continuations.

    Attributes:
        states: [contexts, copies, T, width]: the last hidden state after it.
        log_probs: [contexts, copies, T]: its log-probability.
        entropies: [contexts, copies, T]: that of the distribution in its place.
    """

    states: Tensor
    log_probs: Tensor
    entropies: Tensor

    def beside(self, other: "Reading") -> "Reading":
        """This reading's copies, and then the other's."""
        return Reading(
            torch.cat([self.states, other.states], dim=1),
            torch.cat([self.log_probs, other.log_probs], dim=1),
            torch.cat([self.entropies, other.entropies], dim=1),
        )


class _Slice(NamedTuple):
    """A part of a `Reading`, for N tokens: those of one row, or those of one step."""

    states: Tensor
    log_probs: Tensor
    entropies: Tensor

    @classmethod
    def of(cls, states: Tensor, log_p: Tensor, tokens: Tensor) -> "_Slice":
        """From states [N, width], log-probabilities [N, vocabulary] and tokens [N]."""
        log_probs = log_p.gather(-1, tokens[:, None])[:, 0]
        entropies = -log_p.exp().mul_(log_p).nansum(-1)  # A token that is ruled out gives 0 · −∞.
        return cls(states.float(), log_probs, entropies)


def _stacked(slices: list[_Slice], dim: int, contexts_and_copies: torch.Size) -> Reading:
    """One reading, from a slice for each row (`dim` 0) or for each step (`dim` 1)."""

    def stacked(parts: list[Tensor]) -> Tensor:
        return torch.stack(parts, dim).unflatten(0, contexts_and_copies)

    return Reading(
        stacked([part.states for part in slices]),
        stacked([part.log_probs for part in slices]),
        stacked([part.entropies for part in slices]),
    )


def read(prefill: Prefill, continuations: Tensor) -> Reading:
    """Teacher-force continuations [contexts, copies, T]."""
    tokens = continuations.flatten(0, 1)
    by_row = {}
    for row, states, logits in prefill.teacher_force(continuations):
        by_row[row] = _Slice.of(states, logits.log_softmax(-1), tokens[row])
    in_order = [by_row[row] for row in range(len(tokens))]
    return _stacked(in_order, 0, continuations.shape[:2])


class Recorder:
    """A `DecodeState` whose samples need no second pass to be read. Its rows must all write to the end."""

    def __init__(self, inner: DecodeState) -> None:
        self.inner = inner
        self.steps: list[_Slice] = []

    def logits(self) -> Tensor:
        logits = self.inner.logits()
        self.log_p = logits.log_softmax(-1)
        return logits

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.inner.step(tokens, added)
        self.steps.append(_Slice.of(self.inner.hidden(), self.log_p, tokens))

    def reading(self, written: Tensor) -> Reading:
        """The reading of what the decoding loop gave. The loop had no need to read the last tokens, so this does."""
        self.step(written[..., -1].flatten())
        return _stacked(self.steps, 1, written.shape[:2])
