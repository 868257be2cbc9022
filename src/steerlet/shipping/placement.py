"""From a guide to changes that an engine keeps: in closed form, and then by a little training if that falls short."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from steerlet.console import progress
from steerlet.guide_base.linear import LinearGuide, LowRankSteering
from steerlet.keys import normals, uniforms
from steerlet.lm.activations import Activations, in_batches, ridge
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.low_rank import Changes, Factors, residual_maps, shape_of, summed
from steerlet.lm.replies import Reply, force, next_log_probs
from steerlet.shipping.fidelity import Effect, Kept, steered

#: A closed form that keeps this much of every kind of text is not trained.
_ENOUGH = 0.95
_STEPS = 96
_REPLIES_IN_A_STEP = 8
_LEARNING_RATE = 0.03
_SPARE_RANK = 4
_NEIGHBOURS = 2
_STATES_WEIGHED = 256
_TOKENS_WEIGHED = 16_384


class Placement(NamedTuple):
    changes: dict[str, Factors]
    kept: Kept


def _as_state_shift(activations: Activations, change: Factors) -> Factors:
    """The shift of the last hidden state whose logits are nearest to the change's, on tokens that are in play."""
    layer = activations.lm.output_layer
    states = activations.last_states
    p = layer.log_probs(states[:: max(len(states) // _STATES_WEIGHED, 1)]).exp()  # [states, vocabulary]
    weights, tokens = (p * (1 - p)).mean(0).sqrt().topk(min(_TOKENS_WEIGHED, p.shape[1]))
    weights = weights[:, None] / weights.sum()

    def centred(rows: Tensor) -> Tensor:
        """A softmax ignores what all logits share."""
        return (rows - (weights * rows).sum(0)) * weights.sqrt()

    return Factors(change.down, ridge(centred(layer.table[tokens].float()), centred(change.up[tokens]), 1e-5))


def _trained_maps(activations: Activations, start: Changes) -> list[str]:
    """Those of the changed layers and of their neighbours, which can make up for what one map cannot do."""
    lm = activations.lm
    maps = [residual_maps(lm.model, index) for index in range(len(lm.forward.layers))]
    changed = [index for index, names in enumerate(maps) if start.keys() & set(names)]
    if activations.output_name in start:  # A bias there needs a constant feature, which the last layers can learn.
        changed.append(len(maps) - 1)
    names = []
    for index, own in enumerate(maps):
        if any(abs(index - other) <= _NEIGHBOURS for other in changed):
            names += own
    return names


def _sizes(lm: FrozenLM, names: Sequence[str], replies: Sequence[Reply]) -> dict[str, tuple[float, float]]:
    """The typical length of each map's input, and the typical entry of its output."""
    sizes = {}

    def note(name: str, module: object, inputs: tuple[Tensor], output: Tensor) -> None:
        length = float(inputs[0].float().norm(dim=-1).median())
        entry = float(output.float().std(-1).median())
        sizes[name] = (length, entry)

    with lm.running():
        for name in names:
            lm.model.get_submodule(name).register_forward_hook(partial(note, name))
        force(lm, replies)
    return sizes


def _with_spare_ranks(lm: FrozenLM, name: str, start: Changes, input_length: float) -> Factors:
    """They begin as no change."""
    inputs, outputs = shape_of(lm.model.get_submodule(name))
    down = torch.from_numpy(normals(("spare", name), inputs * _SPARE_RANK)).float().view(inputs, -1) / input_length
    spare = Factors(down.to(lm.device), torch.zeros(outputs, _SPARE_RANK, device=lm.device))
    return summed([start, {name: spare}])[name]


def _units(change: Factors, input_length: float, output_entry: float) -> Factors:
    """[rank] for each factor: the size in which its columns are learned, so that one rate suits every LM and map."""
    down = change.down.square().mean(0).sqrt().clamp(min=1e-3 / input_length)
    up = change.up.square().mean(0).sqrt().maximum(0.3 * output_entry / (down * input_length))
    return Factors(0.3 * down, up)


def _trained(activations: Activations, guide: LinearGuide, start: Changes) -> dict[str, Factors]:
    """By KL from the live guide."""
    lm = activations.lm
    batches = in_batches(activations.replies, _REPLIES_IN_A_STEP)
    batches = [batches[index] for index in uniforms(("batches",), len(batches)).argsort()]
    units = {}
    learned = {}
    for name, (length, entry) in _sizes(lm, _trained_maps(activations, start), batches[0]).items():
        change = _with_spare_ranks(lm, name, start, length)
        unit = units[name] = _units(change, length, entry)
        learned[name] = Factors((change.down / unit.down).requires_grad_(), (change.up / unit.up).requires_grad_())

    def changes() -> dict[str, Factors]:
        current = dict(start)
        for name, (down, up) in learned.items():
            current[name] = Factors(down * units[name].down, up * units[name].up)
        return current

    optimiser = torch.optim.Adam([factor for change in learned.values() for factor in change], betas=(0.8, 0.95))
    with progress("Fitting the changes", _STEPS) as advance, activations.beside():
        for step, replies in zip(range(_STEPS), cycle(batches), strict=False):
            with torch.no_grad(), guide.hook(lm.model):
                live = next_log_probs(lm, replies).exp()  # [tokens, vocabulary]
            with torch.enable_grad(), LowRankSteering(changes()).hook(lm.model):
                losses = -(live * next_log_probs(lm, replies)).sum(-1)
                # A reply's first token counts for more, as it does in the check.
                starts = torch.tensor([0, *(len(reply.ids) for reply in replies[:-1])], device=lm.device).cumsum(0)
                (losses.mean() + 0.25 * losses[starts].mean()).backward()
            warm_up = (step + 1) / 4
            decay = 2 * (1 - step / _STEPS)
            optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min(warm_up, decay, 1)
            optimiser.step()
            optimiser.zero_grad()
            advance(1)
    with torch.no_grad():
        return changes()


def placed(
    lm: FrozenLM,
    guide: LinearGuide,
    others: Sequence[LinearGuide],
    effect: Effect,
    write: Callable[[], Sequence[Reply]],
    on_output: bool,
) -> Placement:
    """A guide's changes, which are to have its `effect` beside the `others` of its sum.

    `write` gives the texts to fit on. Without `on_output`, a change to the output layer goes into the last layer.
    """

    def judged(changes: dict[str, Factors]) -> Placement:
        log_probs = effect.held_out.log_probs(lm, [*others, LowRankSteering(changes)])
        return Placement(changes, effect.kept_by(log_probs))

    activations = Activations(lm, write, partial(steered, lm.model, others))
    with torch.no_grad():
        changes = dict(guide.changes(activations))
        if not on_output and activations.output_name in changes:
            shift = _as_state_shift(activations, changes.pop(activations.output_name))
            changes = summed([changes, activations.adding_to_last_state(shift)])
    closed_form = judged(changes)
    if closed_form.kept.lowest >= _ENOUGH:
        return closed_form
    return max(closed_form, judged(_trained(activations, guide, changes)), key=lambda tried: tried.kept.lowest)
