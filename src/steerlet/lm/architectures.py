"""The passes of the fused back end: GPT-2 and Llama-style models, on the stock model's weights.

Attention is left to the caller, who owns the cache. That keeps these passes free of `transformers`' cache classes.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from steerlet.lm.compiled import CompiledStep, SpareCache
from steerlet.lm.layers import Activation, LayerNorm, RmsNorm, Tape
from steerlet.lm.linear import FrozenLinear, Stacked, needs_gradient

# (layer, queries [rows, T, heads, D], keys and values [rows, T, kv_heads, D], scale) -> [rows, T, heads · D]
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
# (layer, the gradient of what `Attend` gave, scale) -> the gradients of its queries, keys and values
AttendBack = Callable[[int, Tensor, float], tuple[Tensor, Tensor, Tensor]]
MakeLinear = Callable[[Tensor, Tensor | None], FrozenLinear]
Step = TypeVar("Step", bound=Callable[..., Any])

_COLUMNS_AT_ONCE = 32


@dataclass(frozen=True)
class Description:
    """A family of LMs: the pass that serves it, and what it adds to that pass's plainest form."""

    architecture: "type[Architecture]"
    qk_norm: bool = False  # An RMS norm on each head's queries and keys, before they are rotated
    joins: bool = True  # Q, K and V are one product, at the cost of a copy of their weights

    def build(self, model: Any, linear: MakeLinear, is_compiled: bool) -> "Architecture":
        return self.architecture(model, self, linear, is_compiled)


def _centred(table: Tensor) -> Tensor:
    """GPT-2's logits lie near −100, where bf16 has steps of half a nat. A shift of all of them changes nothing."""
    centred = torch.empty_like(table)
    for part, place in zip(table.split(_COLUMNS_AT_ONCE, 1), centred.split(_COLUMNS_AT_ONCE, 1), strict=True):
        wide = part.to(torch.float32, copy=True)
        place.copy_(wide.sub_(wide.mean(0)))
    return centred


class Architecture:
    """Where it `is_compiled`, callers keep every shape fixed from token to token, and mask what is not yet written."""

    embedding: nn.Embedding
    products: list[list[FrozenLinear]]
    has_one_row_path = False

    def __init__(self, model: Any, description: Description, linear: MakeLinear, is_compiled: bool) -> None:
        self.is_compiled, table = is_compiled, model.lm_head.weight
        self.head = linear(table if table.dtype == torch.float32 else _centred(table), None)
        #: Reads contexts, where that takes other arithmetic than writing does.
        self.for_contexts = self
        self.spare_cache, self._steps = SpareCache(), dict[Any, Any]()

    def step(self, function: Step, decodes_on: torch.device | None = None) -> Step:
        """A step has thousands of small operators, and inference mode spares each some bookkeeping."""
        if self.is_compiled:
            return self._steps.setdefault(function, CompiledStep(function, decodes_on))
        return torch.inference_mode()(function)

    def through(self, change: Callable[[FrozenLinear], FrozenLinear]) -> Self:
        """The same passes, with each layer's products changed."""
        twin = copy.copy(self)
        twin.for_contexts, twin.products = twin, [list(map(change, layer)) for layer in self.products]
        return twin

    def transposes(self) -> list[FrozenLinear]:
        """All that `back` uses. A compiled step must find them built."""
        return [linear.transposed for layer in self.products for linear in layer]

    def __call__(self, embedded: Tensor, positions: Tensor, attend: Attend, tape: Tape | None = None) -> Tensor:
        """Embeddings [rows, T, width] at positions [rows, T], to the states after the final norm."""
        raise NotImplementedError

    def back(self, gradient: Tensor, attend: AttendBack, tape: Tape) -> None:
        """Carry the states' gradient down through every layer's attention, which keeps what it wants of it."""
        raise NotImplementedError


class Gpt2(Architecture):
    def __init__(self, model: Any, description: Description, linear: MakeLinear, is_compiled: bool) -> None:
        super().__init__(model, description, linear, is_compiled)
        stock, config = model.transformer, model.config
        self.embedding, self.places, self.heads = stock.wte, stock.wpe, config.n_head
        self.products = [
            [linear(conv.weight.T, conv.bias) for conv in (b.attn.c_attn, b.attn.c_proj, b.mlp.c_fc, b.mlp.c_proj)]
            for b in stock.h
        ]
        self.norms, self.last_norm = [(LayerNorm(b.ln_1), LayerNorm(b.ln_2)) for b in stock.h], LayerNorm(stock.ln_f)
        scale = (config.n_embd // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
        by_depth = config.scale_attn_by_inverse_layer_idx
        self.scales = [scale / (layer + 1 if by_depth else 1) for layer in range(config.n_layer)]
        self.activation = Activation(config.activation_function, stock.h[0].mlp.act)

    def __call__(self, embedded: Tensor, positions: Tensor, attend: Attend, tape: Tape | None = None) -> Tensor:
        x = embedded + self.places(positions)
        for layer, ((first, second), (qkv, out, up, down)) in enumerate(zip(self.norms, self.products, strict=True)):
            q, k, v = qkv(first(x, tape)).unflatten(-1, (3, self.heads, -1)).unbind(-3)
            x = out.onto(x, attend(layer, q, k, v, self.scales[layer]))
            if tape is None:
                x = down.onto(x, up.then(self.activation, second(x, None)))
            else:
                tape.append(up(second(x, tape)))
                x = down.onto(x, self.activation(tape[-1]))
        return self.last_norm(x, tape)

    def back(self, gradient: Tensor, attend: AttendBack, tape: Tape) -> None:
        g = self.last_norm.back(gradient, tape)
        for layer in reversed(range(len(self.products))):
            (first, second), (qkv, out, up, down) = self.norms[layer], self.products[layer]
            g = g + second.back(up.transposed(self.activation.back(down.transposed(g), tape.pop())), tape)
            parts = attend(layer, out.transposed(g), self.scales[layer])
            if layer:
                g = g + first.back(qkv.transposed(torch.cat(parts, dim=2).flatten(2)), tape)


class Llama(Architecture):
    """Rotary positions, grouped heads and a gated MLP."""

    def __init__(self, model: Any, description: Description, linear: MakeLinear, is_compiled: bool) -> None:
        super().__init__(model, description, linear, is_compiled)
        stock, config, eps = model.model, model.config, model.config.rms_norm_eps
        self.embedding, self.rotary = stock.embed_tokens, stock.rotary_emb
        self.heads = (config.num_attention_heads, config.num_key_value_heads)
        self.products = []
        for block in stock.layers:
            attention, mlp = block.self_attn, block.mlp
            qkv = (attention.q_proj, attention.k_proj, attention.v_proj)
            rest = (attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
            if description.joins:
                bias = None if qkv[0].bias is None else torch.cat([one.bias for one in qkv])
                joined = linear(torch.cat([one.weight for one in qkv]), bias)
            else:
                joined = Stacked([linear(one.weight, one.bias) for one in qkv])
            self.products.append([joined, *(linear(one.weight, one.bias) for one in rest)])
        self.gates_and_ups = [gate.beside(up) for _, _, gate, up, _ in self.products]
        self.norms = [
            (RmsNorm(b.input_layernorm.weight, eps), RmsNorm(b.post_attention_layernorm.weight, eps))
            for b in stock.layers
        ]
        self.last_norm = RmsNorm(stock.norm.weight, eps)
        self.head_norms = [self._head_norm(b.self_attn, eps) for b in stock.layers] if description.qk_norm else None
        self.scale = stock.layers[0].self_attn.head_dim ** -0.5
        self.activation = Activation(config.hidden_act, stock.layers[0].mlp.act_fn)

    def through(self, change: Callable[[FrozenLinear], FrozenLinear]) -> Self:
        twin = super().through(change)
        twin.gates_and_ups = [both and change(both) for both in self.gates_and_ups]
        return twin

    def _head_norm(self, attention: Any, eps: float) -> RmsNorm:
        """One norm for the queries and the keys, with a row of weights for each head."""
        weights = (attention.q_norm.weight, attention.k_norm.weight)
        return RmsNorm(torch.cat([one.expand(count, -1) for one, count in zip(weights, self.heads, strict=True)]), eps)

    def __call__(self, embedded: Tensor, positions: Tensor, attend: Attend, tape: Tape | None = None) -> Tensor:
        x, (heads, kv_heads) = embedded, self.heads
        cos, sin = (angle.unsqueeze(2) for angle in self.rotary(x, positions))
        half = sin.shape[-1] // 2
        sin = torch.cat([-sin[..., :half], sin[..., half:]], dim=-1)
        for layer, ((first, second), (qkv, out, gate, up, down)) in enumerate(
            zip(self.norms, self.products, strict=True)
        ):
            projected = qkv(first(x, tape)).unflatten(-1, (heads + 2 * kv_heads, -1))
            qk, v = projected.split([heads + kv_heads, kv_heads], dim=2)
            qk = self.head_norms[layer](qk, tape) if self.head_norms else qk
            q, k = (qk * cos).addcmul(qk.roll(half, -1), sin).split([heads, kv_heads], dim=2)
            x = out.onto(x, attend(layer, q, k, v, self.scale))
            normed, both = second(x, tape), self.gates_and_ups[layer]
            if both is None and tape is None:
                x = down.onto(x, gate.then(self.activation, normed) * up(normed))
                continue
            is_apart = both is None or needs_gradient(normed)
            gated, raised = (gate(normed), up(normed)) if is_apart else both(normed).chunk(2, -1)  # type: ignore[misc]
            if tape is not None:
                tape += (raised, gated)
            x = down.onto(x, self.activation(gated) * raised)
        states = self.last_norm(x, tape)
        if tape is not None:
            tape += (sin, cos)
        return states

    def back(self, gradient: Tensor, attend: AttendBack, tape: Tape) -> None:
        cos, sin = tape.pop(), tape.pop()
        g = self.last_norm.back(gradient, tape)
        for layer in reversed(range(len(self.products))):
            (first, second), (qkv, out, gate, up, down) = self.norms[layer], self.products[layer]
            gated, raised, inner = tape.pop(), tape.pop(), down.transposed(g)
            through_gate = gate.transposed(self.activation.back(inner * raised, gated))
            g = g + second.back(up.transposed.onto(through_gate, inner * self.activation(gated)), tape)
            q, k, v = attend(layer, out.transposed(g), self.scale)
            if layer:
                qk = torch.cat([q, k], dim=2)
                qk = (qk * cos).addcmul(qk.roll(sin.shape[-1] // 2, -1), sin, value=-1)
                qk = self.head_norms[layer].back(qk, tape) if self.head_norms else qk
                g = g + first.back(qkv.transposed(torch.cat([qk, v], dim=2).flatten(2)), tape)
