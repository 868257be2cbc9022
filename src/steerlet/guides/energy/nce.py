"""Conditional noise-contrastive estimation (Deng et al., ICLR 2020, arXiv 2004.11714).

Scores are s = −E, as [prefixes, 1 + negatives], with the real continuation first.
"""

import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc


def nce_loss(scores: Tensor) -> Tensor:
    """softplus(−s(real)) + mean softplus(s(sampled)). At its optimum, s = log p_data − log P."""
    return F.softplus(-scores[:, 0]).mean() + F.softplus(scores[:, 1:]).mean()


def ranking_loss(scores: Tensor) -> Tensor:
    """Ranking NCE (Ma and Collins, 2018). At its optimum s is the same log-ratio, up to a constant for each prefix."""
    return -scores.log_softmax(1)[:, 0].mean()


def ranking_metrics(scores: Tensor) -> dict[str, Tensor]:
    return {"loss": ranking_loss(scores.detach().double()), "pair_accuracy": nce_metrics(scores)["pair_accuracy"]}


def nce_metrics(scores: Tensor) -> dict[str, Tensor]:
    """How well scores tell real from sampled. Chance is 0.5 for the three shares, whatever the number of negatives."""
    scores = scores.detach().double()
    real, sampled = scores[:, :1], scores[:, 1:]

    def share_positive(x: Tensor) -> Tensor:  # A tie counts half.
        return (x.sign().mean() + 1) / 2

    is_real = scores.new_zeros(scores.shape).long()
    is_real[:, 0] = 1
    # Ranks, since torchmetrics would put scores through a sigmoid, which ties the confident ones.
    ranks = scores.unique(return_inverse=True)[1] / scores.numel()
    return {
        "loss": nce_loss(scores),
        "accuracy": (share_positive(real) + share_positive(-sampled)) / 2,
        "pair_accuracy": share_positive(real - sampled),
        "auroc": binary_auroc(ranks.flatten(), is_real.flatten(), validate_args=False),
        "energy_real": -real.mean(),
        "energy_sampled": -sampled.mean(),
    }
