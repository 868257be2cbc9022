"""From logits to tokens: filter, then draw by the inverse CDF with given uniforms."""

import numpy as np
import torch
from torch import Tensor

from steerlet.models.settings import MinP, Sampling

UNIFORMS_PER_DRAW = 2
_BLOCK = 256  # Tokens in a block of a draw. Seeded samples depend on it.
_SEARCHED_BLOCK = 128  # Tokens in a block of `top`
_LEAST_GAIN = 8  # `top` searches blocks only if that leaves it this many times fewer tokens.


def _invert(weights: Tensor, uniform: Tensor) -> Tensor:
    """For each row, the index whose share of the weights covers `uniform`. A weight of 0 covers nothing."""
    cdf = weights.cumsum(-1, dtype=torch.float64)
    target = uniform[:, None] * cdf[:, -1:]  # [rows, 1]
    return torch.searchsorted(cdf, target).clamp_(max=weights.shape[1] - 1)


def _draw_index(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Draw a block of the vocabulary, then a token in it.

    Two short CDFs cost less than one long one. They also have far fewer edges, so rounding in the logits, which can
    differ between batch sizes, all but never moves a draw to a neighbouring token.
    """
    size = weights.shape[1]
    if size <= _BLOCK:
        return _invert(weights, uniforms[:, 0])
    in_full_blocks = size - size % _BLOCK
    full_totals = weights[:, :in_full_blocks].unflatten(1, (-1, _BLOCK)).sum(-1)
    last_total = weights[:, in_full_blocks:].sum(-1, keepdim=True)
    block = _invert(torch.cat([full_totals, last_total], dim=1), uniforms[:, 0])  # [rows, 1]
    members = block * _BLOCK + torch.arange(_BLOCK, device=weights.device)  # [rows, block]
    # The last block reaches past the vocabulary, where its weights are 0.
    member_weights = weights.gather(1, members.clamp(max=size - 1)) * (members < size)
    return members.gather(1, _invert(member_weights, uniforms[:, 1]))


def top(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`logits.topk(count)`, which a CPU finds far sooner among the `count` blocks that have the highest peaks."""
    size = logits.shape[1]
    if not logits.is_cpu or size < _LEAST_GAIN * count * _SEARCHED_BLOCK:
        return logits.topk(count)
    in_full_blocks = size - size % _SEARCHED_BLOCK
    peaks = logits[:, :in_full_blocks].unflatten(1, (-1, _SEARCHED_BLOCK)).amax(-1)
    blocks = peaks.topk(count).indices  # [rows, count]
    in_blocks = (blocks[..., None] * _SEARCHED_BLOCK + torch.arange(_SEARCHED_BLOCK)).flatten(1)
    left_over = torch.arange(in_full_blocks, size).expand(len(logits), -1)
    members = torch.cat([in_blocks, left_over], dim=1)
    values, places = logits.gather(1, members).topk(count)
    return values, members.gather(1, places)


def _descending(logits: Tensor) -> Tensor:
    """Each row's values, the highest first. On a CPU NumPy has vector instructions, and is many times as fast."""
    if logits.device.type == "cpu":
        return torch.from_numpy(np.sort(logits.numpy())).flip(-1)
    return logits.sort(descending=True).values


def _token_at(rank: Tensor, logits: Tensor, ordered: Tensor) -> Tensor:
    """The token that has `rank` [rows, 1] in a stable sort of `logits`, whose values are `ordered`."""
    value = ordered.gather(1, rank)
    among_equals = rank - (ordered > value).sum(-1, keepdim=True)
    equals_so_far = (logits == value).cumsum(-1)
    return torch.searchsorted(equals_so_far, among_equals + 1).clamp_(max=logits.shape[1] - 1)


def _draw_place(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> Tensor:
    """The column [rows, 1] that is drawn from each row of logits. Under top-p, they must be in descending order."""
    logits.sub_(logits.amax(-1, keepdim=True))
    if sampling.temperature != 1:
        logits.div_(sampling.temperature)
    weights = logits.exp_()  # The likeliest token's is 1.
    if sampling.top_p < 1:
        cdf = weights.cumsum(-1)
        mass_before = cdf - weights
        weights.masked_fill_(mass_before >= sampling.top_p * cdf[:, -1:], 0)
    if isinstance(sampling, MinP):
        weights.masked_fill_(weights < sampling.min_p, 0)
    return _draw_index(weights, uniforms)


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> Tensor:
    """One token for each row of logits [rows, vocabulary], which are overwritten. Uniforms are [rows, 2], in fp64."""
    if 0 < sampling.top_k < logits.shape[1]:
        logits, ids = top(logits, sampling.top_k)
        return ids.gather(1, _draw_place(logits, uniforms, sampling))[:, 0]
    if sampling.top_p < 1:
        ordered = _descending(logits)
        rank = _draw_place(ordered.clone(), uniforms, sampling)
        return _token_at(rank, logits, ordered)[:, 0]
    return _draw_place(logits, uniforms, sampling)[:, 0]
