"""The student's losses, for each token."""

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from steerlet.models.settings import Sampling

_MOST_ADVANTAGE, _LEAST_LOG_PROBABILITY = 8.0, -30.0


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


def finite(scores: Tensor) -> Tensor:
    """[prompts, texts]. A text that is ruled out scores well below the worst of its prompt's others."""
    worst = scores.nan_to_num(neginf=torch.inf).amin(1, keepdim=True).nan_to_num(posinf=0)
    return scores.maximum(worst - _MOST_ADVANTAGE)


def advantages(scores: Tensor) -> Tensor:
    """Each text's score less the mean of its prompt's other texts (Kool et al., 2019).

    A teacher that resamples by s approaches π ∝ p · exp(s), and KL(q ‖ π) = KL(q ‖ p) − E_q[s] + log Z. The last
    but one has the gradient −E_q[advantage · ∇ log q].
    """
    scores, count = finite(scores), scores.shape[1]
    return ((scores - scores.mean(1, keepdim=True)) * count / (count - 1)).clamp(-_MOST_ADVANTAGE, _MOST_ADVANTAGE)
