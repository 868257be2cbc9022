"""Standardising. An LM's features differ in scale by orders of magnitude, and latents have no scale of their own."""

from typing import Self

import torch
from torch import Tensor, nn


def moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and scale. A column that hardly varies is not blown up."""
    deviation, mean = torch.std_mean(rows, dim=0, correction=0)
    return mean, deviation.clamp(min=0.1 * float(deviation.median()) + 1e-6)


class Standardised(nn.Module):
    mean: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def fit(self, rows: Tensor) -> Self:
        self.mean, self.scale = (value.to(self.mean) for value in moments(rows))
        return self

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) / self.scale
