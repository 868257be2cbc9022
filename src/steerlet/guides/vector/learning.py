"""The losses of a pair of vectors, one toward each end of a direction.

As in RePS (Wu et al., 2025) and GeDi (Krause et al., 2021), a text should be likelier under the vector of its own end
than under the other. A penalty on everyday replies keeps each vector near the plain LM.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply, force, log_likelihoods

_MARGIN = 0.5  # In nats a token
#: What a nat of added entropy costs, beside a nat of KL. Without it, steering makes the LM less sure, and less fluent.
_PRICE_OF_ENTROPY = 0.5
#: KL is also taken at this temperature. At 1 it is blind to the order of unlikely tokens.
_TEMPERATURE = 2.0


def log_ratios(lm: FrozenLM, readings: Sequence[Sequence[Reply]], layer: int, vectors: Tensor) -> Tensor:
    """[replies]: log p(reply | first vector) − log p(reply | second), in nats a token.

    `readings` holds the same replies for each vector, perhaps in other contexts.
    """
    first, second = (log_likelihoods(lm, own, {layer: x[None]}) for own, x in zip(readings, vectors, strict=True))
    return (first - second) / first.new_tensor([max(len(reply.ids), 1) for reply in readings[0]])


def preference_losses(centred_ratios: Tensor, signs: Tensor) -> Tensor:
    return 2 * _MARGIN * F.softplus(-signs * centred_ratios / _MARGIN)


def plain_log_probs(lm: FrozenLM, replies: Sequence[Reply]) -> Tensor:
    with torch.no_grad():
        return lm.output_layer.log_probs(force(lm, replies).states)


def drift(lm: FrozenLM, replies: Sequence[Reply], log_p: Tensor, layer: int, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """For each vector, summed over the replies' tokens: its KL(steered ‖ plain), and the penalty, which holds that."""
    forced = force(lm, replies, {layer: vectors})
    log_q = lm.output_layer.log_probs(forced.states)
    q = log_q.exp()
    kl = (q * (log_q - log_p)).sum((1, 2))
    added_entropy = forced.summed((log_p.exp() * log_p).sum(-1) - (q * log_q).sum(-1), len(replies)).relu().sum(1)
    flat_p, flat_q = ((x / _TEMPERATURE).log_softmax(-1) for x in (log_p, log_q))
    in_the_tail = _TEMPERATURE**2 * (flat_p.exp() * (flat_p - flat_q)).sum((1, 2))
    return kl, (kl + in_the_tail) / 2 + _PRICE_OF_ENTROPY * added_entropy
