"""Plans that follow the paths of training documents.

Real documents are not Brownian bridges. One that goes from an abstract through a history to a census leaves the
straight line in the same way as all the others, and a bridge, whose mean is that line, seldom finds the history. A path
that a training document took, stretched to the wanted length and tilted to given ends, keeps that shape.

A document's outline is kept in the same way, as a path of section numbers, so that one draw gives both.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_STORED_PATHS = 256
_POINTS = 64  # Each is stored at this length.
_NEAREST = 16  # A draw is among at least so many paths, those nearest in length.


def _stretched(path: Tensor, count: int) -> Tensor:
    """A path with `count` latents, and the same ends.

    Latents are repeated or dropped, since a mean of two sentences' latents is like neither.
    """
    sources = (torch.arange(count) + 0.5) * len(path) / count
    stretched = path[sources.long()]
    stretched[-1] = path[-1]
    stretched[0] = path[0]  # Second, so that a path of one latent is the start.
    return stretched


class TrainingPaths(nn.Module):
    """Latents of training documents of every length, and none of their text. It stays on the CPU."""

    paths: Tensor
    lengths: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("paths", torch.zeros(_STORED_PATHS, _POINTS, size, dtype=torch.bfloat16))
        self.register_buffer("lengths", torch.ones(_STORED_PATHS, dtype=torch.long))

    @classmethod
    def of(cls, documents: Sequence[Tensor]) -> "TrainingPaths":
        """A sample of documents' paths [sentences, d], evenly spaced in their order by length."""
        by_length = sorted(documents, key=len)
        chosen = []
        for place in range(_STORED_PATHS):
            middle_of_share = (2 * place + 1) * len(by_length) // (2 * _STORED_PATHS)
            chosen.append(by_length[middle_of_share])
        fitted = cls(documents[0].shape[1])
        fitted.paths.copy_(torch.stack([_stretched(path, _POINTS) for path in chosen]))
        fitted.lengths.copy_(torch.tensor([len(path) for path in chosen]))
        return fitted

    def draw(self, count: int, uniform: float) -> Tensor:
        """`count` latents, along one of the paths that are nearest to that length. `uniform` in [0, 1) picks it."""
        distances = (self.lengths - count).abs()
        nearest = (distances <= distances.kthvalue(_NEAREST).values).nonzero()[:, 0]
        chosen = nearest[int(uniform * len(nearest))]
        # Back to its own length first, so that each of its sentences is stretched alike.
        original = _stretched(self.paths[chosen].double(), min(int(self.lengths[chosen]), _POINTS))
        return _stretched(original, count)
