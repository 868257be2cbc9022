"""An LM's activations on some texts, by which an addition to its states becomes a change to its weights.

Most families have no bias to add a vector v to. But a map's input x has a direction a for which aᵀx is nearly 1 at
every position, so ΔW = v aᵀ adds v. Ridge regression finds a.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steerlet.keys import uniforms
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.low_rank import Factors, name_in, residual_maps, shape_of
from steerlet.lm.replies import Reply, force
from steerlet.lm.residual import residual_of

_REPLIES_AT_ONCE = 16
_RIDGE = 0.02  # In units of a typical input's mean square
_NUDGE = 0.1  # Of the map's typical output
_WIDEST_GAIN = 5.0


def ridge(inputs: Tensor, targets: Tensor, strength: float = _RIDGE) -> Tensor:
    """[inputs, targets], from [N, inputs] and [N, targets]. It solves the smaller of the two equal systems."""
    x = inputs.cpu().double()
    y = targets.cpu().double()
    is_tall = len(x) >= x.shape[1]
    gram = x.T @ x if is_tall else x @ x.T
    gram.diagonal().add_(strength * len(x) * x.square().mean(1).median() + 1e-12)
    solved = torch.linalg.solve(gram, x.T @ y) if is_tall else x.T @ torch.linalg.solve(gram, y)
    return solved.float().to(inputs.device)


def _length(reply: Reply) -> int:
    return len(reply.context) + len(reply.ids)


def in_batches(replies: Sequence[Reply], size: int) -> list[list[Reply]]:
    """A batch's replies are of like lengths, so that little of it is padding."""
    batches: list[list[Reply]] = []
    for reply in sorted(replies, key=_length):
        if not batches or len(batches[-1]) == size or _length(reply) > 2 * _length(batches[-1][-1]):
            batches.append([])
        batches[-1].append(reply)
    return batches


class _Recording(NamedTuple):
    """[positions, ...] each: a map's inputs and outputs, and the states at a later place."""

    inputs: Tensor
    outputs: Tensor
    states: Tensor


@dataclass(frozen=True)
class Activations:
    """What a linear guide's `changes` is given.

    Attributes:
        write: It gives the texts, which many guides never need.
        beside: Within it, the LM runs under the other guides of the sum.
    """

    lm: FrozenLM
    write: Callable[[], Sequence[Reply]]
    beside: Callable[[], AbstractContextManager[Any]] = nullcontext

    @cached_property
    def replies(self) -> Sequence[Reply]:
        return self.write()

    @property
    def output_name(self) -> str:
        return name_in(self.lm.model, self.lm.model.get_output_embeddings())

    def _record(self, source: nn.Module, site: nn.Module, nudge: Tensor | None = None) -> _Recording:
        """`nudge` is added to what `source` gives."""
        inputs, outputs, states = [], [], []

        def at_source(module: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
            inputs.append(given[0].flatten(0, -2))
            outputs.append(output.flatten(0, -2))
            return output if nudge is None else output + nudge.to(output)

        def at_site(module: nn.Module, given: Any, output: Any) -> None:
            states.append(residual_of(module, output).flatten(0, -2))

        batches = in_batches(self.replies, _REPLIES_AT_ONCE)
        with self.beside(), self.lm.running(), ExitStack() as hooks:
            hooks.enter_context(source.register_forward_hook(at_source))
            hooks.enter_context(site.register_forward_hook(at_site))
            for batch in batches:
                force(self.lm, batch)
        return _Recording(*(torch.cat(parts).to(self.lm.device, torch.float32) for parts in (inputs, outputs, states)))

    def _reaching(
        self, index: int, site: nn.Module, features: Callable[[Tensor], Tensor], up: Tensor
    ) -> dict[str, Factors]:
        """A change to a layer's last map, which adds `up · features(state)` to the state that `site` gives.

        Norms and multipliers may lie between. A nudge measures their gain, as one for each position times one for
        each coordinate.
        """
        name = residual_maps(self.lm.model, index)[-1]
        source = self.lm.model.get_submodule(name)
        inputs, outputs, states = self._record(source, site)
        if states.shape != outputs.shape:  # A projection lies between, as in OPT, so only training can find it.
            return {name: Factors(*(inputs.new_zeros(size, 1) for size in shape_of(source)))}

        signs = torch.from_numpy(uniforms(("nudge",), outputs.shape[1]) - 0.5).sign().to(outputs)
        nudge = signs * _NUDGE * outputs.square().mean(1).sqrt().median()
        gains = (self._record(source, site, nudge).states - states) / nudge  # [positions, width]
        of_positions = gains.abs().median(1).values
        typical = of_positions.median()
        of_positions = (of_positions / typical.clamp(min=1e-12)).clamp(1 / _WIDEST_GAIN, _WIDEST_GAIN)[:, None]
        of_coordinates = (gains / of_positions).median(0).values[:, None]
        # 1 / gain, damped where a norm all but silences a coordinate
        inverse = of_coordinates / (of_coordinates.square() + (0.05 * typical) ** 2 + 1e-24)
        return {name: Factors(ridge(inputs, features(states) / of_positions), up.to(inputs) * inverse)}

    def adding_after(self, index: int, vector: Tensor) -> dict[str, Factors]:
        """The change of rank 1 that adds a vector to the residual stream after a layer."""
        layer = self.lm.forward.layers[index]
        return self._reaching(index, layer, lambda states: torch.ones_like(states[:, :1]), vector[:, None])

    def adding_to_last_state(self, shift: Factors) -> dict[str, Factors]:
        """The change to the last layer that makes the last hidden state h + up · downᵀ h."""
        decoder = self.lm.forward.decoder or self.lm.model.base_model
        return self._reaching(len(self.lm.forward.layers) - 1, decoder, lambda states: states @ shift.down, shift.up)

    @cached_property
    def last_states(self) -> Tensor:
        """Those before each token of the replies."""
        batches = in_batches(self.replies, _REPLIES_AT_ONCE)
        with self.beside(), self.lm.running():
            return torch.cat([force(self.lm, batch).states[0] for batch in batches]).float()

    def output_bias(self, bias: Tensor) -> dict[str, Factors]:
        """The change of rank 1 that adds a bias to the output layer."""
        down = ridge(self.last_states, torch.ones_like(self.last_states[:, :1]))
        return {self.output_name: Factors(down, bias.to(down)[:, None])}
