"""How the U of an output shift is held while it learns."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from steerlet.generation.output_shift import LowRank

# In units of the median variance of a coordinate. Only the few directions far above that are damped:
# blowing up the others lets in more noise than signal.
_STATE_RIDGE, _TOKEN_RIDGE = 100.0, 30.0


def _whitening(moment: Tensor, ridge: float) -> Tensor:
    variances, axes = torch.linalg.eigh(moment.cpu().double())
    floor = ridge * moment.diagonal().median().cpu() + 1e-12
    return (axes * (variances.clamp(min=0) + floor).rsqrt() @ axes.T).to(moment.device, torch.float32)


class WhitenedShift(nn.Module):
    """U in whitened coordinates, in which one learning rate suits every LM. States are not centred: U has no bias, so
    that it can be merged, and their mean serves as one.
    """

    of_states: Tensor
    of_tokens: Tensor
    is_whitened: Tensor
    gain: Tensor

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down, self.up = nn.Parameter(torch.randn(width, rank) / width**0.5), nn.Parameter(torch.zeros(width, rank))
        self.register_buffer("of_states", torch.eye(width))
        self.register_buffer("of_tokens", torch.eye(width))
        self.register_buffer("is_whitened", torch.tensor(False))
        self.register_buffer("gain", torch.tensor(0.0))

    @torch.no_grad()
    def whiten(
        self, table: Tensor, states: Tensor, alternatives: Tensor, mean_over_ranks: Callable[..., Tensor]
    ) -> None:
        """By the moments of some states [N, width], and of the rows of the tokens drawn after each [N, count]."""
        rows, count = table[alternatives[:, ::8]].float(), states.new_tensor(len(states))
        rows = (rows - rows.mean(1, keepdim=True)).flatten(0, 1)
        totals = (states.sum(0), states.T @ states, rows.T @ rows * len(states) / len(rows))
        state_mean, state_moment, token_covariance = (mean_over_ranks(total, count) for total in totals)
        self.of_states.copy_(_whitening(state_moment, _STATE_RIDGE))
        self.of_tokens.copy_(_whitening(token_covariance, _TOKEN_RIDGE))
        mean = state_mean @ self.of_states
        self.down[:, 0] = mean / mean.square().sum().clamp(min=0.1)
        self.is_whitened.fill_(True)

    def low_rank(self, gain: float | Tensor) -> LowRank:
        return LowRank(self.of_states @ self.down, gain * self.of_tokens @ self.up)

    def shifts(self, table: Tensor, states: Tensor, tokens: Tensor, alternatives: Tensor) -> Tensor:
        """[..., 1 + count]: s of each token and of its alternatives, less the latter's mean. It reads few rows of E."""
        ids, places = torch.cat([tokens[..., None], alternatives], dim=-1).unique(return_inverse=True)
        factors = nn.functional.embedding(places, table[ids].float() @ (self.of_tokens @ self.up))
        shifts = (factors * (states @ self.of_states @ self.down)[..., None, :]).sum(-1)
        return shifts - shifts[..., 1:].mean(-1, keepdim=True)
