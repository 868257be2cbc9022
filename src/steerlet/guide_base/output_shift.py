"""Guides that shift the output layer: logits = E (h + U h) + b, where U has low rank, before any scale or cap.

E's mean row is left out of the shift. That moves all logits alike, which a softmax ignores, but a cap and bf16 do not.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from steerlet.errors import UserError
from steerlet.generation.contract import Batch, Start, Wrapper
from steerlet.generation.options import Options
from steerlet.guide_base.linear import LinearGuide
from steerlet.lm.activations import Activations
from steerlet.lm.decoding import DecodeState
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.identity import difference
from steerlet.lm.low_rank import Changes, Factors, summed
from steerlet.lm.output_layer import OutputLayer, output_weights


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach().float().contiguous(), requires_grad=False)


class LowRank(nn.Module):
    """A shift of the output layer: U = up · downᵀ, whose factors are [width, rank], and a bias b, [vocabulary]."""

    def __init__(self, down: Tensor, up: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.down = _frozen(down)
        self.up = _frozen(up)
        self.bias = None if bias is None else _frozen(bias)

    def token_factors(self, layer: OutputLayer) -> Tensor:
        """E · up, [vocabulary, rank], less its mean row."""
        factors = layer.times(self.up)
        return factors - factors.mean(0)

    def add_to(self, logits: Tensor, states: Tensor, factors: Tensor, scale: float = 1.0) -> Tensor:
        """Add the shift for `states` [rows, width] to `logits`, in place. `factors` is `token_factors`, transposed."""
        logits.addmm_(states.float() @ self.down, factors, alpha=scale)
        if self.bias is not None:
            logits.add_(self.bias, alpha=scale)
        return logits


class _Shifted(Wrapper):
    """A decoding state whose logits are shifted."""

    def __init__(self, inner: DecodeState, layer: OutputLayer, shift: LowRank, factors: Tensor) -> None:
        super().__init__(inner)
        self.layer = layer
        self.shift = shift
        self.factors = factors

    def logits(self) -> Tensor:
        logits = self.inner.logits()
        hidden = self.inner.hidden()
        layer = self.layer
        if layer.cap is None:
            return self.shift.add_to(logits, hidden, self.factors, layer.scale)
        before = layer.uncapped(hidden)  # Other guides may have changed the logits, so the cap cannot be undone.
        after = self.shift.add_to(before.clone(), hidden, self.factors, layer.scale)
        return logits.add_(layer.capped(after) - layer.capped(before))


class OutputShift(LinearGuide):
    """A guide that shifts the output layer. Its network is a `LowRank`, and its spec has that one's `rank`."""

    _factors: Tensor | None = None

    @staticmethod
    def summed(guides: Sequence[tuple["OutputShift", float]]) -> Any:
        """Weighted guides as one. Under a cap, shifts one after another would not add up as in a merged model."""
        with_bias = [(guide, weight) for guide, weight in guides if guide.network.bias is not None]
        first, _ = with_bias[0] if with_bias else guides[0]  # The sum takes its class, which must hold a bias if any.
        for guide, _ in guides:
            if difference(guide.spec.fingerprint, first.spec.fingerprint):
                raise UserError(f"these guides are for two LMs, {first.spec.lm} and {guide.spec.lm}. Give one's.")

        down = torch.cat([guide.network.down.cpu() for guide, _ in guides], dim=1)
        up = torch.cat([weight * guide.network.up.cpu() for guide, weight in guides], dim=1)
        bias = None
        if with_bias:
            bias = torch.stack([weight * guide.network.bias.cpu() for guide, weight in with_bias]).sum(0)
        is_chat = any(guide.spec.chat for guide, _ in guides)
        total = type(first)(LowRank(down, up, bias), replace(first.spec, rank=down.shape[1], chat=is_chat))
        total.manifest = first.manifest
        return total

    def times(self, weight: float) -> Self:
        return self.summed([(self, weight)])

    def attach(self, lm: FrozenLM, options: Options) -> None:
        super().attach(lm, options)
        with lm.running():
            self._factors = self.network.token_factors(lm.output_layer).T.contiguous()  # [rank, vocabulary]

    def steer(self, batch: Batch, start: Start) -> DecodeState:
        assert self._factors is not None
        return _Shifted(start(batch), batch.lm.output_layer, self.network, self._factors)

    def changes(self, activations: Activations) -> Changes:
        token_factors = self.network.token_factors(activations.lm.output_layer)
        changes = {activations.output_name: Factors(self.network.down, token_factors)}
        if self.network.bias is None:
            return changes
        return summed([changes, activations.output_bias(self.network.bias)])

    def hook(self, model: Any) -> Any:
        """Shift a live model's logits by a hook on its output layer. A `LogitsProcessor` would get no states."""
        head = model.get_output_embeddings()
        network = self.network.to(head.weight.device)
        table, bias = output_weights(head, head.weight.device)
        factors = network.token_factors(OutputLayer(table, bias)).T  # [rank, vocabulary]

        def shift(module: nn.Module, args: tuple[Tensor], logits: Tensor) -> Tensor:
            with torch.autocast(logits.device.type, enabled=False):
                states = args[0].flatten(0, -2)
                shifted = logits.flatten(0, -2).to(torch.float32, copy=True)
                return network.add_to(shifted, states, factors).view(logits.shape)

        return head.register_forward_hook(shift)
