"""What the LM makes of continuations: read from given tokens, or noted while it writes them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from steerlet.lm.decoding import DecodeState, Prefill


@dataclass(frozen=True)
class Reading:
    """Each tensor starts with [contexts, copies, T]."""

    states: Tensor
    log_probs: Tensor
    entropies: Tensor

    def beside(self, other: "Reading") -> "Reading":
        """This one's copies, and then the other's."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Reading(*(torch.cat(pair, dim=1) for pair in pairs))


def _statistics(log_p: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    return log_p.gather(-1, tokens[:, None])[:, 0], -log_p.exp().mul_(log_p).nansum(-1)


def read(prefill: Prefill, continuations: Tensor) -> Reading:
    tokens, rows = continuations.flatten(0, 1), {}
    for row, states, logits in prefill.teacher_force(continuations):
        rows[row] = (states.float(), *_statistics(logits.log_softmax(-1), tokens[row]))
    parts = zip(*(rows[row] for row in range(len(tokens))), strict=True)
    return Reading(*(torch.stack(part).unflatten(0, continuations.shape[:2]) for part in parts))


class Recorder:
    """A `DecodeState` whose samples need no second pass to be read. Its rows must all write to the end."""

    def __init__(self, inner: DecodeState) -> None:
        self.inner = inner
        self.steps: list[tuple[Tensor, Tensor, Tensor]] = []

    def logits(self) -> Tensor:
        logits = self.inner.logits()
        self.log_p = logits.log_softmax(-1)
        return logits

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.inner.step(tokens, added)
        self.steps.append((self.inner.hidden().float(), *_statistics(self.log_p, tokens)))

    def reading(self, written: Tensor) -> Reading:
        """`written` is what the decoding loop gave, whose last tokens it had no need to read."""
        self.step(written[..., -1].flatten())
        parts = zip(*self.steps, strict=True)
        return Reading(*(torch.stack(part, dim=1).unflatten(0, written.shape[:2]) for part in parts))
