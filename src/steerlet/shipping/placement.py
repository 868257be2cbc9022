"""From a guide to changes that an engine keeps: in closed form, and then by a little training if that falls short."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from steerlet.guide_base.linear import LinearGuide, LowRankSteering
from steerlet.lm.activations import Activations, ridge
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.low_rank import Factors, summed
from steerlet.lm.replies import Reply
from steerlet.shipping.fidelity import Effect, KeptShare, steered
from steerlet.shipping.fitting import fitted_changes

#: A closed form that keeps this much of every kind of text is not trained.
_ENOUGH = 0.95
#: About so many hidden states say which tokens are in play.
_STATES_WEIGHED = 256
#: The logits of so many of those tokens are matched.
_TOKENS_WEIGHED = 16_384
#: There are far more tokens than unknowns, so the regression needs next to no shrinkage.
_RIDGE = 1e-5


class Placement(NamedTuple):
    """The changes that stand for one guide, and the share of its effect that they keep."""

    changes: dict[str, Factors]
    kept: KeptShare


def _as_state_shift(activations: Activations, change: Factors) -> Factors:
    """The shift of the last hidden state whose logits are nearest to those of a change to the output layer.

    For the output table W, it is the weighted least-squares solution of W · shift = `change.up`.
    """
    layer = activations.lm.output_layer
    states = activations.last_states
    stride = max(len(states) // _STATES_WEIGHED, 1)
    probs = layer.log_probs(states[::stride]).exp()  # [states, vocabulary]

    # p (1 − p) is how fast a token's probability moves with its logit. The root gives rarer tokens more of a say.
    sensitivity = (probs * (1 - probs)).mean(0).sqrt()  # [vocabulary]
    weights, tokens = sensitivity.topk(min(_TOKENS_WEIGHED, len(sensitivity)))
    weights = weights[:, None] / weights.sum()  # [tokens, 1]

    def centred_and_weighted(rows: Tensor) -> Tensor:
        mean = (weights * rows).sum(0)  # A softmax ignores what all logits share.
        return (rows - mean) * weights.sqrt()

    table = centred_and_weighted(layer.table[tokens].float())  # [tokens, width]
    wanted = centred_and_weighted(change.up[tokens])  # [tokens, rank]
    return Factors(change.down, ridge(table, wanted, _RIDGE))


@torch.no_grad()
def _closed_form(activations: Activations, guide: LinearGuide, on_output: bool) -> dict[str, Factors]:
    """The guide's own changes. Without `on_output`, one to the output layer goes into the last layer."""
    changes = dict(guide.changes(activations))
    if on_output or activations.output_name not in changes:
        return changes
    shift = _as_state_shift(activations, changes.pop(activations.output_name))
    return summed([changes, activations.adding_to_last_state(shift)])


def placed(
    lm: FrozenLM,
    guide: LinearGuide,
    others: Sequence[LinearGuide],
    effect: Effect,
    write_replies: Callable[[], Sequence[Reply]],
    on_output: bool,
) -> Placement:
    """A guide's changes, which are to have its `effect` beside the `others` of its sum.

    `write_replies` gives the texts to fit on, if any are needed. `on_output` lets it change the output layer.
    """

    def judged(changes: dict[str, Factors]) -> Placement:
        log_probs = effect.held_out.log_probs(lm, [*others, LowRankSteering(changes)])
        return Placement(changes, effect.kept_by(log_probs))

    activations = Activations(lm, write_replies, partial(steered, lm.model, others))
    closed_form = judged(_closed_form(activations, guide, on_output))
    if closed_form.kept.lowest >= _ENOUGH:
        return closed_form
    fitted = judged(fitted_changes(activations, guide, closed_form.changes))
    if fitted.kept.lowest > closed_form.kept.lowest:
        return fitted
    return closed_form
