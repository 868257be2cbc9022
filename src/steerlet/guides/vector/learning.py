"""The losses of a pair of vectors, one toward each end of a direction.

As in RePS (Wu et al., 2025) and GeDi (Krause et al., 2021), a text should be likelier under the vector of its own end
than under the other. A penalty on everyday replies keeps each vector near the plain LM.

A text's sign is 1 if it lies at the first vector's end, and −1 if at the second's.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply, log_likelihoods, teacher_force

#: In nats a token. The preference loss fades once a text's log-ratio is this far on its own side.
_MARGIN = 0.5
#: What a nat of added entropy costs, beside a nat of KL. Without it, steering makes the LM less sure, and less fluent.
_PRICE_OF_ENTROPY = 0.5
#: KL is also taken at this temperature. At 1 it is blind to the order of unlikely tokens.
_TEMPERATURE = 2.0


def log_ratios(lm: FrozenLM, readings: Sequence[Sequence[Reply]], layer: int, vectors: Tensor) -> Tensor:
    """[replies]: log p(reply | first vector) − log p(reply | second vector), in nats a token.

    `vectors` is [2, width]. `readings` holds the same replies for each of the two, perhaps in other contexts.
    """
    first_reading, second_reading = readings
    first_vector, second_vector = vectors
    under_first = log_likelihoods(lm, first_reading, {layer: first_vector[None]})
    under_second = log_likelihoods(lm, second_reading, {layer: second_vector[None]})
    lengths = under_first.new_tensor([max(len(reply.ids), 1) for reply in first_reading])
    return (under_first - under_second) / lengths


def _logistic_losses(centred_ratios: Tensor, signs: Tensor) -> Tensor:
    """−2m · log σ(sign · ratio / m) for the margin m. The factor makes its slope at a ratio of 0 equal to −sign."""
    return 2 * _MARGIN * F.softplus(-signs * centred_ratios / _MARGIN)


def pair_preference_loss(ratios: Tensor, signs: Tensor) -> Tensor:
    """The preference loss of pairs. `ratios` and `signs` are [2 · pairs], with a pair's two replies in turn.

    Half the difference of a pair's ratios is the first one less their mean, so what both replies share cancels.
    """
    centred_ratios = (ratios[::2] - ratios[1::2]) / 2  # [pairs]
    return _logistic_losses(centred_ratios, signs[::2]).mean()


def labelled_preference_loss(ratios: Tensor, signs: Tensor, rank_mean: Callable[[Tensor], Tensor]) -> Tensor:
    """The preference loss of labelled texts. `ratios` and `signs` are [texts].

    The two ends count alike, however many texts each has, and what all texts share is taken out of their ratios.
    `rank_mean` averages over the ranks, with no gradient, so that several ranks learn what one would.
    """
    is_first_end = signs > 0
    is_second_end = signs < 0
    counts = rank_mean(torch.stack([is_first_end, is_second_end]).sum(1).float())  # [2]
    end_weights = 0.5 / counts.clamp(min=1e-6)
    weights = torch.where(is_second_end, end_weights[1], end_weights[0])  # [texts]
    weights = torch.where(counts.all(), weights, 0)  # Texts of one end alone have nothing to be preferred to.

    mean_ratio = rank_mean(weights @ ratios)
    return weights @ _logistic_losses(ratios - mean_ratio, signs)


def plain_log_probs(lm: FrozenLM, replies: Sequence[Reply]) -> Tensor:
    """[1, tokens, vocabulary]: the unsteered LM's log-probabilities before each token of the replies."""
    with torch.no_grad():
        return lm.output_layer.log_probs(teacher_force(lm, replies).states)


class KlPenalty(NamedTuple):
    """How far each of some vectors moves the LM. Both are [vectors], and are sums over the replies' tokens.

    Attributes:
        kl: KL(steered ‖ plain), which the budget limits.
        penalty: What training lowers: that KL, one that sees unlikely tokens, and any entropy that the vector adds.
    """

    kl: Tensor
    penalty: Tensor


def kl_penalty(lm: FrozenLM, replies: Sequence[Reply], log_p: Tensor, layer: int, vectors: Tensor) -> KlPenalty:
    """The penalty of `vectors` [vectors, width] along the replies. p is the plain LM, and q the steered one."""
    forced = teacher_force(lm, replies, {layer: vectors})
    log_q = lm.output_layer.log_probs(forced.states)  # [vectors, tokens, vocabulary]
    q = log_q.exp()
    kl = (q * (log_q - log_p)).sum((1, 2))

    # H(q) − H(p). A reply that grew surer does not make up for one that grew less sure.
    entropy_change = (log_p.exp() * log_p).sum(-1) - (q * log_q).sum(-1)  # [vectors, tokens]
    added_entropy = forced.summed(entropy_change, len(replies)).relu().sum(1)

    # T² · KL(p ‖ q) at the temperature T, as in distillation. T² keeps its gradient as large as at T = 1.
    soft_log_p = (log_p / _TEMPERATURE).log_softmax(-1)
    soft_log_q = (log_q / _TEMPERATURE).log_softmax(-1)
    soft_kl = _TEMPERATURE**2 * (soft_log_p.exp() * (soft_log_p - soft_log_q)).sum((1, 2))
    return KlPenalty(kl, (kl + soft_kl) / 2 + _PRICE_OF_ENTROPY * added_entropy)
