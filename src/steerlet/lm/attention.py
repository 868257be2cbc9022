"""The attention function that `transformers` calls in every layer of a frozen LM.

Rows that continue one context attend to a single copy of its keys and values, as one matrix product, and then to their
own. The two results are joined by their log-sum-exps (Hydragen, Juravsky et al., 2024). The family's own code builds
the mask, so windows, chunks and padding need none here.
"""

import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from steerlet.lm.cache import JointCache, KVCache
from steerlet.lm.kernels import aligned

IMPLEMENTATION = "steerlet"


class _Running(threading.local):
    """The pass that this thread is in. Some families drop the keywords that they do not know, so none is used."""

    def __init__(self) -> None:
        self.cache: KVCache | None = None
        self.states: Any = None
        self.vectors: dict[int, Tensor] = {}
        #: What adapters add to each linear map, as `adapting.Terms`
        self.terms: dict[str, Any] = {}
        #: A server's, by which several requests take turns
        self.scheduler: Any = None


running = _Running()


def _bias(is_seen: Tensor, dtype: torch.dtype) -> Tensor:
    """It is finite, so that a query which sees none of a part's keys gives that part no weight, and no NaN."""
    return torch.zeros_like(is_seen, dtype=dtype).masked_fill_(~is_seen, torch.finfo(dtype).min / 4)


def _mask(attention_mask: Tensor | None = None, dtype: torch.dtype = torch.float32, **options: Any) -> Tensor | None:
    """Asking whether a padding mask hides anything would wait for the device, so it is never asked."""
    options["allow_is_causal_skip"] = options.get("allow_is_causal_skip", True) and attention_mask is None
    is_seen = sdpa_mask(attention_mask=attention_mask, **options)
    return None if is_seen is None else _bias(is_seen, dtype)


def _fused(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """Attention, and the log-sum-exp of its scores [..., 1]."""
    if not query.is_cuda:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, lse = kernel(query, key, value, attn_mask=bias, scale=scale)
        return output, lse[..., None]
    if bias is not None:
        bias = aligned(bias).expand(*query.shape[:3], -1)
    output, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, scale=scale)
    return output, lse[..., : query.shape[2], None]


def _scores(query: Tensor, key: Tensor, bias: Tensor | None, scale: float, cap: float | None) -> Tensor:
    scores = (query * scale) @ key.mT
    scores = scores if cap is None else (scores / cap).tanh() * cap
    return scores if bias is None else scores + bias


def _tiled(bias: Tensor | None, times: int) -> Tensor | None:
    return bias if bias is None or bias.shape[2] == 1 else bias.repeat(1, 1, times, 1)


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Queries are [rows, heads, T, D], and the result is [rows, T, heads, D]."""
    cache: Any = running.cache
    if not isinstance(cache, JointCache):
        return _attend(cache, module, query, key, value, attention_mask, options)
    outputs = []
    queries, keys, values = (part.split(cache.sizes) for part in (query, key, value))
    masks = cache.masks_of_members(attention_mask)
    for index, member in enumerate(cache.members):
        output, _ = _attend(member, module, queries[index], keys[index], values[index], masks[index], options)
        outputs.append(output)
    return torch.cat(outputs), None


def _attend(
    cache: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, options: Any
) -> tuple[Tensor, None]:
    key, value, shared = (key, value, None) if cache is None else cache.append(key, value)
    cap, sinks, mask = options.get("softcap"), options.get("s_aux"), attention_mask
    (rows, heads, count, size), is_plain = query.shape, cap is None and sinks is None
    if is_plain and not shared and (cache is None or count > 1):
        return sdpa_attention_forward(module, query, key, value, mask, **options)

    group, scale = heads // key.shape[1], options.get("scaling") or size**-0.5
    if mask is None and count > 1:
        mask = _bias(query.new_ones(1, 1, count, count, dtype=torch.bool).tril(), query.dtype)
    query = query.reshape(rows, -1, group * count, size)  # Heads that share keys are more queries of one head.
    if is_plain and not shared:
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale).reshape(rows, 1, heads, -1), None
    own_bias = _tiled(None if mask is None else mask[..., -key.shape[2] :], group)
    if shared:
        shared_bias = None if mask is None else cache.first_of_each_context(mask[..., : -key.shape[2]])
        shared_bias, by_context = _tiled(shared_bias, cache.copies * group), cache.by_context(query)
        # These kernels have no cap and no sinks, and their log-sum-exps have no gradient.
        has_kernel = size == value.shape[3] and (query.is_cpu or (query.is_cuda and size % 8 == 0))
        if is_plain and has_kernel and not torch.is_grad_enabled():
            output, lse = _fused(query, key, value, own_bias, scale)
            of_shared, shared_lse = map(cache.by_row, _fused(by_context, shared[0], shared[1], shared_bias, scale))
            output = output.lerp(of_shared, (shared_lse - lse).sigmoid().to(output.dtype))
            return output.reshape(rows, heads, count, -1).transpose(1, 2).contiguous(), None

    scores = [_scores(query, key, own_bias, scale, cap)]
    if shared:
        scores.append(cache.by_row(_scores(by_context, shared[0], shared_bias, scale, cap)))
    if sinks is not None:
        scores.append(sinks.repeat_interleave(count).view(-1, group * count, 1).expand(rows, -1, -1, -1).to(query))
    weights = torch.cat(scores, -1).softmax(-1).split([part.shape[3] for part in scores], -1)
    output = weights[0] @ value
    if shared:
        output = output + cache.by_row(cache.by_context(weights[1]) @ shared[1])
    return output.view(rows, heads, count, -1).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
