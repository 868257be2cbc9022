"""A sample of an LM's weights, by which it is known in another precision.

Rounding tells of each weight only an interval in which it lay: about 0.5% to either side in 16 bits, and the cell of
its code in 8 or 4 bits. Two LMs may be the same model only if the intervals of each sampled weight overlap. That is far
stricter than a bound on their distance. A fine-tune moves a weight by much less than 4 bits do, but it moves some of
the 2,048 out of their cells.
"""

import base64
import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from steerlet.keys import uniforms
from steerlet.models.pretrained import weight_in_memory
from steerlet.models.quantised import in_usual_layout, is_in_4_bits, is_quantised

_SAMPLES = 2048
# A relative error. bf16 rounds by up to 2⁻⁸. The rest is for fp16, which may hold the model, and holds the bounds.
_ROUNDING = 2**-8 + 2**-10
_SMALLEST_IN_FP16 = 2**-24
_LARGEST_INT8_CODE = 127
# Quantising from bf16 and from fp32 gives about 1% of the weights neighbouring codes.
_MOST_MOVED = 0.03


class Intervals(NamedTuple):
    """The bounds of some numbers, [count] each."""

    low: Tensor
    high: Tensor

    def widened(self, share: float) -> "Intervals":
        return Intervals(self.low - share * self.low.abs(), self.high + share * self.high.abs())

    def times(self, scales: "Intervals") -> "Intervals":
        products = torch.stack([bound * scale for bound in self for scale in scales])  # [4, count]
        return Intervals(products.amin(0), products.amax(0))

    def overlap(self, other: Self) -> bool:
        """Whether each interval meets its counterpart."""
        if len(self.low) != len(other.low):
            return False
        return not ((self.low > other.high) | (other.low > self.high)).any()

    def nearly_coincide(self, other: Self) -> bool:
        """For LMs that were quantised alike. Their neighbouring cells touch, so `overlap` says little."""
        middles = (self.low + self.high) / 2
        has_moved = (middles < other.low) | (middles > other.high)
        return float(has_moved.float().mean()) <= _MOST_MOVED

    def as_text(self) -> str:
        bounds = torch.stack(self).half().numpy().astype("<f2")
        return base64.b64encode(bounds.tobytes()).decode()

    @classmethod
    def from_text(cls, text: str) -> Self:
        bounds = np.frombuffer(base64.b64decode(text), dtype="<f2").astype(np.float32)
        low, high = torch.from_numpy(bounds).view(2, -1)
        return cls(low, high)


def _taken(tensor: Tensor, places: Tensor) -> Tensor:
    """Those of its values, on the CPU."""
    return tensor.detach().flatten()[places.to(tensor.device)].cpu()


def _cells(codes: Tensor, codebook: Tensor) -> Intervals:
    """The numbers from −1 to 1 that round to each code."""
    levels = codebook.cpu().float().unique()  # Sorted. FP4 has two codes for 0.
    edges = torch.cat([torch.tensor([-1.0]), (levels[:-1] + levels[1:]) / 2, torch.tensor([1.0])])
    ranks = torch.searchsorted(levels, codebook.cpu().float()[codes.long()])
    return Intervals(edges[ranks], edges[ranks + 1])


def _block_scales(state: Any, blocks: Tensor) -> Intervals:
    """The largest magnitude in each of those blocks of 4-bit weights. Double quantisation holds it in 8 bits."""
    if not state.nested:
        scales = _taken(state.absmax, blocks).float()
        return Intervals(scales, scales)
    cells = _cells(_taken(state.absmax, blocks), state.state2.code)
    outer_scales = _taken(state.state2.absmax, blocks // state.state2.blocksize).float()
    offset = float(state.offset)
    return Intervals(offset + cells.low * outer_scales, offset + cells.high * outer_scales)


def _in_4_bits(weight: Any, shares: Tensor) -> Intervals:
    weight = in_usual_layout(weight)
    state = weight.quant_state
    places = (shares * math.prod(state.shape)).long()
    pairs = _taken(weight.data.view(torch.uint8), places // 2)  # A byte holds two codes, the first in its upper half.
    codes = torch.where(places % 2 == 0, pairs >> 4, pairs & 0xF)
    scales = _block_scales(state, places // state.blocksize)
    return _cells(codes, state.code).times(scales.widened(_ROUNDING))


def _in_8_bits(module: Any, weight: Any, shares: Tensor) -> Intervals:
    places = (shares * weight.numel()).long()
    codes = _taken(weight.data, places).float()
    row_scales = module.state.SCB if weight.SCB is None else weight.SCB  # The first pass moves them.
    steps = _taken(row_scales, places // module.in_features).float() / _LARGEST_INT8_CODE
    return Intervals((codes - 0.5) * steps, (codes + 0.5) * steps).widened(_ROUNDING)


def _in_floats(module: nn.Module, weight: Tensor, shares: Tensor) -> Intervals:
    """They are rounded to bf16, so that a model has one sample in fp32 and in bf16."""
    places = (shares * weight.numel()).long()
    if isinstance(module, Conv1D) and weight.ndim == 2:  # Once it is quantised, it is stored as [outputs, inputs].
        inputs, outputs = weight.shape
        places = places % inputs * outputs + places // inputs
    values = _taken(weight, places).bfloat16().float()
    return Intervals(values - _SMALLEST_IN_FP16, values + _SMALLEST_IN_FP16)


def _order(name: str) -> tuple[list[int], list[str]]:
    """Sorts parameters alike with and without a wrapper or an adapter, which change the start of a name."""
    parts = [part for part in name.split(".") if part != "base_layer"]
    layer_numbers = [int(part) for part in parts if part.isdigit()]
    return layer_numbers, parts[::-1]


def sample_weights(model: nn.Module, names: list[str]) -> Intervals:
    """Equally many weights from each of the named parameters, at places that depend only on its size."""
    names = sorted((name for name in names if model.get_parameter(name).numel()), key=_order)
    count = math.ceil(_SAMPLES / len(names))
    draws = torch.from_numpy(uniforms(("sampled weights",), len(names) * count)).view(len(names), count)

    samples = []
    for name, shares in zip(names, draws, strict=True):
        module = model.get_submodule(name.rpartition(".")[0])
        with weight_in_memory(model, name) as weight:
            if is_in_4_bits(weight):
                samples.append(_in_4_bits(weight, shares))
            elif is_quantised(weight):
                samples.append(_in_8_bits(module, weight, shares))
            else:
                samples.append(_in_floats(module, weight, shares))
    low = torch.cat([sample.low for sample in samples])
    high = torch.cat([sample.high for sample in samples])
    return Intervals(low, high).widened(_ROUNDING)
