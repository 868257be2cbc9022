"""Tiny checkpoints in the forms that people have them: with a vision tower, and quantised by bitsandbytes."""

import copy

import tiny
import torch
import transformers

# bitsandbytes' kernel for CPUs needs inputs in multiples of 64.
WIDE = {"hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 512}
QUANTISATIONS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "double nf4": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": torch.bfloat16,
        "bnb_4bit_quant_storage": torch.bfloat16,
    },
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
    "int8": {"load_in_8bit": True},
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_TEXT = {**tiny.SIZES, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 512}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
# Each tower has as many layers as its text model, and Gemma's and Mistral's name their maps as that does.
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
_TOWER = {**tiny.SIZES, "image_size": 8, "patch_size": 4}
_LLAMA4_PROJECTOR = {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
#: By family: the settings of its text model, and those of its tower
WRAPPERS = {
    "qwen3_vl": ({"rope_parameters": _MROPE}, {**_QWEN_TOWER, "deepstack_visual_indexes": [0]}),
    "qwen3_vl_moe": ({"rope_parameters": _MROPE, **_EXPERTS}, {**_QWEN_TOWER, "deepstack_visual_indexes": [0]}),
    "mistral3": ({"model_type": "mistral"}, {**_TOWER, "model_type": "pixtral", "head_dim": 8}),
    "qwen3_5": ({"rope_parameters": _MROPE, **_DELTA_NET}, _QWEN_TOWER),
    "llama4": ({"num_local_experts": 2, "intermediate_size_mlp": 48}, {**_TOWER, **_LLAMA4_PROJECTOR}),
    "gemma3": ({"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}, _TOWER),
}


def wrapper(family, vocab_size):
    """A multimodal model of the class that its makers publish. Every parameter is random."""
    text, tower = copy.deepcopy(WRAPPERS[family])
    ids = {"vocab_size": vocab_size, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, text_config={**_TEXT, **ids, **text}, vision_config=tower)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def loaded_in(precision, folder, auto_class=transformers.AutoModelForCausalLM):
    """As a user loads a checkpoint in one of `DTYPES` or `QUANTISATIONS`."""
    if precision in DTYPES:
        return auto_class.from_pretrained(folder, dtype=DTYPES[precision])
    quantisation = transformers.BitsAndBytesConfig(**QUANTISATIONS[precision])
    return auto_class.from_pretrained(folder, quantization_config=quantisation, device_map="cpu")


def quantised_copy(precision, folder, target, auto_class=transformers.AutoModelForCausalLM):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tiny.save(target, loaded_in(precision, folder, auto_class), tokenizer)
