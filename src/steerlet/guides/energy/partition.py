"""Estimates of a residual energy's log Z, and the bound that needs none. Scores are s = −E, along the last axis."""

import math

import torch
from torch import Tensor

from steerlet.generation.particles import effective_size

_LEAST_EFFECTIVE_SAMPLES = 10


def log_mean_exp(scores: Tensor) -> Tensor:
    """T_n, which is too low on average, and so flatters the model."""
    return scores.double().logsumexp(-1) - math.log(scores.shape[-1])


def leave_one_out(scores: Tensor) -> Tensor:
    """T_{n−1} without each score. By two scans, since subtracting from the total cancels when one dominates."""
    scores = scores.double()
    nothing = torch.full_like(scores[..., :1], -torch.inf)
    before = torch.cat([nothing, scores[..., :-1].logcumsumexp(-1)], dim=-1)
    after = torch.cat([nothing, scores[..., 1:].flip(-1).logcumsumexp(-1)], dim=-1).flip(-1)
    return before.logaddexp(after) - math.log(scores.shape[-1] - 1)


def upper_estimate(scores: Tensor) -> Tensor:
    """(2n − 1) T_n − 2(n − 1) T_{n−1}, which is above log Z on average only once n is large."""
    n = scores.shape[-1]
    return (2 * n - 1) * log_mean_exp(scores) - 2 * (n - 1) * leave_one_out(scores).mean(-1)


def bound_gain(real: Tensor, sampled: Tensor) -> Tensor:
    """s(y) − log mean exp s, over a pool of the real y and n − 1 samples.

    By Jensen, its mean is at most log q_n(y) − log P(y), for the sampler q_n that draws from a pool of n. It never
    passes log n.
    """
    return real - log_mean_exp(torch.cat([real[..., None], sampled], dim=-1))


def too_few(scores: Tensor) -> bool:
    """Whether log Z cannot be trusted. `scores` are [windows, 1 + n], with the real continuation first.

    Importance sampling needs about exp KL(joint ‖ P) samples. For a good energy, the real text's gain is that KL.
    """
    gain = float((scores[:, 0] - log_mean_exp(scores[:, 1:])).mean())
    is_thin = float(effective_size(scores[:, 1:]).median()) < _LEAST_EFFECTIVE_SAMPLES
    return is_thin or gain > math.log(scores.shape[1] - 1) - 1
