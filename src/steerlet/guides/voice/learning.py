"""The first paper's loss, for an adapter: noise-contrastive estimation of real text against the adapter's own samples.

Let r be the adapter q as it was when the negatives were drawn. The score of a text is Δ = log q − log r, summed over
its tokens, and at the optimum r · exp Δ is the writer's distribution (Direct Discriminative Optimization, Zheng et al.,
2025). Likelihood alone never sees what the model writes, such as its loops.
"""

import torch.nn.functional as F
from torch import Tensor

#: Δ sums a hundred tokens or so, and would saturate the logistic at once.
_SCALE = 0.05


def nce_losses(real_scores: Tensor, sample_scores: Tensor) -> Tensor:
    """For each pair of a real text and a sample."""
    return F.softplus(-_SCALE * real_scores) + F.softplus(_SCALE * sample_scores)
