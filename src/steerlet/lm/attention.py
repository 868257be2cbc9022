"""The attention function that `transformers` calls in every layer of a frozen LM.

Attention to a text can be taken in parts, which are then joined by the log-sum-exps of their scores. Rows that continue
one context attend to a single copy of it, as one matrix product, and then to their own tokens (Hydragen, Juravsky et
al., 2024). In a step that requests share, every page is a part, and one batched call takes them all
(Flash-Decoding, Dao et al., 2023). The family's own code builds the mask, so windows, chunks and padding need none
here.
"""

import threading
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from steerlet.lm.cache import Attended, KeysValues, KVCache
from steerlet.lm.joint_cache import JointCache, Readers
from steerlet.lm.kernels import aligned

IMPLEMENTATION = "steerlet"
_CUDA_HEAD_ALIGNMENT = 8  # The efficient kernel takes only heads whose size is a multiple of it.


class _Running(threading.local):
    """The pass that this thread is in. Some families drop the keywords that they do not know, so none is used."""

    def __init__(self) -> None:
        self.cache: KVCache | None = None
        #: The decoder's last hidden states
        self.states: Tensor | None = None
        #: What is added to the residual stream after each layer
        self.vectors: dict[int, Tensor] = {}
        #: What adapters add to each linear map, as `adapting.Terms`
        self.terms: dict[str, Any] = {}


running = _Running()


class _Scoring(NamedTuple):
    """How a layer makes scores of its queries and keys.

    Attributes:
        scale: What multiplies their products.
        cap: Gemma 2's soft limit on a score.
        sinks: [heads]: gpt-oss's scores for attending to nothing.
    """

    scale: float
    cap: float | None
    sinks: Tensor | None

    @classmethod
    def of(cls, query: Tensor, options: dict[str, Any]) -> "_Scoring":
        scale = options.get("scaling")
        if not scale:
            scale = query.shape[3] ** -0.5
        return cls(scale, options.get("softcap"), options.get("s_aux"))

    @property
    def is_plain(self) -> bool:
        """Whether torch's kernels can compute it. They have no cap and no sinks."""
        return self.cap is None and self.sinks is None

    def scores(self, query: Tensor, keys: Tensor, bias: Tensor | None) -> Tensor:
        """[..., queries, slots]"""
        scores = (query * self.scale) @ keys.mT
        if self.cap is not None:
            scores = (scores / self.cap).tanh() * self.cap
        if bias is not None:
            scores = scores + bias
        return scores


class _Part(NamedTuple):
    """Attention to a part of a text: its output [..., D], and the log-sum-exp of its scores [..., 1]."""

    output: Tensor
    log_sum_exp: Tensor


def _hidden_score(dtype: torch.dtype) -> float:
    """The bias that hides a key. It is finite, so that a part which is wholly hidden gets no weight, and no NaN."""
    return torch.finfo(dtype).min / 4


def _bias(is_seen: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(is_seen, dtype=dtype).masked_fill_(~is_seen, _hidden_score(dtype))


def _mask(attention_mask: Tensor | None = None, dtype: torch.dtype = torch.float32, **options: Any) -> Tensor | None:
    """The family's mask as a bias, or None where it is plainly causal."""
    # Asking whether a padding mask hides anything would wait for the device, so it is never asked.
    options["allow_is_causal_skip"] = options.get("allow_is_causal_skip", True) and attention_mask is None
    is_seen = sdpa_mask(attention_mask=attention_mask, **options)
    return None if is_seen is None else _bias(is_seen, dtype)


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Attend to the running pass's cache, and to the new keys. Queries are [rows, heads, T, D].

    The result is [rows, T, heads, D]. The None stands for the weights, which are not kept.
    """
    cache = running.cache
    scoring = _Scoring.of(query, options)
    if isinstance(cache, JointCache):
        return _attend_to_pages(cache, query, cache.append_to_pages(key, value), attention_mask, scoring), None

    attended = Attended(KeysValues(key, value), None) if cache is None else cache.append(key, value)
    rows, heads, count, size = query.shape
    is_one_part = scoring.is_plain and attended.shared is None
    if is_one_part and (cache is None or count > 1):
        return sdpa_attention_forward(module, query, *attended.own, attention_mask, **options)

    # Heads that share keys become more queries of one head: [rows, key heads, group · T, D].
    group = heads // key.shape[1]
    grouped = query.reshape(rows, -1, group * count, size)
    if is_one_part:
        output = F.scaled_dot_product_attention(grouped, *attended.own, attention_mask, scale=scoring.scale)
        return output.reshape(rows, 1, heads, -1), None

    if attention_mask is None and count > 1:
        is_seen = query.new_ones(1, 1, count, count, dtype=torch.bool).tril()
        attention_mask = _bias(is_seen, query.dtype)
    output = _attend_in_parts(cache, grouped, attended, attention_mask, scoring, group)
    return output.reshape(rows, heads, count, -1).transpose(1, 2).contiguous(), None


def _has_kernel(query: Tensor, values: Tensor) -> bool:
    """Whether `_fused` takes heads of these sizes, on this device."""
    size = query.shape[3]
    if size != values.shape[3]:
        return False
    return query.is_cpu or (query.is_cuda and size % _CUDA_HEAD_ALIGNMENT == 0)


def _fused(query: Tensor, part: KeysValues, bias: Tensor | None, scale: float) -> _Part:
    """Attention by one of SDPA's kernels. SDPA itself would not give the log-sum-exp, which has no gradient."""
    keys, values = part
    if not query.is_cuda:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, log_sum_exp = kernel(query, keys, values, attn_mask=bias, scale=scale)
        return _Part(output, log_sum_exp[..., None])
    if bias is not None:
        bias = aligned(bias).expand(*query.shape[:3], -1)
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    output, log_sum_exp, *_ = kernel(query, keys, values, bias, True, scale=scale)
    return _Part(output, log_sum_exp[..., : query.shape[2], None])  # The kernel pads it.


def _tiled(bias: Tensor, times: int) -> Tensor:
    """A bias [rows, 1, T, slots], for so many sets of T queries. For one query it broadcasts."""
    return bias if bias.shape[2] == 1 else bias.repeat(1, 1, times, 1)


def _attend_in_parts(
    cache: KVCache | None, query: Tensor, attended: Attended, mask: Tensor | None, scoring: _Scoring, group: int
) -> Tensor:
    """Attend to the rows' own tokens, to any shared contexts, and to any sinks. Heads are grouped, in and out."""
    own, shared = attended
    own_slots = own.keys.shape[2]
    own_bias = None if mask is None else _tiled(mask[..., -own_slots:], group)
    if cache is None or shared is None:
        own_weights = _softmax_of_parts([scoring.scores(query, own.keys, own_bias)], scoring)[0]
        return own_weights @ own.values

    shared_bias = None
    if mask is not None:
        shared_bias = _tiled(cache.first_of_each_context(mask[..., :-own_slots]), cache.copies * group)
    context_query = cache.by_context(query)

    if scoring.is_plain and _has_kernel(query, own.values) and not torch.is_grad_enabled():
        of_own = _fused(query, own, own_bias, scoring.scale)
        of_shared = _fused(context_query, shared, shared_bias, scoring.scale)
        # The context's share of the softmax is Z_shared / (Z_shared + Z_own).
        share = (cache.by_row(of_shared.log_sum_exp) - of_own.log_sum_exp).sigmoid()
        return of_own.output.lerp(cache.by_row(of_shared.output), share.to(of_own.output.dtype))

    shared_keys, shared_values = shared
    own_scores = scoring.scores(query, own.keys, own_bias)
    shared_scores = cache.by_row(scoring.scores(context_query, shared_keys, shared_bias))
    own_weights, shared_weights = _softmax_of_parts([own_scores, shared_scores], scoring)
    return own_weights @ own.values + cache.by_row(cache.by_context(shared_weights) @ shared_values)


def _softmax_of_parts(scores: list[Tensor], scoring: _Scoring) -> tuple[Tensor, ...]:
    """One softmax over the sinks and all the parts' scores [rows, key heads, group · T, slots]: each part's weights."""
    columns = list(scores)
    if scoring.sinks is not None:
        rows, key_heads, queries, _ = scores[0].shape
        count = key_heads * queries // len(scoring.sinks)
        sinks = scoring.sinks.repeat_interleave(count).view(key_heads, queries, 1)
        columns.append(sinks.expand(rows, -1, -1, -1).to(scores[0]))
    weights = torch.cat(columns, -1).softmax(-1)
    return weights.split([column.shape[3] for column in columns], -1)[: len(scores)]


def _attend_to_pages(
    cache: JointCache, query: Tensor, pools: list[KeysValues], mask: Tensor | None, scoring: _Scoring
) -> Tensor:
    """Attend to every page for the rows that read it, and join each row's parts. Queries are [rows, heads, 1, D]."""
    rows, heads, _, size = query.shape
    key_heads = pools[0].keys.shape[1]
    grouped = query.reshape(rows, key_heads, heads // key_heads, size)
    parts = []
    part_rows = []
    for pages, readers, bias in zip(pools, cache.readers, _page_biases(cache, mask, query), strict=True):
        parts.append(_attend_to_each_page(grouped, pages, readers, bias, scoring))
        part_rows.append(readers.rows.flatten().to(query.device))
    output = _joined_by_row(parts, part_rows, rows, scoring.sinks)
    return output.to(query.dtype).reshape(rows, 1, heads, -1)


def _page_biases(cache: JointCache, mask: Tensor | None, query: Tensor) -> list[Tensor]:
    """For each pool, [pages, 1, 1, slots]: the family's mask, with empty slots hidden. Each mask is laid out once."""
    for known_mask, biases in cache.biases:
        if known_mask is mask:
            return biases
    biases = []
    for readers in cache.readers:
        is_filled = readers.is_filled.to(query.device)
        if mask is None:
            bias = _bias(is_filled, query.dtype)
        else:  # No row is padded, and all end in the last column, so the first row's mask is that of each.
            bias = mask[0, 0, 0][readers.columns.to(query.device)].masked_fill_(~is_filled, _hidden_score(mask.dtype))
        biases.append(bias[:, None, None])
    cache.biases.append((mask, biases))
    return biases


def _attend_to_each_page(query: Tensor, pages: KeysValues, readers: Readers, bias: Tensor, scoring: _Scoring) -> _Part:
    """From queries [rows, key heads, group, D], each page's part for each of its readers, [pages · readers, ...]."""
    most_readers = readers.rows.shape[1]
    page_query = query.index_select(0, readers.query_rows.to(query.device))
    # A page's readers become more queries of each head: [pages, key heads, readers · group, D].
    page_query = page_query.unflatten(0, (-1, most_readers)).transpose(1, 2).flatten(2, 3)
    bias = bias.to(query.device)
    # A CPU's fused kernel takes half as long again for so few slots as batched products do. But those would round the
    # scores in 16 bits.
    prefers_products = query.is_cpu and query.dtype == torch.float32
    if scoring.cap is None and _has_kernel(page_query, pages.values) and not prefers_products:
        output, log_sum_exp = _fused(page_query, pages, bias, scoring.scale)
    else:
        scores = scoring.scores(page_query, pages.keys, bias)
        output = scores.softmax(-1) @ pages.values
        log_sum_exp = scores.float().logsumexp(-1, keepdim=True)

    def by_reader(of_pages: Tensor) -> Tensor:
        return of_pages.unflatten(2, (most_readers, -1)).transpose(1, 2).flatten(0, 1)

    return _Part(by_reader(output), by_reader(log_sum_exp))


def _joined_by_row(parts: list[_Part], part_rows: list[Tensor], rows: int, sinks: Tensor | None) -> Tensor:
    """[rows, key heads, group, D], in fp32: each row's parts, weighted by the softmax of their log-sum-exps.

    Sums are by index, and no product mixes rows, so one request's NaN reaches no other.
    """
    output = _concatenated([part.output for part in parts])
    log_sum_exp = _concatenated([part.log_sum_exp for part in parts])
    owners = _concatenated(part_rows)
    shape = (rows + 1, *log_sum_exp.shape[1:])  # The last row takes the parts that no row reads.

    # As in any softmax, each row's highest score is taken off first.
    peaks = log_sum_exp.new_full(shape, -torch.inf)
    peaks.scatter_reduce_(0, owners.view(-1, 1, 1, 1).expand_as(log_sum_exp), log_sum_exp, "amax")
    weights = (log_sum_exp - peaks.index_select(0, owners)).exp_()
    totals = weights.new_zeros(shape).index_add_(0, owners, weights)
    if sinks is not None:
        totals += (sinks.view(shape[1:]) - peaks).exp_()
    sums = weights.new_zeros(*shape[:3], output.shape[3]).index_add_(0, owners, weights * output)
    return sums.div_(totals)[:rows]


def _concatenated(tensors: list[Tensor]) -> Tensor:
    """`torch.cat` would copy even one."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


AttentionInterface.register(IMPLEMENTATION, attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
