"""A linear probe: a classifier of texts, on the mean of the unsteered LM's hidden states."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply, force

_FOLDS = 8
_REPLIES_AT_ONCE = 32


def mean_states(lm: FrozenLM, replies: Sequence[Reply], layers: Sequence[int]) -> Tensor:
    """[replies, layers, width]. A context is left out, and with it the first position, whose state is far larger."""
    with lm.running():
        runs = (replies[start : start + _REPLIES_AT_ONCE] for start in range(0, len(replies), _REPLIES_AT_ONCE))
        return torch.cat([force(lm, some, pools=layers).means for some in runs])


def _ridge(features: Tensor, is_target: Tensor) -> Tensor:
    """[width + 1]: Fisher's discriminant, with the covariance shrunk halfway to its diagonal."""
    ends = torch.stack([features[is_target].mean(0), features[~is_target].mean(0)])
    within = features - ends[(~is_target).long()]
    scale = within.std(0).clamp(min=1e-6)
    within, gap = within / scale / len(within) ** 0.5, (ends[0] - ends[1]) / scale
    # (I + XᵀX)⁻¹ g by Woodbury's identity, since there are fewer texts than dimensions.
    weights = (
        gap - within.T @ torch.linalg.solve(torch.eye(len(within)).to(gap) + within @ within.T, within @ gap)
    ) / scale
    return torch.cat([weights, -(weights @ ends.mean(0))[None]])


def position(probe: Tensor, features: Tensor) -> Tensor:
    """Where texts lie along a direction. On average, unseen texts of its two ends lie at 1 and −1."""
    return features @ probe[:-1] + probe[-1]


def auroc(scores: Tensor, is_target: Tensor) -> Tensor:
    """It is ½ where one side has no text."""
    return ((scores[is_target, None] - scores[~is_target]).sign().mean().nan_to_num(0) + 1) / 2


class Fitted(NamedTuple):
    """A probe's `weights` [width + 1], and each text's `held_out` position, from the fold that did not see it."""

    weights: Tensor
    held_out: Tensor
    auroc: float


def fit_probe(features: Tensor, is_target: Tensor, examples: Tensor) -> Fitted:
    """From `features` [texts, width]. The texts of one of `examples` share a fold of the cross-validation."""
    features = features.cpu().double()
    held_out = torch.zeros(len(features), dtype=torch.float64)
    for fold in range(_FOLDS):
        is_out = examples % _FOLDS == fold
        held_out[is_out] = position(_ridge(features[~is_out], is_target[~is_out]), features[is_out])
    gap = held_out[is_target].mean() - held_out[~is_target].mean()
    scale = 2 / gap.clamp(min=1e-12)
    weights = _ridge(features, is_target) * scale
    return Fitted(weights.float(), (held_out * scale).float(), float(auroc(held_out, is_target)))


def chance_auroc(targets: int, others: int) -> float:
    """What the best of several layers seldom passes by luck: 3.5 standard errors of Mann and Whitney's U over ½."""
    return 0.5 + 3.5 * ((targets + others + 1) / (12 * targets * others)) ** 0.5
