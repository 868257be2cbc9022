"""A voice's losses: a likelihood, and noise-contrastive estimation (NCE) of real text against the adapter's samples.

Let r be the adapter q as it was when the negatives were drawn. The score of a text is Δ = log q − log r, summed over
its tokens, and at the optimum r · exp Δ is the writer's distribution (Direct Discriminative Optimization, Zheng et al.,
2025). Likelihood alone never sees what the model writes, such as its loops.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

#: α. Δ sums a hundred tokens or so, and would saturate the logistic at once.
_SCALE = 0.05
#: The least probability that is left to divide by, once the spared tokens are set aside
_LEAST_REST = 1e-3


def nce_losses(real_scores: Tensor, sample_scores: Tensor) -> Tensor:
    """softplus(−α Δ(real)) + softplus(α Δ(sample)), for each pair of a real text and a sample.

    That is the binary NCE of residual energy models (Deng et al., 2020), with −α Δ as the energy.
    """
    return F.softplus(-_SCALE * real_scores) + F.softplus(_SCALE * sample_scores)


def sparing_log_probs(log_q: Tensor, tokens: Tensor, spared: Tensor) -> Tensor:
    """The log-probability of each of `tokens` [N], as if none of the others in its row of `spared` could be drawn.

        log q(token) − log(1 − Σ q(other spared token))

    A text names its subject less often than a chat model does, so plain likelihood would learn to avoid the words of
    the request. Under this one, nothing is gained by lowering them. `log_q` is [N, vocabulary], and `spared` is
    [N, count], with −1 as padding.
    """
    # One gather serves both, since the backward pass of each would fill a tensor as large as `log_q`.
    ids = torch.cat([tokens[:, None], spared.clamp(min=0)], 1)  # [N, 1 + count]
    gathered = log_q.gather(1, ids)
    token_log_probs = gathered[:, 0]
    spared_probs = gathered[:, 1:].exp()

    is_other = (spared >= 0) & (spared != tokens[:, None])
    rest = 1 - spared_probs.where(is_other, 0).sum(1)
    return token_log_probs - rest.clamp(min=_LEAST_REST).log()
