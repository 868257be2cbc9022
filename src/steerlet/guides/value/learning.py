"""How U is learned. With s(v) = ⟨U h, e(v)⟩ and s̄ its mean under the LM, the loss at each token of a rollout is

    ½ Var s(v) − A · (s(token) − s̄),

where A is the token's return less a baseline ⟨w, h⟩. Its minimum is the advantage, as that of least squares is. But the
variance, which is twice the KL that a small shift costs, is taken over many draws and not only the sampled token.

Perplexity pays most for shifts of unlikely tokens, so the variance may weigh each draw by p ^ −caution.
"""

import torch
from torch import Tensor, nn

from steerlet.guides.value.guide import LowRank

# In units of the median variance of a coordinate. Only the few directions far above that are damped:
# blowing up the others lets in more noise than signal.
_STATE_RIDGE, _TOKEN_RIDGE = 100.0, 30.0


def _whitening(moment: Tensor, ridge: float) -> Tensor:
    variances, axes = torch.linalg.eigh(moment.cpu().double())
    floor = ridge * moment.diagonal().median().cpu() + 1e-12
    return (axes * (variances.clamp(min=0) + floor).rsqrt() @ axes.T).to(moment.device, torch.float32)


class ValueNetwork(nn.Module):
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
        self.baseline = nn.Parameter(torch.zeros(width))
        self.register_buffer("of_states", torch.eye(width))
        self.register_buffer("of_tokens", torch.eye(width))
        self.register_buffer("is_whitened", torch.tensor(False))
        self.register_buffer("gain", torch.tensor(0.0))

    @torch.no_grad()
    def whiten(self, state_mean: Tensor, state_moment: Tensor, token_covariance: Tensor) -> None:
        self.of_states.copy_(_whitening(state_moment, _STATE_RIDGE))
        self.of_tokens.copy_(_whitening(token_covariance, _TOKEN_RIDGE))
        mean = state_mean @ self.of_states
        self.down[:, 0] = mean / mean.square().sum().clamp(min=0.1)
        self.is_whitened.fill_(True)

    def low_rank(self, gain: float | Tensor) -> LowRank:
        return LowRank(self.of_states @ self.down, gain * self.of_tokens @ self.up)

    def forward(self, table: Tensor, states: Tensor, tokens: Tensor, alternatives: Tensor) -> tuple[Tensor, ...]:
        """At each position: s(token) − s̄, each alternative's (s − s̄)², and the baseline. It reads few rows of E."""
        whitened = states @ self.of_states
        ids, places = torch.cat([tokens[..., None], alternatives], dim=-1).unique(return_inverse=True)
        factors = nn.functional.embedding(places, table[ids].float() @ (self.of_tokens @ self.up))
        shifts = (factors * (whitened @ self.down)[..., None, :]).sum(-1)
        shifts = shifts - shifts[..., 1:].mean(-1, keepdim=True)
        return shifts[..., 0], shifts[..., 1:].square(), whitened @ self.baseline
