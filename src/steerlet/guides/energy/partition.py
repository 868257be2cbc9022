"""Estimates of a residual energy's log Z, and a bound on its likelihood that needs none.

Z(c) = E[exp s(c, y)], over the LM's continuations y of a prefix c. The two estimates are those of Deng et al. (ICLR
2020, arXiv 2004.11714). Scores are s = −E, with the n samples of a prefix along the last axis.
"""

import math

import torch
from torch import Tensor

from steerlet.generation.particles import effective_size

_LEAST_EFFECTIVE_SAMPLES = 10


def log_mean_exp(scores: Tensor) -> Tensor:
    """The lower estimate of log Z, T_n = log mean exp s. It is too low on average, and so flatters the model."""
    return scores.double().logsumexp(-1) - math.log(scores.shape[-1])


def leave_one_out(scores: Tensor) -> Tensor:
    """T_{n−1} with each score left out in turn, in the shape of `scores`."""
    scores = scores.double()
    # log Σ exp s before each place, and after it. Subtracting from the total would cancel when one score dominates.
    empty_sum = torch.full_like(scores[..., :1], -torch.inf)
    from_start = scores[..., :-1].logcumsumexp(-1)
    from_end = scores[..., 1:].flip(-1).logcumsumexp(-1)
    before = torch.cat([empty_sum, from_start], dim=-1)
    after = torch.cat([empty_sum, from_end], dim=-1).flip(-1)
    return before.logaddexp(after) - math.log(scores.shape[-1] - 1)


def upper_estimate(scores: Tensor) -> Tensor:
    """The upper estimate of log Z, (2n − 1) T_n − 2(n − 1) T_{n−1}. It is too high on average only once n is large."""
    n = scores.shape[-1]
    return (2 * n - 1) * log_mean_exp(scores) - 2 * (n - 1) * leave_one_out(scores).mean(-1)


def bound_gain(real: Tensor, sampled: Tensor) -> Tensor:
    """The real-in-pool bound, s(y) − log mean exp s, over a pool of the real y and n − 1 samples.

    By Jensen, its mean is at most log q_n(y) − log P(y), for the sampler q_n that draws from a pool of n (after Lawson
    et al., 2019, arXiv 1910.14265). It never passes log n.
    """
    pool = torch.cat([real[..., None], sampled], dim=-1)
    return real - log_mean_exp(pool)


def too_few(scores: Tensor) -> bool:
    """Whether the samples are too few to estimate log Z. `scores` are [windows, 1 + n], with the real one first."""
    real = scores[:, 0]
    sampled = scores[:, 1:]
    if float(effective_size(sampled).median()) < _LEAST_EFFECTIVE_SAMPLES:
        return True
    # Importance sampling needs about exp KL(joint ‖ P) samples, and one nat more is asked for. For a good energy, the
    # real text's gain is that KL.
    gain = float((real - log_mean_exp(sampled)).mean())
    return gain > math.log(sampled.shape[1]) - 1
