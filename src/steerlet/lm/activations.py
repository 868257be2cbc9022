"""An LM's activations on some texts, by which an addition to its states becomes a change to its weights.

Most families have no bias to add a vector v to. But a map's input x has a direction a for which aᵀx is nearly 1 at
every position, so ΔW = v aᵀ adds v. Ridge regression finds a.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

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
    """[inputs, targets]. It solves the smaller of the two equal systems."""
    x, y = inputs.cpu().double(), targets.cpu().double()
    gram = x.T @ x if len(x) >= x.shape[1] else x @ x.T
    gram.diagonal().add_(strength * len(x) * x.square().mean(1).median() + 1e-12)
    solved = torch.linalg.solve(gram, x.T @ y) if len(x) >= x.shape[1] else x.T @ torch.linalg.solve(gram, y)
    return solved.float().to(inputs.device)


@dataclass(frozen=True)
class Activations:
    """What a linear guide's `changes` is given. `write` gives the texts, which many guides never need."""

    lm: FrozenLM
    write: Callable[[], Sequence[Reply]]

    @cached_property
    def replies(self) -> Sequence[Reply]:
        return self.write()

    @property
    def output_name(self) -> str:
        return name_in(self.lm.model, self.lm.model.get_output_embeddings())

    def _record(self, source: nn.Module, site: nn.Module, nudge: Tensor | None = None) -> list[Tensor]:
        """At every position: what `source` is given and gives, and what `site` gives."""
        seen, replies = defaultdict[int, list[Tensor]](list), sorted(self.replies, key=lambda x: sum(map(len, x)))

        def at_source(_: Any, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
            seen[0].append(given[0].flatten(0, -2))
            seen[1].append(output.flatten(0, -2))
            return output if nudge is None else output + nudge.to(output)

        def at_site(module: nn.Module, _: Any, output: Any) -> None:
            seen[2].append(residual_of(module, output).flatten(0, -2))

        with self.lm.running(), ExitStack() as hooks:
            hooks.enter_context(source.register_forward_hook(at_source))
            hooks.enter_context(site.register_forward_hook(at_site))
            for start in range(0, len(replies), _REPLIES_AT_ONCE):
                force(self.lm, replies[start : start + _REPLIES_AT_ONCE])
        return [torch.cat(seen[place]).to(self.lm.device, torch.float32) for place in range(3)]

    def _reaching(
        self, index: int, site: nn.Module, features: Callable[[Tensor], Tensor], up: Tensor
    ) -> dict[str, Factors]:
        """A change to a layer's last map, which adds `up · features(state)` to the state that `site` gives.

        Norms and multipliers may lie between. A nudge measures their gain, as one for each position times one for
        each coordinate.
        """
        source = self.lm.model.get_submodule(name := residual_maps(self.lm.model, index)[-1])
        inputs, outputs, states = self._record(source, site)
        if states.shape != outputs.shape:  # A projection lies between, as in OPT, so only training can find it.
            return {name: Factors(*(inputs.new_zeros(size, 1) for size in shape_of(source)))}
        signs = torch.from_numpy(uniforms(("nudge",), outputs.shape[1]) - 0.5).sign().to(outputs)
        nudge = signs * _NUDGE * outputs.square().mean(1).sqrt().median()
        gains = (self._record(source, site, nudge)[2] - states) / nudge
        typical = (of_positions := gains.abs().median(1).values).median()
        of_positions = (of_positions / typical.clamp(min=1e-12)).clamp(1 / _WIDEST_GAIN, _WIDEST_GAIN)[:, None]
        of_coordinates = (gains / of_positions).median(0).values[:, None]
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
        with self.lm.running():
            starts = range(0, len(self.replies), _REPLIES_AT_ONCE)
            return torch.cat([force(self.lm, self.replies[x : x + _REPLIES_AT_ONCE]).states[0] for x in starts]).float()

    def output_bias(self, bias: Tensor) -> dict[str, Factors]:
        """The change of rank 1 that adds a bias to the output layer."""
        down = ridge(self.last_states, torch.ones_like(self.last_states[:, :1]))
        return {self.output_name: Factors(down, bias.to(down)[:, None])}
