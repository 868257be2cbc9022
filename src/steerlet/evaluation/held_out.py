"""Metrics over a held-out split that come out the same on any number of ranks."""

from collections.abc import Callable

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

PADDING_ROW = -1


class HeldOut(Metric):
    """A metric that gathers every row's values from all ranks, drops padding, and summarises them in row order."""

    full_state_update = False
    rows: list[Tensor]
    values: list[Tensor]

    def __init__(self, summarise: Callable[[Tensor], dict[str, Tensor]]) -> None:
        super().__init__()
        self.summarise = summarise
        self.add_state("rows", [], dist_reduce_fx="cat")
        self.add_state("values", [], dist_reduce_fx="cat")

    def update(self, rows: list[int] | None, values: Tensor) -> None:
        """Add a batch's `values` [examples, …].

        `rows` are the examples' places in the split, which a batch of ours holds. With none, every example counts.
        """
        if not rows:
            rows = [0] * len(values)
        self.rows.append(torch.tensor(rows, device=values.device))
        self.values.append(values.detach().float())

    def compute(self) -> dict[str, Tensor]:
        rows, order = dim_zero_cat(self.rows).sort(stable=True)
        order = order[rows != PADDING_ROW]
        values = dim_zero_cat(self.values)[order]
        self.gathered = values
        return {**self.summarise(values), "rows": values.new_tensor(len(values))}
