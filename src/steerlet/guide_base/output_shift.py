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


class LowRank(nn.Module):
    """U = up · downᵀ, and b."""

    def __init__(self, down: Tensor, up: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.down, self.up = (nn.Parameter(part.detach().float().contiguous(), False) for part in (down, up))
        self.bias = None if bias is None else nn.Parameter(bias.detach().float(), False)

    def token_factors(self, layer: OutputLayer) -> Tensor:
        """E · up, [vocabulary, rank]."""
        factors = layer.times(self.up)
        return factors - factors.mean(0)

    def add_to(self, logits: Tensor, states: Tensor, factors: Tensor, scale: float = 1.0) -> Tensor:
        """In place. `factors` are the token factors, transposed."""
        logits.addmm_(states.float() @ self.down, factors, alpha=scale)
        return logits if self.bias is None else logits.add_(self.bias, alpha=scale)


class _Shifted(Wrapper):
    def __init__(self, inner: DecodeState, layer: OutputLayer, shift: LowRank, factors: Tensor) -> None:
        super().__init__(inner)
        self.layer, self.shift, self.factors = layer, shift, factors

    def logits(self) -> Tensor:
        logits, hidden, layer = self.inner.logits(), self.inner.hidden(), self.layer
        if layer.cap is None:
            return self.shift.add_to(logits, hidden, self.factors, layer.scale)
        before = layer.uncapped(hidden)  # Other guides may have changed the logits, so the cap cannot be undone.
        after = self.shift.add_to(before.clone(), hidden, self.factors, layer.scale)
        return logits.add_(layer.capped(after) - layer.capped(before))


class OutputShift(LinearGuide):
    """Its network is a `LowRank`, and its spec has that one's `rank`."""

    _factors: Tensor | None = None

    @staticmethod
    def summed(guides: Sequence[tuple["OutputShift", float]]) -> Any:
        """As one guide. Under a cap, shifts one after another would not add up as they do in a merged model."""
        first = next((one for one, _ in guides if one.network.bias is not None), guides[0][0])
        for other, _ in guides:
            if difference(other.spec.fingerprint, first.spec.fingerprint):
                raise UserError(f"these guides are for two LMs, {first.spec.lm} and {other.spec.lm}. Give one's.")
        down = torch.cat([one.network.down.cpu() for one, _ in guides], dim=1)
        up = torch.cat([weight * one.network.up.cpu() for one, weight in guides], dim=1)
        biases = [weight * one.network.bias.cpu() for one, weight in guides if one.network.bias is not None]
        spec = replace(first.spec, rank=down.shape[1], chat=any(one.spec.chat for one, _ in guides))
        whole = type(first)(LowRank(down, up, torch.stack(biases).sum(0) if biases else None), spec)
        whole.manifest = first.manifest
        return whole

    def times(self, weight: float) -> Self:
        return self.summed([(self, weight)])

    def attach(self, lm: FrozenLM, options: Options) -> None:
        super().attach(lm, options)
        with lm.running():
            self._factors = self.network.token_factors(lm.output_layer).T.contiguous()

    def steer(self, batch: Batch, start: Start) -> DecodeState:
        assert self._factors is not None
        return _Shifted(start(batch), batch.lm.output_layer, self.network, self._factors)

    def changes(self, activations: Activations) -> Changes:
        network = self.network
        low_rank = {activations.output_name: Factors(network.down, network.token_factors(activations.lm.output_layer))}
        return low_rank if network.bias is None else summed([low_rank, activations.output_bias(network.bias)])

    def hook(self, model: Any) -> Any:
        """A `LogitsProcessor` would get no states."""
        head = model.get_output_embeddings()
        network = self.network.to(head.weight.device)
        factors = network.token_factors(OutputLayer(*output_weights(head, head.weight.device))).T

        def shift(_: Any, given: tuple[Tensor], logits: Tensor) -> Tensor:
            with torch.autocast(logits.device.type, enabled=False):
                flat = logits.flatten(0, -2).to(torch.float32, copy=True)
                return network.add_to(flat, given[0].flatten(0, -2), factors).view(logits.shape)

        return head.register_forward_hook(shift)
