"""The student's losses, for each token. `teacher` and `student` are log-probabilities [tokens, vocabulary]."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from steerlet.models.settings import MinP, Sampling

#: What a token that the teacher rules out counts as, in the reverse KL
_LEAST_LOG_PROBABILITY = -30.0


def divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """KL(teacher ‖ student) = Σ p · (log p − log q), [tokens]. A token that the teacher rules out adds nothing."""
    finite_teacher = teacher.nan_to_num(neginf=0)  # 0 · −∞ would be NaN.
    return (teacher.exp() * (finite_teacher - student)).sum(-1)


def reverse_divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """KL(student ‖ teacher) = Σ q · (log q − log p), [tokens]. A ruled-out token costs much, and not infinitely."""
    finite_teacher = teacher.clamp(min=_LEAST_LOG_PROBABILITY)
    return (student.exp() * (student - finite_teacher)).sum(-1)


def _is_filtered_out(logits: Tensor, sampling: Sampling) -> Tensor:
    """Whether the sampler's filters remove each token, [tokens, vocabulary]."""
    # A top-k of 1 is greedy decoding. It would leave the chosen token no rival, and so no gradient.
    if sampling.top_k > 1:
        logits = TopKLogitsWarper(sampling.top_k)(None, logits)
    if sampling.top_p < 1:
        logits = TopPLogitsWarper(sampling.top_p)(None, logits)
    if isinstance(sampling, MinP) and sampling.min_p > 0:
        logits = MinPLogitsWarper(sampling.min_p)(None, logits)
    return logits.isneginf()


def sampled_nats(student: Tensor, tokens: Tensor, sampling: Sampling) -> Tensor:
    """−log q of each of `tokens` under the sampler that drew it, [tokens]. The token itself is never filtered out.

    Plain likelihood would learn the sampler's cut as a sharper distribution, which the sampler would then cut again.
    """
    logits = student / sampling.temperature
    is_out = _is_filtered_out(logits.detach(), sampling)
    is_out = is_out.scatter(1, tokens[:, None], False)
    return F.cross_entropy(logits.masked_fill(is_out, -torch.inf), tokens, reduction="none")
