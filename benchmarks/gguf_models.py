"""A Hugging Face model as a GGUF file, laid out as llama.cpp's convert_hf_to_gguf.py lays it out.

conda-forge's llama.cpp comes without that converter. This one shares nothing with `steerlet.shipping`, so that an
adapter which `merge` lays out wrongly does not fit the base model that is written here.

A family is a row of `CONVERSIONS`: its settings, and what the converter does to its tensors.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

#: By their names in `transformers`
Weights = dict[str, Tensor]


def _ending(weights: Weights, *endings: str) -> list[str]:
    """The names of the weights that end in one of those ways."""
    return [name for name in weights if name.endswith(endings)]


def _head_size(config: Any) -> int:
    if getattr(config, "head_dim", None):
        return config.head_dim
    return config.hidden_size // config.num_attention_heads


def _swap(tensor: Tensor, axis: int, outer: int, inner: int) -> Tensor:
    """An axis that runs over [outer, inner, rest], as [inner, outer, rest]."""
    return tensor.unflatten(axis, (outer, inner, -1)).transpose(axis, axis + 1).flatten(axis, axis + 2)


def _rotary(writer: Any, config: Any, weights: Weights) -> None:
    """The settings of attention with rotary positions."""
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_rope_dimension_count(int(_head_size(config) * rope.get("partial_rotary_factor", 1)))
    writer.add_rope_freq_base(rope["rope_theta"])


def _paired_rotation(writer: Any, config: Any, weights: Weights) -> None:
    """llama.cpp's Llama rotates neighbouring coordinates, and that of `transformers` a head's two halves."""
    for name in _ending(weights, "q_proj.weight", "k_proj.weight"):
        heads = weights[name].unflatten(0, (-1, _head_size(config)))  # [heads, head size, width]
        weights[name] = _swap(heads, 1, 2, _head_size(config) // 2).flatten(0, 1)


def _norms_from_one(writer: Any, config: Any, weights: Weights) -> None:
    """These families store a norm's gain less 1."""
    for name in _ending(weights, "norm.weight"):
        if "linear_attn" not in name:
            weights[name] = weights[name] + 1


def _always_tied(writer: Any, config: Any, weights: Weights) -> None:
    weights.pop("lm_head.weight", None)


def _sliding_window(writer: Any, config: Any, weights: Weights) -> None:
    writer.add_sliding_window(config.sliding_window or 0)


def _experts(writer: Any, config: Any, weights: Weights) -> None:
    """The experts' gates lie before their up maps, in one tensor: [experts, 2 · inner, width]."""
    for name in _ending(weights, "experts.gate_up_proj"):
        experts = name.removesuffix(".gate_up_proj")
        gate, up = weights.pop(name).chunk(2, dim=1)
        weights[f"{experts}.gate_proj.weight"] = gate
        weights[f"{experts}.up_proj.weight"] = up
        weights[f"{experts}.down_proj.weight"] = weights.pop(f"{experts}.down_proj")
    writer.add_expert_count(gate.shape[0])
    writer.add_expert_feed_forward_length(gate.shape[1])
    writer.add_expert_used_count(config.num_experts_per_tok)
    if hasattr(config, "shared_expert_intermediate_size"):
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)
    for name in _ending(weights, "shared_expert_gate.weight"):
        weights[name] = weights[name].squeeze(0)


def _gpt_oss(writer: Any, config: Any, weights: Weights) -> None:
    """Its experts are stored transposed, with the gate's and the up map's outputs in turn."""
    for name in _ending(weights, "experts.gate_up_proj"):
        experts = name.removesuffix(".gate_up_proj")
        both = weights.pop(name).mT  # [experts, 2 · inner, width]
        biases = weights.pop(f"{name}_bias")
        for first, part in enumerate(("gate_proj", "up_proj")):
            weights[f"{experts}.{part}.weight"] = both[:, first::2]
            weights[f"{experts}.{part}.bias"] = biases[:, first::2]
        weights[f"{experts}.down_proj.weight"] = weights.pop(f"{experts}.down_proj").mT
        weights[f"{experts}.down_proj.bias"] = weights.pop(f"{experts}.down_proj_bias")
    for name in _ending(weights, "sinks"):
        weights[f"{name}.weight"] = weights.pop(name)
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_feed_forward_length(config.intermediate_size)
    writer.add_expert_used_count(config.num_experts_per_tok)


def _gpt2(writer: Any, config: Any, weights: Weights) -> None:
    """Its maps are stored as [inputs, outputs]."""
    for name in _ending(weights, "c_attn.weight", "c_proj.weight", "c_fc.weight"):
        weights[name] = weights[name].T


def _fused_attention(writer: Any, config: Any, weights: Weights) -> None:
    """From each head's query, key and value in turn, to all queries, then all keys, then all values."""
    for name in _ending(weights, "query_key_value.weight", "query_key_value.bias"):
        weights[name] = _swap(weights[name], 0, config.num_attention_heads, 3)


def _gpt_neox(writer: Any, config: Any, weights: Weights) -> None:
    writer.add_parallel_residual(config.use_parallel_residual)


def _gemma2(writer: Any, config: Any, weights: Weights) -> None:
    writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
    writer.add_final_logit_softcapping(config.final_logit_softcapping)


def _cohere(writer: Any, config: Any, weights: Weights) -> None:
    writer.add_logit_scale(config.logit_scale)


def _granite(writer: Any, config: Any, weights: Weights) -> None:
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)


def _lfm2(writer: Any, config: Any, weights: Weights) -> None:
    writer.add_shortconv_l_cache(config.conv_L_cache)
    for name in _ending(weights, "conv.conv.weight"):
        weights[name] = weights[name].squeeze(1)


def _recurrence(writer: Any, config: Any, weights: Weights) -> None:
    """What the state-space families share."""
    for name in _ending(weights, "A_log"):
        weights[name] = -weights[name].exp()
    for name in _ending(weights, "conv1d.weight"):
        weights[name] = weights[name].squeeze(1)
    for name in _ending(weights, "dt_bias"):
        weights[name.replace("dt_bias", "dt_proj.bias")] = weights.pop(name)


def _mamba(writer: Any, config: Any, weights: Weights) -> None:
    writer.add_ssm_conv_kernel(config.conv_kernel)
    writer.add_ssm_inner_size(config.intermediate_size)
    writer.add_ssm_state_size(config.state_size)
    writer.add_ssm_time_step_rank(config.time_step_rank)


def _mamba2_tensors(weights: Weights, groups: int) -> None:
    """A and D become columns, and the gated norm gets a row for each group of heads."""
    for name in _ending(weights, "A_log", ".D"):
        weights[name] = weights[name][:, None]
    for name in _ending(weights, "mamba.norm.weight", "mixer.norm.weight"):
        weights[name] = weights[name].view(groups, -1)


def _nemotron_h(writer: Any, config: Any, weights: Weights) -> None:
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_ssm_conv_kernel(config.conv_kernel)
    writer.add_ssm_inner_size(config.mamba_num_heads * config.mamba_head_dim)
    writer.add_ssm_state_size(config.ssm_state_size)
    writer.add_ssm_time_step_rank(config.mamba_num_heads)
    writer.add_ssm_group_count(config.n_groups)
    _mamba2_tensors(weights, config.n_groups)
    for name in list(weights):  # llama.cpp knows the names of the published checkpoints.
        weights[name.replace("model.", "backbone.")] = weights.pop(name)


def _granite_hybrid(writer: Any, config: Any, weights: Weights) -> None:
    writer.add_ssm_conv_kernel(config.mamba_d_conv)
    writer.add_ssm_inner_size(config.mamba_expand * config.hidden_size)
    writer.add_ssm_state_size(config.mamba_d_state)
    writer.add_ssm_time_step_rank(config.mamba_n_heads)
    writer.add_ssm_group_count(config.mamba_n_groups)
    writer.add_rope_scaling_finetuned(config.position_embedding_type == "rope")  # This key turns the rotation on.
    _mamba2_tensors(weights, config.mamba_n_groups)


def _granite_experts(writer: Any, config: Any, weights: Weights) -> None:
    _experts(writer, config, weights)
    for name in list(weights):
        renamed = name.replace("block_sparse_moe.router", "mlp.gate").replace("block_sparse_moe", "mlp")
        weights[renamed] = weights.pop(name)


def _granite_shared_mlp(writer: Any, config: Any, weights: Weights) -> None:
    """It is the shared expert where there are experts, and otherwise the layer's MLP."""
    mlp = "mlp"
    if config.num_local_experts:
        mlp = "mlp.shared_expert"
        writer.add_expert_shared_feed_forward_length(config.shared_intermediate_size)
    for name in _ending(weights, "shared_mlp.input_linear.weight"):
        layer = name.removesuffix(".shared_mlp.input_linear.weight")
        gate, up = weights.pop(name).chunk(2)
        weights[f"{layer}.{mlp}.gate_proj.weight"] = gate
        weights[f"{layer}.{mlp}.up_proj.weight"] = up
        weights[f"{layer}.{mlp}.down_proj.weight"] = weights.pop(f"{layer}.shared_mlp.output_linear.weight")


def _separate_output_layer(writer: Any, config: Any, weights: Weights) -> None:
    """Give a tied LM an output layer of its own. This is the one step that the converter does not take.

    Falcon-H1's two tables have different multipliers. With one table, llama.cpp takes the embeddings' for both, and so
    scales every logit wrongly.
    """
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])


def _falcon_h1(writer: Any, config: Any, weights: Weights) -> None:
    """The converter folds the config's multipliers into the weights."""
    writer.add_ssm_conv_kernel(config.mamba_d_conv)
    writer.add_ssm_inner_size(config.mamba_d_ssm)
    writer.add_ssm_state_size(config.mamba_d_state)
    writer.add_ssm_time_step_rank(config.mamba_n_heads)
    writer.add_ssm_group_count(config.mamba_n_groups)
    _mamba2_tensors(weights, config.mamba_n_groups)

    state = config.mamba_n_groups * config.mamba_d_state
    sizes = torch.tensor([config.mamba_d_ssm, config.mamba_d_ssm, state, state, config.mamba_n_heads])
    of_each_row = torch.tensor(config.ssm_multipliers).repeat_interleave(sizes)[:, None]
    multipliers = {
        "embed_tokens": config.embedding_multiplier,
        "q_proj": config.attention_in_multiplier,
        "k_proj": config.attention_in_multiplier * config.key_multiplier,
        "v_proj": config.attention_in_multiplier,
        "o_proj": config.attention_out_multiplier,
        "in_proj": config.ssm_in_multiplier * of_each_row,
        "out_proj": config.ssm_out_multiplier,
        "gate_proj": config.mlp_multipliers[0],
        "down_proj": config.mlp_multipliers[1],
        "lm_head": config.lm_head_multiplier,
    }
    for module, multiplier in multipliers.items():
        for name in _ending(weights, f"{module}.weight"):
            weights[name] = weights[name] * multiplier


def _rotation_sections(writer: Any, config: Any, weights: Weights) -> None:
    """Qwen's multimodal families rotate by time, height and width."""
    writer.add_rope_dimension_sections([*config.rope_parameters.get("mrope_section", [11, 11, 10]), 0])


def _qwen3_5(writer: Any, config: Any, weights: Weights) -> None:
    """All that runs over value heads goes from [key head, value head in it] to [value head in it, key head]."""
    key_heads = config.linear_num_key_heads
    value_heads = config.linear_num_value_heads
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(key_heads)
    writer.add_ssm_time_step_rank(value_heads)
    writer.add_ssm_inner_size(value_heads * config.linear_value_head_dim)
    writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
    _rotation_sections(writer, config, weights)

    def tiled(tensor: Tensor, axis: int = 0) -> Tensor:
        return _swap(tensor, axis, key_heads, value_heads // key_heads)

    queries_and_keys = 2 * key_heads * config.linear_key_head_dim
    for name in _ending(weights, "in_proj_qkv.weight", "conv1d.weight"):
        weights[name] = torch.cat([weights[name][:queries_and_keys], tiled(weights[name][queries_and_keys:])])
    for name in _ending(weights, "in_proj_z.weight", "in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_proj.bias"):
        weights[name] = tiled(weights[name])
    for name in _ending(weights, "linear_attn.out_proj.weight"):
        weights[name] = tiled(weights[name], axis=1)


@dataclass(frozen=True)
class Conversion:
    """How one family is converted. Each step adds settings to the writer, or changes the weights in place."""

    architecture: str
    steps: list[Callable[[Any, Any, Weights], None]]


_GRANITE = [_rotary, _paired_rotation, _granite]
_GRANITE_HYBRID = [*_GRANITE, _recurrence, _granite_hybrid, _granite_shared_mlp]

#: By the name that `_conversion_name` gives
CONVERSIONS = {
    "arcee": Conversion("arcee", [_rotary, _paired_rotation]),
    "bloom": Conversion("bloom", [_fused_attention]),
    "cohere": Conversion("command-r", [_rotary, _always_tied, _cohere]),
    "cohere2": Conversion("cohere2", [_rotary, _always_tied, _cohere, _sliding_window]),
    "ernie4_5": Conversion("ernie4_5", [_rotary]),
    "exaone4": Conversion("exaone4", [_rotary]),
    "falcon_h1": Conversion("falcon-h1", [_rotary, _recurrence, _separate_output_layer, _falcon_h1]),
    "gemma": Conversion("gemma", [_rotary, _always_tied, _norms_from_one]),
    "gemma2": Conversion("gemma2", [_rotary, _always_tied, _norms_from_one, _sliding_window, _gemma2]),
    "gemma3_text": Conversion("gemma3", [_rotary, _always_tied, _norms_from_one, _sliding_window]),
    "gpt2": Conversion("gpt2", [_gpt2]),
    "gpt_neox": Conversion("gptneox", [_rotary, _fused_attention, _gpt_neox]),
    "gpt_oss": Conversion("gpt-oss", [_rotary, _sliding_window, _gpt_oss]),
    "granite": Conversion("granite", _GRANITE),
    "granitemoe": Conversion("granitemoe", [*_GRANITE, _granite_experts]),
    "granitemoehybrid": Conversion("granitehybrid", [*_GRANITE_HYBRID, _granite_experts]),
    "granitemoehybrid-dense": Conversion("granitehybrid", _GRANITE_HYBRID),
    "granitemoehybrid-dense-attention": Conversion("granite", [*_GRANITE, _granite_shared_mlp]),
    "lfm2": Conversion("lfm2", [_rotary, _lfm2]),
    "llama": Conversion("llama", [_rotary, _paired_rotation]),
    "mamba": Conversion("mamba", [_recurrence, _mamba]),
    "ministral3": Conversion("mistral3", [_rotary, _paired_rotation]),
    "mistral": Conversion("llama", [_rotary, _paired_rotation]),
    "mixtral": Conversion("llama", [_rotary, _paired_rotation, _experts]),
    "nemotron_h": Conversion("nemotron_h", [_recurrence, _nemotron_h]),
    "olmo2": Conversion("olmo2", [_rotary]),
    "olmo3": Conversion("olmo2", [_rotary, _sliding_window]),
    "olmoe": Conversion("olmoe", [_rotary, _experts]),
    "phi3": Conversion("phi3", [_rotary, _sliding_window]),
    "qwen2": Conversion("qwen2", [_rotary]),
    "qwen2_moe": Conversion("qwen2moe", [_rotary, _experts]),
    "qwen3": Conversion("qwen3", [_rotary]),
    "qwen3_5_moe_text": Conversion("qwen35moe", [_rotary, _norms_from_one, _recurrence, _qwen3_5, _experts]),
    "qwen3_5_text": Conversion("qwen35", [_rotary, _norms_from_one, _recurrence, _qwen3_5]),
    "qwen3_moe": Conversion("qwen3moe", [_rotary, _experts]),
    "qwen3_vl_moe_text": Conversion("qwen3vlmoe", [_rotary, _rotation_sections, _experts]),
    "qwen3_vl_text": Conversion("qwen3vl", [_rotary, _rotation_sections]),
    "seed_oss": Conversion("seed_oss", [_rotary]),
    "smollm3": Conversion("smollm3", [_rotary, _paired_rotation]),
}


def _conversion_name(config: Any) -> str:
    """The text model's `model_type`. Granite 4 has one type for models with and without experts or Mamba layers."""
    name = config.model_type
    if name == "granitemoehybrid":
        if not config.num_local_experts:
            name += "-dense"
        if set(config.layer_types) == {"full_attention"}:
            name += "-attention"
    return name


def _only_in(layer_type: str, size: int, config: Any) -> list[int]:
    """For each layer, `size` if it is of that type, and otherwise 0."""
    return [size if kind == layer_type else 0 for kind in config.layer_types]


def _add_shapes(writer: Any, config: Any, weights: Weights) -> None:
    """Add the settings that every family has."""
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(getattr(config, "max_position_embeddings", 2048))
    writer.add_embedding_length(config.hidden_size)
    writer.add_vocab_size(config.vocab_size)

    mlp_inner = getattr(config, "intermediate_size", 4 * config.hidden_size)
    for name in _ending(weights, "feed_forward.w2.weight"):  # LFM2 rounds what its config says.
        mlp_inner = weights[name].shape[1]
    if config.model_type == "granitemoehybrid" and not config.num_local_experts:
        mlp_inner = config.shared_intermediate_size
    if config.model_type == "nemotron_h":  # llama.cpp tells a layer's kind by which of its sizes are 0.
        mlp_inner = _only_in("mlp", mlp_inner, config)
    writer.add_feed_forward_length(mlp_inner)

    heads = 0 if config.model_type == "mamba" else config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", heads)
    if config.model_type in ("granitemoehybrid", "lfm2", "nemotron_h"):
        key_heads = _only_in("full_attention", key_heads, config)
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)

    # An architecture reads one of these two keys.
    for name in ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps"):
        if hasattr(config, name):
            writer.add_layer_norm_eps(getattr(config, name))
            writer.add_layer_norm_rms_eps(getattr(config, name))
            break


def _add_tokenizer(writer: Any, tokenizer: Any) -> None:
    """Add the tokenizer, which must be a byte-level BPE."""
    ids = range(len(tokenizer))
    special = tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(ids))
    token_types = [gguf.TokenType.NORMAL] * len(ids)
    for token in special:
        token_types[token] = gguf.TokenType.CONTROL
    writer.add_token_types(token_types)
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _text_weights(model: Any) -> Weights:
    """The weights of the text model, in fp32. llama.cpp takes a vision tower from a file of its own."""
    weights = {}
    for name, weight in model.named_parameters():
        if not any(part in name for part in ("vision_tower", "visual", "multi_modal_projector")):
            weights[name.replace("language_model.", "")] = weight.detach().float()
    return weights


def write_gguf(model: Any, tokenizer: Any, path: Path, kind: str = "F32") -> Path:
    """Write the model with its matrices in the type `kind`. With no tokenizer, the file can only be timed."""
    config = model.config.get_text_config()
    conversion = CONVERSIONS[_conversion_name(config)]
    writer = gguf.GGUFWriter(path, conversion.architecture)
    weights = _text_weights(model)
    _add_shapes(writer, config, weights)
    for step in conversion.steps:
        step(writer, config, weights)
    if tokenizer:
        _add_tokenizer(writer, tokenizer)
    else:
        writer.add_tokenizer_model("none")

    architectures = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(architectures[conversion.architecture], config.num_hidden_layers)
    for name, weight in weights.items():
        if config.model_type == "bloom":
            name = name.removeprefix("transformer.")
        gguf_name = names.get_name(name, try_suffixes=[".weight", ".bias"])
        if gguf_name is None:
            gguf_name = name
        type_name = kind if weight.ndim > 1 else "F32"
        stored_type = gguf.GGMLQuantizationType[type_name]
        stored = gguf.quantize(weight.contiguous().numpy(), stored_type)
        writer.add_tensor(gguf_name, stored, raw_dtype=stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description="Write SmolLM2, or a model with its tokenizer, for llama.cpp.")
    parser.add_argument("lm")
    parser.add_argument("out", type=Path)
    parser.add_argument("--kind", choices=("F32", "F16", "Q8_0"), default="Q8_0")
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} exists")
    model = AutoModelForCausalLM.from_pretrained(args.lm)
    write_gguf(model, AutoTokenizer.from_pretrained(args.lm), args.out, args.kind)


if __name__ == "__main__":
    main()
