"""The forward passes of the tuned path: GPT-2 and Llama-style models, on the stock model's weights.

Attention is left to the caller, who owns the cache. That keeps these passes free of `transformers`' cache classes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steerlet.lm.linear import FrozenLinear

# (layer, queries [rows, T, heads, D], keys and values [rows, T, kv_heads, D], scale) -> [rows, T, heads · D]
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


class Architecture(Protocol):
    head: FrozenLinear
    embedding: nn.Embedding

    def __call__(self, embedded: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Embeddings [rows, T, width] at positions [rows, T], to the states after the final norm."""


class Gpt2:
    def __init__(self, model: Any) -> None:
        self.stock = model.transformer
        self.embedding = self.stock.wte
        self.heads = model.config.n_head
        self.head = FrozenLinear(model.lm_head.weight)
        self.products = [
            [
                FrozenLinear(conv.weight.T, conv.bias)
                for conv in (b.attn.c_attn, b.attn.c_proj, b.mlp.c_fc, b.mlp.c_proj)
            ]
            for b in self.stock.h
        ]
        config = model.config
        scale = (config.n_embd // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
        by_depth = config.scale_attn_by_inverse_layer_idx
        self.scales = [scale / (layer + 1 if by_depth else 1) for layer in range(config.n_layer)]
        # The stock gelu_new is the same function, in eight passes over memory.
        is_gelu_new = config.activation_function == "gelu_new"
        self.activation = partial(F.gelu, approximate="tanh") if is_gelu_new else self.stock.h[0].mlp.act

    def __call__(self, embedded: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        x = embedded + self.stock.wpe(positions)
        for layer, (block, (qkv, out, up, down)) in enumerate(zip(self.stock.h, self.products, strict=True)):
            q, k, v = qkv(block.ln_1(x)).unflatten(-1, (3, self.heads, -1)).unbind(-3)
            x = x + out(attend(layer, q, k, v, self.scales[layer]))
            x = x + down(self.activation(up(block.ln_2(x))))
        return self.stock.ln_f(x)


def _side_by_side(*linears: Any) -> FrozenLinear:
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
    return FrozenLinear(torch.cat([linear.weight for linear in linears]), bias)


class Llama:
    """Rotary positions, grouped heads and a gated MLP."""

    def __init__(self, model: Any) -> None:
        self.stock = model.model
        self.embedding = self.stock.embed_tokens
        self.heads = (model.config.num_attention_heads, model.config.num_key_value_heads)
        self.head = FrozenLinear(model.lm_head.weight)
        self.products = []
        for block in self.stock.layers:
            attention, mlp = block.self_attn, block.mlp
            rest = (attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
            qkv = _side_by_side(attention.q_proj, attention.k_proj, attention.v_proj)
            self.products.append([qkv, *(FrozenLinear(linear.weight, linear.bias) for linear in rest)])

    def __call__(self, embedded: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        x = embedded
        cos, sin = (angle.unsqueeze(2) for angle in self.stock.rotary_emb(x, positions))
        heads, kv_heads = self.heads
        for layer, (block, (qkv, out, gate, up, down)) in enumerate(zip(self.stock.layers, self.products, strict=True)):
            projected = qkv(block.input_layernorm(x)).unflatten(-1, (heads + 2 * kv_heads, -1))
            qk, v = projected.split([heads + kv_heads, kv_heads], dim=2)
            first, second = qk.chunk(2, dim=-1)
            q, k = (qk * cos + torch.cat([-second, first], dim=-1) * sin).split([heads, kv_heads], dim=2)
            x = x + out(attend(layer, q, k, v, q.shape[-1] ** -0.5))
            normed = block.post_attention_layernorm(x)
            x = x + down(block.mlp.act_fn(gate(normed)) * up(normed))
        return self.stock.norm(x)


def architecture_of(model: Any) -> Callable[[Any], Architecture] | None:
    """The tuned pass that computes exactly what `model` does, if there is one."""
    config = model.config
    if not type(model).__module__.startswith("transformers.") or getattr(config, "quantization_config", None):
        return None
    if type(model).__name__ == "GPT2LMHeadModel":
        return None if config.add_cross_attention else Gpt2
    if type(model).__name__ in ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM"):
        # These two kinds of rotary embedding depend on the longest row in the batch.
        by_length = config.rope_parameters.get("rope_type") in ("dynamic", "longrope")
        return None if by_length or getattr(config, "sliding_window", None) else Llama
    return None
