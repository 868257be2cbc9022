"""The student's losses, for each token."""

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from steerlet.models.settings import Sampling

_LEAST_LOG_PROBABILITY = -30.0


def divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """KL(teacher ‖ student), from log-probabilities. A token that the teacher rules out adds nothing."""
    return (teacher.exp() * (teacher.nan_to_num(neginf=0) - student)).sum(-1)


def sampled_nats(student: Tensor, tokens: Tensor, sampling: Sampling) -> Tensor:
    """−log p of each token under the sampler that drew it, which is never let rule the token itself out.

    Plain likelihood would learn the sampler's cut as a sharper distribution, which the sampler would then cut again.
    """
    logits = student / sampling.temperature
    filters = [TopKLogitsWarper(sampling.top_k)] if sampling.top_k > 1 else []
    filters += [TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []
    filters += [MinPLogitsWarper(min_p)] if (min_p := getattr(sampling, "min_p", 0)) else []
    kept = logits.detach()
    for one in filters:
        kept = one(None, kept)
    is_out = kept.isneginf().scatter(1, tokens[:, None], False)
    return torch.nn.functional.cross_entropy(logits.masked_fill(is_out, -torch.inf), tokens, reduction="none")


def reverse_divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """KL(student ‖ teacher). A token that the teacher rules out costs much, and not infinitely."""
    return (student.exp() * (student - teacher.clamp(min=_LEAST_LOG_PROBABILITY))).sum(-1)
