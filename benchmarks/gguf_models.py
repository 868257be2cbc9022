"""A Hugging Face model as a GGUF file, for six families. conda-forge's llama.cpp comes without its converter.

It drops what that converter drops: the output layer of Gemma and of Cohere.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ARCHITECTURES = {"llama": "llama", "qwen3": "qwen3", "gemma2": "gemma2", "gemma3_text": "gemma3", "phi3": "phi3"}
ARCHITECTURES["cohere"] = "command-r"
ALWAYS_TIED = ("gemma2", "gemma3_text", "cohere")


def _add_shapes(writer: Any, config: Any) -> None:
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(head)
    writer.add_vocab_size(config.vocab_size)
    writer.add_rope_freq_base(config.rope_parameters.get("full_attention", config.rope_parameters)["rope_theta"])
    if config.model_type == "cohere":
        writer.add_layer_norm_eps(config.layer_norm_eps)
        writer.add_logit_scale(config.logit_scale)
    else:
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if config.model_type.startswith("gemma"):
        writer.add_sliding_window(config.sliding_window)
    if config.model_type == "gemma2":
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        writer.add_final_logit_softcapping(config.final_logit_softcapping)


def _add_tokenizer(writer: Any, tokenizer: Any) -> None:
    """It must be a byte-level BPE."""
    import gguf

    kinds, special = gguf.TokenType, tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_types([kinds.CONTROL if token in special else kinds.NORMAL for token in range(len(tokenizer))])
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def write_gguf(model: Any, tokenizer: Any, path: Path, kind: str = "F32") -> Path:
    """With no tokenizer, it can only be timed."""
    import gguf

    config, family = model.config, model.config.model_type
    writer, level = gguf.GGUFWriter(path, ARCHITECTURES[family]), gguf.GGMLQuantizationType[kind]
    _add_shapes(writer, config)
    _add_tokenizer(writer, tokenizer) if tokenizer else writer.add_tokenizer_model("none")
    architecture = next(one for one, name in gguf.MODEL_ARCH_NAMES.items() if name == ARCHITECTURES[family])
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name == "lm_head.weight" and family in ALWAYS_TIED:
            continue
        values = weight.detach().float() + (family.startswith("gemma") and name.endswith("norm.weight"))
        if family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):  # It rotates neighbouring pairs.
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        own = level if values.ndim > 1 else gguf.GGMLQuantizationType.F32
        stored = gguf.quantize(values.to(torch.float32).contiguous().numpy(), own)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored, raw_dtype=own)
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
    write_gguf(
        AutoModelForCausalLM.from_pretrained(args.lm), AutoTokenizer.from_pretrained(args.lm), args.out, args.kind
    )


if __name__ == "__main__":
    main()
