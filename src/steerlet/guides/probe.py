"""A linear probe: a classifier of texts, on the mean of the unsteered LM's hidden states."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply, teacher_force

_FOLDS = 8
_REPLIES_AT_ONCE = 32
# The best of several layers seldom passes so many standard errors by luck.
_STANDARD_ERRORS = 3.5


def mean_states(lm: FrozenLM, replies: Sequence[Reply], layers: Sequence[int]) -> Tensor:
    """Each reply's mean hidden state at those layers, as [replies, layers, width].

    A context is left out, and with it the first position, whose state is far larger.
    """
    means = []
    with lm.running():
        for start in range(0, len(replies), _REPLIES_AT_ONCE):
            means.append(teacher_force(lm, replies[start : start + _REPLIES_AT_ONCE], pools=layers).means)
        return torch.cat(means)


def _discriminant(features: Tensor, is_target: Tensor) -> Tensor:
    """Fisher's linear discriminant, as [width + 1]: its weights, and then its bias.

    The weights are Σ⁻¹ (μ₁ − μ₀), with the covariance Σ within the classes shrunk halfway to its diagonal. Once each
    column has a variance of 1, that Σ is in proportion to I + XᵀX.
    """
    class_means = torch.stack([features[is_target].mean(0), features[~is_target].mean(0)])  # [2, width]
    target_mean, other_mean = class_means
    centred = features - torch.where(is_target[:, None], target_mean, other_mean)
    scale = centred.std(0).clamp(min=1e-6)
    centred = centred / scale / len(centred) ** 0.5  # X, as [texts, width]
    gap = (target_mean - other_mean) / scale  # g
    # There are fewer texts than dimensions, so by Woodbury's identity: (I + XᵀX)⁻¹ g = g − Xᵀ (I + XXᵀ)⁻¹ X g
    gram = torch.eye(len(centred)).to(gap) + centred @ centred.T  # [texts, texts]
    weights = (gap - centred.T @ torch.linalg.solve(gram, centred @ gap)) / scale
    bias = -(weights @ class_means.mean(0))  # So that 0 lies halfway between the classes
    return torch.cat([weights, bias[None]])


def position(probe: Tensor, features: Tensor) -> Tensor:
    """Where texts lie along a probe [width + 1]. On average, unseen texts of its two ends lie at 1 and −1."""
    weights = probe[:-1]
    bias = probe[-1]
    return features @ weights + bias


def auroc(scores: Tensor, is_target: Tensor) -> Tensor:
    """The chance that a target outscores another text, with a tie as half. It is ½ where one side has no text."""
    margins = scores[is_target, None] - scores[~is_target]  # [targets, others]
    mean_sign = margins.sign().mean().nan_to_num(0)
    return (mean_sign + 1) / 2


class FittedProbe(NamedTuple):
    """A probe's `weights` [width + 1], and each text's `held_out` position, from the fold that did not see it."""

    weights: Tensor
    held_out: Tensor
    auroc: float


def fit_probe(features: Tensor, is_target: Tensor, examples: Tensor) -> FittedProbe:
    """A probe for `features` [texts, width], with its cross-validation.

    `examples` [texts] numbers the example that each text came from. The texts of one example share a fold.
    """
    features = features.cpu().double()
    held_out = torch.zeros(len(features), dtype=torch.float64)
    for fold in range(_FOLDS):
        is_out = examples % _FOLDS == fold
        probe = _discriminant(features[~is_out], is_target[~is_out])
        held_out[is_out] = position(probe, features[is_out])
    gap = held_out[is_target].mean() - held_out[~is_target].mean()
    scale = 2 / gap.clamp(min=1e-12)  # It puts the held-out means at 1 and −1.
    weights = _discriminant(features, is_target) * scale
    return FittedProbe(weights.float(), (held_out * scale).float(), float(auroc(held_out, is_target)))


def chance_auroc(targets: int, others: int) -> float:
    """The AUROC that a probe must pass to be better than luck, on so many texts of each side."""
    # The variance of Mann and Whitney's U / (n₁ n₂), where the two sides are alike: (n₁ + n₂ + 1) / (12 n₁ n₂)
    variance = (targets + others + 1) / (12 * targets * others)
    return 0.5 + _STANDARD_ERRORS * variance**0.5
