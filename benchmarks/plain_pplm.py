"""PPLM as its description reads: one sample at a time, on stock `transformers`, with nothing shared or packed.

It is a slow side in `speed.py`, and what the tests hold the batched version to.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from steerlet import Pplm


def forward(model: Any, embedded: Tensor, past: list[Tensor]) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The last position's logits, every position's state, and the longer cache."""
    cache = DynamicCache()
    for index, (keys, values) in enumerate(past):
        cache.update(keys, values, index)
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    output = model(inputs_embeds=embedded[None], output_hidden_states=True, logits_to_keep=1, **{keyword: cache})
    return output.logits[0, -1], output.hidden_states[-1][0], [torch.stack([x.keys, x.values]) for x in cache.layers]


def plain_pplm(
    model: Any,
    context: list[int],
    new_tokens: int,
    s: Pplm,
    choose: Callable[[Tensor], int],
    bags: Sequence[tuple[list[int], float]] = (),
    heads: Sequence[tuple[Callable[[Tensor], Tensor], int, float]] = (),
    temperature: float = 1.0,
) -> list[int]:
    """`choose` is given each fused distribution. A bag is (ids, weight), and a head (layer, class, weight)."""

    def surprise(p: Tensor, weight: float) -> Tensor:
        return -abs(weight) * (p if weight > 0 else 1 - p).log()

    table, text = model.get_input_embeddings().weight, list(context)
    steered = forward(model, table[text[:-1]], [])[2]
    largest = [torch.zeros(())] * len(steered)
    for written in range(new_tokens):
        logits, states, plain = forward(model, table[text], [])
        p0, length = logits.softmax(-1), len(text) - 1
        mask = torch.ones(length)
        if 0 < s.window_length < length:
            ramp = torch.arange(1, s.window_length + 1) / s.window_length if s.decay else torch.ones(s.window_length)
            rest = torch.zeros(length - s.window_length)
            mask = torch.cat([rest, ramp] if s.window_side == "last" else [ramp, rest])
        for _ in range(s.num_iterations if written < s.grad_length else 0):
            moved = [layer.detach().requires_grad_() for layer in steered]
            logits, state, _ = forward(model, table[text[-1:]], moved)
            p = logits.softmax(-1)
            loss = s.kl_scale * (p * (p / p0).log()).sum() + sum(surprise(p[ids].sum(), w) for ids, w in bags)
            if heads:
                ahead = forward(model, (p @ table).expand(s.horizon_length, -1), plain)[1]
                pooled = (states[:-1].sum(0) + state[0].detach() + ahead.sum(0)) / (length + 1 + s.horizon_length)
                loss = loss + sum(surprise(head(pooled).softmax(-1)[label], w) for head, label, w in heads)
            for index, gradient in enumerate(torch.autograd.grad(loss, moved)):
                gradient = gradient * mask[:, None]
                largest[index] = gradient.norm() if heads else torch.maximum(largest[index], gradient.norm())
                steered[index] = steered[index] - s.stepsize * gradient / (largest[index] + 1e-15) ** s.gamma
        logits, _, steered = forward(model, table[text[-1:]], steered)
        fused = (logits / temperature).softmax(-1) ** s.gm_scale * p0 ** (1 - s.gm_scale)
        text.append(choose(fused / fused.sum()))
    return text[len(context) :]
