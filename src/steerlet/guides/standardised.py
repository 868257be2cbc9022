"""Standardising. An LM's features differ in scale by orders of magnitude, and latents have no scale of their own."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

# A column that hardly varies is not blown up: its scale is at least this share of the median column's.
_LEAST_SHARE_OF_MEDIAN = 0.1
_LEAST_SCALE = 1e-6


class Moments(NamedTuple):
    """Each column's mean, and the scale to divide it by."""

    mean: Tensor
    scale: Tensor


def moments(rows: Tensor) -> Moments:
    """The moments of `rows` [rows, columns]."""
    deviation, mean = torch.std_mean(rows, dim=0, correction=0)
    floor = _LEAST_SHARE_OF_MEDIAN * float(deviation.median()) + _LEAST_SCALE
    return Moments(mean, deviation.clamp(min=floor))


class Standardised(nn.Module):
    """A layer that gives (rows − mean) / scale. Until `fit`, it changes nothing."""

    mean: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def fit(self, rows: Tensor) -> Self:
        mean, scale = moments(rows)
        self.mean = mean.to(self.mean)
        self.scale = scale.to(self.mean)
        return self

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) / self.scale
