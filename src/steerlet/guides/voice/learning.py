"""The first paper's loss, for an adapter: noise-contrastive estimation of real text against the adapter's own samples.

Let r be the adapter q as it was when the negatives were drawn. The score of a text is Δ = log q − log r, summed over
its tokens, and at the optimum r · exp Δ is the writer's distribution (Direct Discriminative Optimization, Zheng et al.,
2025). Likelihood alone never sees what the model writes, such as its loops.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

#: Δ sums a hundred tokens or so, and would saturate the logistic at once.
_SCALE = 0.05
_LEAST_REST = 1e-3


def nce_losses(real_scores: Tensor, sample_scores: Tensor) -> Tensor:
    """For each pair of a real text and a sample."""
    return F.softplus(-_SCALE * real_scores) + F.softplus(_SCALE * sample_scores)


def sparing_log_probs(log_q: Tensor, tokens: Tensor, spared: Tensor) -> Tensor:
    """[N]: log q of each of `tokens`, as if none of the others in its row of `spared` [N, count] could be drawn.

    A text names its subject less often than a chat model does, so plain likelihood would learn to avoid the words of
    the request. Under this one, nothing is gained by lowering them. In `spared`, −1 is padding.
    """
    gathered = log_q.gather(1, torch.cat([tokens[:, None], spared.clamp(min=0)], 1))
    is_other = (spared >= 0) & (spared != tokens[:, None])
    of_others = (gathered[:, 1:].exp() * is_other).sum(1)
    return gathered[:, 0] - (1 - of_others).clamp(min=_LEAST_REST).log()
