"""From guides to changes that an engine keeps: in closed form, and then by a little training where that falls short."""

from collections.abc import Sequence

import torch
from torch import Tensor

from steerlet.console import progress
from steerlet.generation.linear import LinearGuide
from steerlet.keys import normals
from steerlet.lm.activations import Activations, ridge
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.low_rank import Changes, Factors, changed, residual_maps, shape_of, summed
from steerlet.lm.replies import Reply, force, next_log_probs
from steerlet.shipping.fidelity import Fidelity, live_log_probs

_ENOUGH = 0.9
_STEPS, _REPLIES_IN_A_STEP, _RATE, _SPARE_RANK = 48, 8, 0.03, 4
_STATES_WEIGHED, _TOKENS_WEIGHED = 256, 16_384


def _as_state_shift(activations: Activations, change: Factors) -> Factors:
    """The shift of the last hidden state whose logits are nearest to the change's, on tokens that are in play."""
    layer, states = activations.lm.output_layer, activations.last_states
    p = layer.log_probs(states[:: max(len(states) // _STATES_WEIGHED, 1)]).exp()
    weights, tokens = (p * (1 - p)).mean(0).sqrt().topk(min(_TOKENS_WEIGHED, p.shape[1]))
    weights = weights[:, None] / weights.sum()
    rows, shifts = (
        (x - (weights * x).sum(0)) * weights.sqrt() for x in (layer.table[tokens].float(), change.up[tokens])
    )
    return Factors(change.down, ridge(rows, shifts, 1e-5))


def _sizes(lm: FrozenLM, names: Sequence[str], replies: Sequence[Reply]) -> dict[str, tuple[float, float]]:
    """The typical length of each map's input, and the typical entry of its output."""
    found = {}
    with lm.running():
        for name in names:

            def note(_: object, given: tuple[Tensor], output: Tensor, name: str = name) -> None:
                found[name] = float(given[0].float().norm(dim=-1).median()), float(output.float().std(-1).median())

            lm.model.get_submodule(name).register_forward_hook(note)
        force(lm, replies)
    return found


def _trained(activations: Activations, guides: Sequence[LinearGuide], start: Changes) -> dict[str, Factors]:
    """By KL from the live guides. The changed layers and those before them get a few more ranks."""
    lm, replies = activations.lm, activations.replies
    maps = [residual_maps(lm.model, index) for index in range(len(lm.forward.layers))]
    layers = {x for index, names in enumerate(maps) if start.keys() & set(names) for x in (max(index - 1, 0), index)}
    if activations.output_name in start:  # A bias there needs a constant feature, which these can learn to give it.
        layers |= {max(len(maps) - 2, 0), len(maps) - 1}
    names = [name for index in sorted(layers) for name in maps[index]]
    units, learned = dict[str, Factors](), dict[str, Factors]()
    for name, (length, entry) in _sizes(lm, names, replies[:_REPLIES_IN_A_STEP]).items():
        inputs, outputs = shape_of(lm.model.get_submodule(name))
        drawn = torch.from_numpy(normals(("spare", name), inputs * _SPARE_RANK)).float().view(inputs, -1) / length
        spare = {name: Factors(drawn.to(lm.device), torch.zeros(outputs, _SPARE_RANK, device=lm.device))}
        first = summed([{name: start[name]} if name in start else {}, spare])[name]
        down = first.down.square().mean(0).sqrt().clamp(min=1e-3 / length)
        up = first.up.square().mean(0).sqrt().maximum(0.3 * entry / (down * length))
        units[name] = Factors(0.3 * down, up)
        learned[name] = Factors(*((x / unit).requires_grad_() for x, unit in zip(first, units[name], strict=True)))

    def changes() -> dict[str, Factors]:
        return {**start, **{x: Factors(*map(torch.mul, learned[x], units[x])) for x in learned}}

    optimiser = torch.optim.Adam([part for factors in learned.values() for part in factors], betas=(0.8, 0.95))
    with progress("Fitting the changes", _STEPS) as advance:
        for step in range(_STEPS):
            some = [replies[(step * _REPLIES_IN_A_STEP + row) % len(replies)] for row in range(_REPLIES_IN_A_STEP)]
            live = live_log_probs(lm, guides, some)
            optimiser.param_groups[0]["lr"] = _RATE * min((step + 1) / 4, 2 * (1 - step / _STEPS), 1)
            with torch.enable_grad(), changed(lm.model, changes()):
                (-live.exp() * next_log_probs(lm, some)).sum(-1).mean().backward()
            optimiser.step()
            optimiser.zero_grad()
            advance(1)
    with torch.no_grad():
        return changes()


def placed(
    activations: Activations,
    guides: Sequence[LinearGuide],
    validation: Fidelity,
    on_output: bool,
    most_rank: int | None,
) -> dict[str, Factors]:
    """Without `on_output`, a change to the output layer goes into the last layer."""

    def within_rank(changes: Changes) -> dict[str, Factors]:
        return {name: x.of_rank(min(x.rank, most_rank or x.rank)) for name, x in changes.items()}

    with torch.no_grad():
        changes = summed(guide.changes(activations) for guide in guides)
        if not on_output and (output := changes.pop(activations.output_name, None)):
            changes = summed([changes, activations.adding_to_last_state(_as_state_shift(activations, output))])
    kept = validation.kept_by_changes(activations.lm, first := within_rank(changes))
    if kept >= _ENOUGH:
        return first
    second = within_rank(_trained(activations, guides, changes))
    return second if validation.kept_by_changes(activations.lm, second) > kept else first
