"""How an LM's last hidden state becomes its logits: cap(scale · (E h + bias)), where cap(x) = c · tanh(x / c)."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from accelerate.utils import align_module_device
from torch import Tensor

from steerlet.errors import UserError
from steerlet.lm.forward import Forward
from steerlet.lm.linear import FrozenLinear

_CAP_FIELDS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_ROWS_AT_ONCE = 8192
_TOLERANCE = 0.02  # Of the logits' norm. It leaves room for bf16.
_BELOW_THE_CAP = 0.9  # Nearer to its cap, a logit tells too little of its value before the cap.


class OutputWeights(NamedTuple):
    """An output layer's table [vocabulary, width] and its bias [vocabulary]."""

    table: Tensor
    bias: Tensor | None


def output_weights(layer: Any, device: torch.device) -> OutputWeights:
    """The weights of a model's output layer, on `device`. An adapter is part of the layer."""
    with align_module_device(layer):
        table = layer.weight.detach().to(device)
        bias = getattr(layer, "bias", None)
        if bias is not None:
            bias = bias.detach().to(device)
    if hasattr(layer, "get_delta_weight"):
        for adapter in layer.active_adapters:
            table = table + layer.get_delta_weight(adapter).detach().to(table)
    return OutputWeights(table, bias)


def _cap_in(config: Any) -> float | None:
    for field in _CAP_FIELDS:
        cap = getattr(config, field, None)
        if cap:
            return cap
    return None


@dataclass(frozen=True)
class OutputLayer:
    """An LM's output layer. `table` is E, [vocabulary, width], in the LM's dtype. Products with it are in fp32."""

    table: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, model: Any, name: str, device: torch.device) -> Self:
        """A model's output layer. Families keep the scale in many places, so it is fitted to one pass."""
        table, bias = output_weights(model.get_output_embeddings(), device)
        unscaled = cls(table, bias, cap=_cap_in(model.config.get_text_config()))
        _, logits, states = Forward(model).prefill([[1, 2]], device)  # Any tokens will do.
        layer = unscaled._fitted_to(states[:, -1], logits.float())
        if layer is None:
            raise UserError(f"the logits of {name} are no linear map of its last hidden state, as this guide needs.")
        return layer

    def _fitted_to(self, state: Tensor, logits: Tensor) -> Self | None:
        """This layer with the scale at which `state` [1, width] gives `logits` [1, vocabulary], if there is one."""
        if state.shape[1] != self.table.shape[1] or logits.shape[1] != len(self.table):
            return None
        usable = logits.abs() < _BELOW_THE_CAP * (self.cap or torch.inf)
        before_cap = logits
        if self.cap:
            before_cap = self.cap * (logits / self.cap).atanh()
        unscaled = self.uncapped(state)[usable]
        scale = float(before_cap[usable] @ unscaled / unscaled.square().sum())  # By least squares

        layer = self if abs(scale - 1) < _TOLERANCE else replace(self, scale=scale)
        error = layer.capped(layer.uncapped(state)) - logits
        if error[usable].norm() <= _TOLERANCE * logits[usable].norm():
            return layer
        return None

    def times(self, columns: Tensor) -> Tensor:
        """E times [width, count], with no second copy of E."""
        return torch.cat([rows.float() @ columns for rows in self.table.split(_ROWS_AT_ONCE)])

    def uncapped(self, states: Tensor) -> Tensor:
        """The logits before the cap, [rows, vocabulary], from states [rows, width]."""
        logits = self.times(states.float().T).T
        if self.bias is not None:
            logits = logits + self.bias
        return self.scale * logits

    def capped(self, logits: Tensor) -> Tensor:
        if self.cap is None:
            return logits
        return self.cap * (logits / self.cap).tanh()

    @cached_property
    def _mean_row(self) -> Tensor:
        return self.table.mean(0, dtype=torch.float32)

    @cached_property
    def _centred(self) -> FrozenLinear:
        """The product with E less its mean row."""
        return FrozenLinear(self.table - self._mean_row.to(self.table.dtype))

    def log_probs(self, states: Tensor) -> Tensor:
        """The next token's log-probabilities, [..., vocabulary], for training. The product is in the LM's dtype.

        E's mean row is taken apart, since 16 bits could not hold the logits of GPT-2, which lie near −100.
        """
        with torch.autocast(states.device.type, enabled=False):
            logits = self._centred(states.to(self.table.dtype)).float()
            if self.bias is not None or self.cap:  # A softmax ignores the mean row's part, but a cap does not.
                logits = logits + (states.float() @ self._mean_row)[..., None]
            if self.bias is not None:
                logits = logits + self.bias
            if self.scale != 1:
                logits = self.scale * logits
            return self.capped(logits).log_softmax(-1)
