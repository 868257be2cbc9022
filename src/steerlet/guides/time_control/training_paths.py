"""Plans that follow the paths of training documents.

Real documents are not Brownian bridges. One that goes from an abstract through a history to a census leaves the
straight line in the same way as all the others, and a bridge, whose mean is that line, seldom finds the history. A path
that a training document took, stretched to the wanted length and tilted to given ends, keeps that shape.

A document's outline is kept in the same way, as a path of section numbers, so that one draw gives both.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_KEPT, _POINTS, _NEAREST = 256, 64, 16


def _stretched(path: Tensor, count: int) -> Tensor:
    """By repeating or dropping latents: a mean of two sentences' latents is like neither. The ends stay."""
    stretched = path[((torch.arange(count) + 0.5) * len(path) / count).long()]
    stretched[-1], stretched[0] = path[-1], path[0]
    return stretched


class TrainingPaths(nn.Module):
    """Latents of training documents of every length, and none of their text. It stays on the CPU."""

    paths: Tensor
    lengths: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("paths", torch.zeros(_KEPT, _POINTS, size, dtype=torch.bfloat16))
        self.register_buffer("lengths", torch.ones(_KEPT, dtype=torch.long))

    @classmethod
    def of(cls, documents: Sequence[Tensor]) -> "TrainingPaths":
        ordered, fitted = sorted(documents, key=len), cls(documents[0].shape[1])
        kept = [ordered[(2 * place + 1) * len(ordered) // (2 * _KEPT)] for place in range(_KEPT)]
        fitted.paths.copy_(torch.stack([_stretched(path, _POINTS) for path in kept]))
        fitted.lengths.copy_(torch.tensor(list(map(len, kept))))
        return fitted

    def draw(self, count: int, uniform: float) -> Tensor:
        """`count` latents, along one of the paths that are nearest to that length."""
        gaps = (self.lengths - count).abs()
        near = (gaps <= gaps.kthvalue(_NEAREST).values).nonzero()[:, 0]
        chosen = near[int(uniform * len(near))]
        own = _stretched(self.paths[chosen].double(), min(int(self.lengths[chosen]), _POINTS))
        return _stretched(own, count)
