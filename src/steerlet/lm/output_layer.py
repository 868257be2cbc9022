"""How an LM's last hidden state becomes its logits: cap(scale · (E h + bias)), where cap(x) = c · tanh(x / c)."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from accelerate.utils import align_module_device
from torch import Tensor

from steerlet.errors import UserError
from steerlet.lm.forward import Forward
from steerlet.lm.linear import FrozenLinear

_CAP_FIELDS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_ROWS_AT_ONCE = 8192
_TOLERANCE = 0.02  # Of the logits' norm. It leaves room for bf16.


def output_weights(layer: Any, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """Its table and its bias. An adapter is part of the layer."""
    with align_module_device(layer):
        weights = (layer.weight, getattr(layer, "bias", None))
        table, bias = (None if part is None else part.detach().to(device) for part in weights)
    assert table is not None
    if hasattr(layer, "get_delta_weight"):
        table = sum((layer.get_delta_weight(one).detach().to(table) for one in layer.active_adapters), table)
    return table, bias


@dataclass(frozen=True)
class OutputLayer:
    """`table` is E, [vocabulary, width], in the LM's own dtype. Products with it are taken in fp32."""

    table: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, model: Any, name: str, device: torch.device) -> Self:
        """Each family has its own name and place for the scale, so it is fitted to one pass, which also checks all."""
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        table, bias = output_weights(layer, device)
        found = cls(table, bias, cap=next(filter(None, (getattr(config, field, None) for field in _CAP_FIELDS)), None))
        _, logits, states = Forward(model).prefill([[1, 2]], device)
        logits, state = logits.float(), states[:, -1]
        if state.shape[1] == table.shape[1] and logits.shape[1] == len(table):
            raw, usable = found.uncapped(state), logits.abs() < 0.9 * (found.cap or torch.inf)
            wanted = (found.cap * (logits / found.cap).atanh() if found.cap else logits)[usable]
            scale = float(wanted @ raw[usable] / raw[usable].square().sum())
            found = found if abs(scale - 1) < _TOLERANCE else replace(found, scale=scale)
            if (found.capped(found.uncapped(state)) - logits)[usable].norm() <= _TOLERANCE * logits[usable].norm():
                return found
        raise UserError(f"the logits of {name} are no linear map of its last hidden state, as this guide needs.")

    def times(self, columns: Tensor) -> Tensor:
        """E times [width, count], with no second copy of E."""
        return torch.cat([part.float() @ columns for part in self.table.split(_ROWS_AT_ONCE)])

    def uncapped(self, states: Tensor) -> Tensor:
        raw = self.times(states.float().T).T
        return self.scale * (raw if self.bias is None else raw + self.bias)

    def capped(self, logits: Tensor) -> Tensor:
        return logits if self.cap is None else self.cap * (logits / self.cap).tanh()

    @cached_property
    def _centred(self) -> tuple[FrozenLinear, Tensor]:
        mean = self.table.mean(0, dtype=torch.float32)
        return FrozenLinear(self.table - mean.to(self.table.dtype)), mean

    def log_probs(self, states: Tensor) -> Tensor:
        """[..., vocabulary], for training: autograd can follow, and the product is in the LM's own dtype.

        E's mean row is taken apart, since 16 bits could not hold the logits of GPT-2, which lie near −100.
        """
        centred, mean = self._centred
        with torch.autocast(states.device.type, enabled=False):
            logits = centred(states.to(self.table.dtype)).float()
            if self.bias is not None or self.cap:
                logits = logits + (states.float() @ mean)[..., None] + (0 if self.bias is None else self.bias)
            return self.capped(logits if self.scale == 1 else self.scale * logits).log_softmax(-1)
