"""Tiny random LMs of many families. Sliding windows are shorter than the tests' texts."""

from dataclasses import dataclass, field

import tiny
import torch
import transformers

_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
_WINDOWED = {**_GROUPED, "sliding_window": 4}
_ALTERNATING = {**_WINDOWED, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")}
_DELTA.update(linear_num_key_heads=2, linear_num_value_heads=2)
_MAMBA2 = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}


@dataclass(frozen=True)
class Family:
    changes: dict = field(default_factory=dict)
    has_keys: bool = True


FAMILIES = {
    "gpt2": Family(),
    "llama": Family(),
    "qwen2": Family(),
    "qwen3": Family(_GROUPED),
    "mistral": Family(_WINDOWED),
    "mixtral": Family({**_GROUPED, "num_local_experts": 4}),
    "gemma2": Family({**_ALTERNATING, "final_logit_softcapping": 5.0}),
    "gemma3_text": Family(_ALTERNATING),
    "gemma3": Family(_ALTERNATING),
    "phi3": Family(),
    "gpt_neox": Family(),
    "olmo2": Family(),
    "granite": Family({"logits_scaling": 2.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5}),
    "opt": Family({"ffn_dim": 48, "word_embed_proj_dim": 16}),
    "gpt_oss": Family({**_ALTERNATING, "num_local_experts": 4, "num_experts_per_tok": 2}),  # Attention sinks
    "bloom": Family(),  # Attention code of its own
    # Hybrids. In each, the gradient passes through a recurrent layer.
    "lfm2": Family({"num_key_value_heads": 2, "layer_types": ["full_attention", "conv"]}),
    "qwen3_5_text": Family({**_GROUPED, **_DELTA, "layer_types": ["full_attention", "linear_attention"]}),
    "falcon_h1": Family({**_GROUPED, **_MAMBA2}),
    "mamba": Family({"state_size": 4}, has_keys=False),
    "openai-gpt": Family(has_keys=False),
}


def build(name, vocab_size):
    """`gemma3` is the multimodal one, with a vision tower."""
    if name != "gemma3":
        return tiny.causal_model(name, vocab_size, **FAMILIES[name].changes)
    text = build("gemma3_text", vocab_size)
    vision = {**tiny.SIZES, "image_size": 8, "patch_size": 4}
    images = {"mm_tokens_per_image": 1, "image_token_index": vocab_size + 1}
    config = transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision, **images)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    return model.eval()
