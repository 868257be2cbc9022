"""How U is learned. With s(v) = ⟨U h, e(v)⟩ and s̄ its mean under the LM, the loss at each token of a rollout is

    ½ Var s(v) − A · (s(token) − s̄),

where A is the token's return less a baseline ⟨w, h⟩. Its minimum is the advantage, as that of least squares is. But the
variance, which is twice the KL that a small shift costs, is taken over many draws and not only the sampled token.

Perplexity pays most for shifts of unlikely tokens, so the variance may weigh each draw by p ^ −caution.
"""

import torch
from torch import Tensor, nn

from steerlet.generation.whitened import WhitenedShift


class ValueNetwork(WhitenedShift):
    def __init__(self, width: int, rank: int) -> None:
        super().__init__(width, rank)
        self.baseline = nn.Parameter(torch.zeros(width))

    def forward(self, table: Tensor, states: Tensor, tokens: Tensor, alternatives: Tensor) -> tuple[Tensor, ...]:
        """At each position: s(token) − s̄, each alternative's (s − s̄)², and the baseline."""
        shifts = self.shifts(table, states, tokens, alternatives)
        return shifts[..., 0], shifts[..., 1:].square(), states @ self.of_states @ self.baseline
