"""A little training that brings low-rank changes nearer to the live guide that they stand for.

It is distillation: Adam lowers the cross-entropy from the guide's next-token distribution to that under the changes.
The changed layers and their neighbours each get a few more ranks to learn with.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from steerlet.console import progress
from steerlet.guide_base.linear import LinearGuide, LowRankSteering
from steerlet.keys import normals, uniforms
from steerlet.lm.activations import Activations, in_batches
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.low_rank import Changes, Factors, residual_maps, shape_of, summed
from steerlet.lm.replies import Reply, next_log_probs, teacher_force

_STEPS = 96
_WARM_UP_STEPS = 4
_REPLIES_IN_A_STEP = 8
#: In the units of `_units`. Adam moves each entry by about this much at a step.
_LEARNING_RATE = 0.03
#: Adam's memory is shorter than usual, as the whole fit is under a hundred steps.
_BETAS = (0.8, 0.95)
#: A reply's first token sets its course, so it counts for more, as it does in the check.
_FIRST_TOKEN_WEIGHT = 0.25
#: The ranks that each trained map gets beside those of its starting change
_SPARE_RANK = 4
#: How many layers on each side of a changed one are trained too
_NEIGHBOURS = 2
#: A unit of a column of `down` is this share of the column's typical entry.
_DOWN_UNIT_SHARE = 0.3
#: A unit of a column of `up` adds at least this share of the map's typical output.
_UP_UNIT_SHARE = 0.3
#: A column of `down` counts as reading at least this much from a typical input, so that no unit is 0.
_LEAST_READING = 1e-3


class _MapSizes(NamedTuple):
    """The typical length of a linear map's input, and the typical entry of its output."""

    input_length: float
    output_entry: float


def _maps_to_train(activations: Activations, start: Changes) -> list[str]:
    """The maps of the changed layers and of their neighbours, which can make up for what one map cannot do."""
    lm = activations.lm
    maps_by_layer = [residual_maps(lm.model, layer) for layer in range(len(lm.forward.layers))]
    changed_layers = []
    for layer, maps in enumerate(maps_by_layer):
        if any(name in start for name in maps):
            changed_layers.append(layer)
    if activations.output_name in start:  # A bias there needs a constant feature, which the last layers can learn.
        changed_layers.append(len(maps_by_layer) - 1)

    names = []
    for layer, maps in enumerate(maps_by_layer):
        if any(abs(layer - changed) <= _NEIGHBOURS for changed in changed_layers):
            names += maps
    return names


def _measured_sizes(lm: FrozenLM, names: Sequence[str], replies: Sequence[Reply]) -> dict[str, _MapSizes]:
    """The sizes of those maps while the LM reads the replies. They are medians, since a few positions are huge."""
    sizes = {}

    def measure(name: str, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        input_length = float(inputs[0].float().norm(dim=-1).median())
        output_entry = float(output.float().std(-1).median())
        sizes[name] = _MapSizes(input_length, output_entry)

    with lm.running():  # It removes the hooks when it ends.
        for name in names:
            lm.model.get_submodule(name).register_forward_hook(partial(measure, name))
        teacher_force(lm, replies)
    return sizes


def _with_spare_ranks(lm: FrozenLM, name: str, start: Changes, sizes: _MapSizes) -> Factors:
    """A map's starting change, with more ranks that change nothing yet: as in LoRA, `down` is random and `up` is 0."""
    inputs, outputs = shape_of(lm.model.get_submodule(name))
    down = torch.from_numpy(normals(("spare", name), inputs * _SPARE_RANK)).float().view(inputs, _SPARE_RANK)
    down = down / sizes.input_length  # Each column then reads a number of about 1 from a typical input.
    up = torch.zeros(outputs, _SPARE_RANK, device=lm.device)
    spare = Factors(down.to(lm.device), up)
    return summed([start, {name: spare}])[name]


def _units(change: Factors, sizes: _MapSizes) -> Factors:
    """[rank] for each factor: the size in which each of its columns is learned.

    Adam moves every entry by about the learning rate, but the entries' sizes differ widely between LMs and maps. In
    these units, one rate suits them all.
    """
    down_entry = change.down.square().mean(0).sqrt()
    down_entry = down_entry.clamp(min=_LEAST_READING / sizes.input_length)
    reading = down_entry * sizes.input_length  # The size of downᵀ x, for a typical input x

    up_entry = change.up.square().mean(0).sqrt()
    least_up_unit = _UP_UNIT_SHARE * sizes.output_entry / reading  # A spare rank's `up` is 0, and has no size.
    return Factors(down=_DOWN_UNIT_SHARE * down_entry, up=up_entry.maximum(least_up_unit))


@dataclass(frozen=True)
class _TrainedChange:
    """A change to one map. `parameters` are its factors in `units`, and are what the optimiser moves."""

    parameters: Factors
    units: Factors

    @classmethod
    def starting_at(cls, change: Factors, sizes: _MapSizes) -> Self:
        units = _units(change, sizes)
        down = (change.down / units.down).requires_grad_()
        up = (change.up / units.up).requires_grad_()
        return cls(Factors(down, up), units)

    def factors(self) -> Factors:
        return Factors(self.parameters.down * self.units.down, self.parameters.up * self.units.up)


def _current_changes(start: Changes, trained: dict[str, _TrainedChange]) -> dict[str, Factors]:
    """The trained changes, and any others of `start` as they were."""
    changes = dict(start)
    for name, change in trained.items():
        changes[name] = change.factors()
    return changes


def _loss(lm: FrozenLM, guide: LinearGuide, changes: Changes, replies: Sequence[Reply]) -> Tensor:
    """The cross-entropy from the live guide to the changes, along the replies. It is their KL plus a constant."""
    with torch.no_grad(), guide.hook(lm.model):
        live_probs = next_log_probs(lm, replies).exp()  # [tokens, vocabulary]
    with LowRankSteering(changes).hook(lm.model):
        log_probs = next_log_probs(lm, replies)
    losses = -(live_probs * log_probs).sum(-1)  # [tokens]

    lengths = [len(reply.ids) for reply in replies]
    first_tokens = torch.tensor([0, *lengths[:-1]], device=lm.device).cumsum(0)  # [replies]
    return losses.mean() + _FIRST_TOKEN_WEIGHT * losses[first_tokens].mean()


def _rate_factor(step: int) -> float:
    """The share of the learning rate at a step: it rises, holds until halfway, and then falls to 0."""
    rising = (step + 1) / _WARM_UP_STEPS
    falling = 2 * (1 - step / _STEPS)
    return min(rising, falling, 1)


def fitted_changes(activations: Activations, guide: LinearGuide, start: Changes) -> dict[str, Factors]:
    """The changes `start`, trained to do what the guide does on the replies of `activations`."""
    lm = activations.lm
    batches_by_length = in_batches(activations.replies, _REPLIES_IN_A_STEP)
    order = uniforms(("batches",), len(batches_by_length)).argsort()
    batches = [batches_by_length[index] for index in order]

    trained = {}
    parameters: list[Tensor] = []
    for name, sizes in _measured_sizes(lm, _maps_to_train(activations, start), batches[0]).items():
        trained[name] = _TrainedChange.starting_at(_with_spare_ranks(lm, name, start, sizes), sizes)
        parameters += trained[name].parameters
    optimiser = torch.optim.Adam(parameters, lr=_LEARNING_RATE, betas=_BETAS)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, _rate_factor)

    with progress("Fitting the changes", _STEPS) as advance, activations.beside(), torch.enable_grad():
        for step in range(_STEPS):
            replies = batches[step % len(batches)]
            _loss(lm, guide, _current_changes(start, trained), replies).backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            advance(1)
    with torch.no_grad():
        return _current_changes(start, trained)
