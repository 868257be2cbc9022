"""From logits to tokens: filter, then draw by the inverse CDF with given uniforms."""

import numpy as np
import torch
from torch import Tensor

from steerlet.models.settings import MinP, Sampling

UNIFORMS_PER_DRAW = 2
_BLOCK = 256
_SEARCHED_BLOCK = 128


def _invert(weights: Tensor, uniform: Tensor) -> Tensor:
    """For each row, the index whose share of the weights covers `uniform`. A weight of 0 covers nothing."""
    cdf = weights.cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(cdf, uniform[:, None] * cdf[:, -1:]).clamp_(max=weights.shape[1] - 1)


def _draw_index(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Draw a block of the vocabulary, then a token in it.

    Two short CDFs cost less than one long one. They also have far fewer edges, so rounding in the logits, which can
    differ between batch sizes, all but never moves a draw to a neighbouring token.
    """
    size = weights.shape[1]
    if size <= _BLOCK:
        return _invert(weights, uniforms[:, 0])
    whole = size - size % _BLOCK
    totals = [weights[:, :whole].unflatten(1, (-1, _BLOCK)).sum(-1), weights[:, whole:].sum(-1, keepdim=True)]
    block = _invert(torch.cat(totals, dim=1), uniforms[:, 0])
    members = block * _BLOCK + torch.arange(_BLOCK, device=weights.device)
    inside = weights.gather(1, members.clamp(max=size - 1)) * (members < size)
    return members.gather(1, _invert(inside, uniforms[:, 1]))


def top(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`logits.topk(count)`, which a CPU finds far sooner among the `count` blocks that have the highest peaks."""
    size = logits.shape[1]
    if not logits.is_cpu or size < 8 * count * _SEARCHED_BLOCK:
        return logits.topk(count)
    whole = size - size % _SEARCHED_BLOCK
    blocks = logits[:, :whole].unflatten(1, (-1, _SEARCHED_BLOCK)).amax(-1).topk(count).indices
    members = (blocks[..., None] * _SEARCHED_BLOCK + torch.arange(_SEARCHED_BLOCK)).flatten(1)
    members = torch.cat([members, torch.arange(whole, size).expand(len(logits), -1)], dim=1)
    values, places = logits.gather(1, members).topk(count)
    return values, members.gather(1, places)


def _descending(logits: Tensor) -> Tensor:
    """Values alone. NumPy sorts them with vector instructions, many times as fast as torch does on a CPU."""
    if logits.device.type == "cpu":
        return torch.from_numpy(np.sort(logits.numpy())).flip(-1)
    return logits.sort(descending=True).values


def _token_at(rank: Tensor, logits: Tensor, ordered: Tensor) -> Tensor:
    """The token that has `rank` [rows, 1] in a stable sort."""
    value = ordered.gather(1, rank)
    among_equals = rank - (ordered > value).sum(-1, keepdim=True)
    return torch.searchsorted((logits == value).cumsum(-1), among_equals + 1).clamp_(max=logits.shape[1] - 1)


def _draw_place(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> Tensor:
    """Under top-p, the logits must be in descending order."""
    logits.sub_(logits.amax(-1, keepdim=True))
    weights = (logits if sampling.temperature == 1 else logits.div_(sampling.temperature)).exp_()
    if sampling.top_p < 1:
        cdf = weights.cumsum(-1)
        weights.masked_fill_(cdf - weights >= sampling.top_p * cdf[:, -1:], 0)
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
        return _token_at(_draw_place(ordered.clone(), uniforms, sampling), logits, ordered)[:, 0]
    return _draw_place(logits, uniforms, sampling)[:, 0]
