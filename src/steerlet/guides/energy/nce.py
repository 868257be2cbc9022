"""Conditional noise-contrastive estimation (Deng et al., ICLR 2020, arXiv 2004.11714).

Scores are s = −E, as [prefixes, 1 + negatives], with the real continuation first.
"""

import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc


def nce_loss(scores: Tensor) -> Tensor:
    """The binary NCE loss, softplus(−s(real)) + mean softplus(s(sampled)). At its optimum, s = log p_data − log P."""
    real = scores[:, 0]
    sampled = scores[:, 1:]
    return F.softplus(-real).mean() + F.softplus(sampled).mean()


def ranking_loss(scores: Tensor) -> Tensor:
    """The ranking NCE loss, −log (exp s(real) / Σ exp s), over each prefix's continuations (Ma and Collins, 2018).

    At its optimum s is the same log-ratio as in `nce_loss`, up to a constant for each prefix.
    """
    return -scores.log_softmax(1)[:, 0].mean()


def ranking_metrics(scores: Tensor) -> dict[str, Tensor]:
    """The metrics that a constant for each prefix does not change, as ranking NCE leaves that constant free."""
    return {"loss": ranking_loss(scores.detach().double()), "pair_accuracy": nce_metrics(scores)["pair_accuracy"]}


def _share_positive(margins: Tensor) -> Tensor:
    """The share of margins above 0. A tie counts half."""
    return (margins.sign().mean() + 1) / 2


def nce_metrics(scores: Tensor) -> dict[str, Tensor]:
    """How well scores tell real from sampled. Chance is 0.5 for the three shares, whatever the number of negatives."""
    scores = scores.detach().double()
    real = scores[:, :1]
    sampled = scores[:, 1:]
    is_real = scores.new_zeros(scores.shape).long()
    is_real[:, 0] = 1
    # AUROC is given ranks, since torchmetrics would put scores through a sigmoid, which ties the confident ones.
    _, ranks = scores.unique(return_inverse=True)
    ranks = ranks / scores.numel()
    return {
        "loss": nce_loss(scores),
        "accuracy": (_share_positive(real) + _share_positive(-sampled)) / 2,
        "pair_accuracy": _share_positive(real - sampled),
        "auroc": binary_auroc(ranks.flatten(), is_real.flatten(), validate_args=False),
        "energy_real": -real.mean(),
        "energy_sampled": -sampled.mean(),
    }
