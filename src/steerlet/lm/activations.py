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
from steerlet.lm.replies import Reply, teacher_force
from steerlet.lm.residual import residual_of

_REPLIES_AT_ONCE = 16
_RIDGE = 0.02  # In units of a typical input's mean square
_NUDGE = 0.1  # Of the map's typical output
_WIDEST_GAIN = 5.0  # No position's gain counts as more than this many times the typical one, or that much less.
_DAMPING = 0.05  # Of the typical gain. A coordinate with less is not made up for in full.


def ridge(inputs: Tensor, targets: Tensor, strength: float = _RIDGE) -> Tensor:
    """The weights [inputs, targets] of a ridge regression of `targets` [N, targets] on `inputs` [N, inputs].

    (XᵀX + λI)⁻¹ XᵀY = Xᵀ (XXᵀ + λI)⁻¹ Y, and it solves the smaller of those two systems.
    """
    x = inputs.cpu().double()
    y = targets.cpu().double()
    penalty = strength * len(x) * x.square().mean(1).median() + 1e-12
    if len(x) >= x.shape[1]:
        gram = x.T @ x
        gram.diagonal().add_(penalty)
        weights = torch.linalg.solve(gram, x.T @ y)
    else:
        gram = x @ x.T
        gram.diagonal().add_(penalty)
        weights = x.T @ torch.linalg.solve(gram, y)
    return weights.float().to(inputs.device)


def _constant(states: Tensor) -> Tensor:
    """A feature that is 1 at every position, [positions, 1]."""
    return torch.ones_like(states[:, :1])


def _length(reply: Reply) -> int:
    return len(reply.context) + len(reply.ids)


def in_batches(replies: Sequence[Reply], size: int) -> list[list[Reply]]:
    """The replies in batches of at most `size`, and of like lengths, so that little of a batch is padding."""
    batches: list[list[Reply]] = []
    for reply in sorted(replies, key=_length):
        if not batches or len(batches[-1]) == size or _length(reply) > 2 * _length(batches[-1][-1]):
            batches.append([])
        batches[-1].append(reply)
    return batches


class _Recording(NamedTuple):
    """A map's inputs and outputs, and the hidden states at a later place, [positions, ...] each."""

    inputs: Tensor
    outputs: Tensor
    states: Tensor


class _Gains(NamedTuple):
    """How much of an addition to a map's output arrives later: a position's gain times a coordinate's.

    Attributes:
        of_positions: [positions, 1], with a median of 1.
        of_coordinates: [width, 1].
        typical: The median size of a gain.
    """

    of_positions: Tensor
    of_coordinates: Tensor
    typical: Tensor


@dataclass(frozen=True)
class Activations:
    """An LM and some texts, from which a linear guide's `changes` fits its changes to the weights.

    Attributes:
        write: Writes the texts. It is called late, since many guides never need them.
        beside: Makes a context within which the LM runs under the other guides of the sum.
    """

    lm: FrozenLM
    write: Callable[[], Sequence[Reply]]
    beside: Callable[[], AbstractContextManager[Any]] = nullcontext

    @cached_property
    def replies(self) -> Sequence[Reply]:
        return self.write()

    @property
    def output_name(self) -> str:
        """The name of the LM's output layer."""
        return name_in(self.lm.model, self.lm.model.get_output_embeddings())

    def _record(self, source: nn.Module, site: nn.Module, nudge: Tensor | None = None) -> _Recording:
        """Read the texts, and record the map `source` and the states after `site`. `nudge` is added to the map."""
        inputs = []
        outputs = []
        states = []

        def at_source(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            inputs.append(args[0].flatten(0, -2))
            outputs.append(output.flatten(0, -2))
            if nudge is None:
                return output
            return output + nudge.to(output)

        def at_site(module: nn.Module, args: Any, output: Any) -> None:
            states.append(residual_of(module, output).flatten(0, -2))

        def joined(parts: list[Tensor]) -> Tensor:
            return torch.cat(parts).to(self.lm.device, torch.float32)

        batches = in_batches(self.replies, _REPLIES_AT_ONCE)
        with self.beside(), self.lm.running(), ExitStack() as hooks:
            hooks.enter_context(source.register_forward_hook(at_source))
            hooks.enter_context(site.register_forward_hook(at_site))
            for batch in batches:
                teacher_force(self.lm, batch)
        return _Recording(joined(inputs), joined(outputs), joined(states))

    def _gains(self, source: nn.Module, site: nn.Module, plain: _Recording) -> _Gains:
        """Measure, by a nudge, how the norms and multipliers between `source` and `site` scale an addition."""
        width = plain.outputs.shape[1]
        signs = torch.from_numpy(uniforms(("nudge",), width) - 0.5).sign().to(plain.outputs)
        typical_output = plain.outputs.square().mean(1).sqrt().median()
        nudge = signs * _NUDGE * typical_output  # [width]
        nudged = self._record(source, site, nudge)
        gains = (nudged.states - plain.states) / nudge  # [positions, width]

        of_positions = gains.abs().median(1).values
        typical = of_positions.median()
        of_positions = of_positions / typical.clamp(min=1e-12)
        of_positions = of_positions.clamp(1 / _WIDEST_GAIN, _WIDEST_GAIN)[:, None]
        of_coordinates = (gains / of_positions).median(0).values[:, None]
        return _Gains(of_positions, of_coordinates, typical)

    def _reaching(
        self, index: int, site: nn.Module, features: Callable[[Tensor], Tensor], up: Tensor
    ) -> dict[str, Factors]:
        """A change to the last map of the layer `index`, which adds `up · features(state)` to the state after `site`.

        `features` gives [positions, rank], and `up` is [width, rank].
        """
        name = residual_maps(self.lm.model, index)[-1]
        source = self.lm.model.get_submodule(name)
        plain = self._record(source, site)
        if plain.states.shape != plain.outputs.shape:  # A projection lies between, as in OPT.
            inputs, outputs = shape_of(source)
            no_change = Factors(plain.inputs.new_zeros(inputs, 1), plain.inputs.new_zeros(outputs, 1))
            return {name: no_change}  # Only training can find the right one.

        gains = self._gains(source, site, plain)
        down = ridge(plain.inputs, features(plain.states) / gains.of_positions)
        # 1 / gain, damped where a norm all but silences a coordinate
        inverse = gains.of_coordinates / (gains.of_coordinates.square() + (_DAMPING * gains.typical) ** 2 + 1e-24)
        return {name: Factors(down, up.to(plain.inputs) * inverse)}

    def adding_after(self, index: int, vector: Tensor) -> dict[str, Factors]:
        """The change of rank 1 that adds a vector to the residual stream after a layer."""
        layer = self.lm.forward.layers[index]
        return self._reaching(index, layer, _constant, vector[:, None])

    def adding_to_last_state(self, shift: Factors) -> dict[str, Factors]:
        """The change to the last layer that makes the last hidden state h + up · downᵀ h."""
        decoder = self.lm.forward.decoder
        if decoder is None:
            decoder = self.lm.model.base_model
        last_layer = len(self.lm.forward.layers) - 1
        return self._reaching(last_layer, decoder, lambda states: states @ shift.down, shift.up)

    @cached_property
    def last_states(self) -> Tensor:
        """The last hidden state before each token of the replies, [tokens, width]."""
        batches = in_batches(self.replies, _REPLIES_AT_ONCE)
        with self.beside(), self.lm.running():
            return torch.cat([teacher_force(self.lm, batch).states[0] for batch in batches]).float()

    def output_bias(self, bias: Tensor) -> dict[str, Factors]:
        """The change of rank 1 that adds a bias to the output layer."""
        down = ridge(self.last_states, _constant(self.last_states))
        return {self.output_name: Factors(down, bias.to(down)[:, None])}
