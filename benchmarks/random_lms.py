"""Tiny random LMs that llama.cpp can run, and random guides for them.

Their shapes show a wrong layout: head counts differ, and so do the multipliers that a converter folds into weights.
"""

import copy
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import steerlet
from steerlet.data.everyday import everyday_prompts
from steerlet.guide_base.output_shift import LowRank
from steerlet.guides.adapter import Adapter, AdapterSpec
from steerlet.guides.value.guide import Value, ValueSpec
from steerlet.guides.vector.guide import Directions, Vector, VectorSpec
from steerlet.guides.voice.output_layer import OutputVoice, OutputVoiceSpec
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.low_rank import residual_maps, shape_of, stores_transposed
from steerlet.lm.residual import decoder_layers
from steerlet.networks.lora import Lora

_END = "<|endoftext|>"
_SHARED = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
_ROTATION = {"rope_type": "default", "rope_theta": 10000.0}
_GEMMA = {**_GROUPED, "query_pre_attn_scalar": 16}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN3_5 = {
    **_GROUPED,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    # Were a key head's value heads as many as the key heads, the reordering would be its own inverse.
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {**_ROTATION, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
_FALCON_H1 = {
    **_GROUPED,
    "mamba_d_ssm": 64,
    "mamba_n_heads": 4,
    "mamba_d_head": 16,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "attention_out_multiplier": 0.4,
    "mlp_multipliers": [0.8, 2.0],
    "lm_head_multiplier": 1.7,
}
_GRANITE = {"logits_scaling": 0.6, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2}
_GRANITE_HYBRID = {
    **_GRANITE,
    "num_key_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_local_experts": 4,
    "intermediate_size": 32,
    "shared_intermediate_size": 96,
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
_GRANITE_DENSE = {**_GRANITE_HYBRID, "num_local_experts": 0, "num_experts_per_tok": 0}
_GRANITE_ATTENTION = {**_GRANITE_DENSE, "layer_types": ["full_attention"] * 3, "position_embedding_type": "rope"}
_NEMOTRON_H = {
    **_GROUPED,
    "num_hidden_layers": 4,
    "layers_block_type": ["mlp", "linear_attention", "full_attention", "mlp"],
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 16,
}
_MINISTRAL3_ROTATION = {
    **_ROTATION,
    "rope_type": "yarn",  # As published. With the factor 1 it is the plain rotation.
    "factor": 1.0,
    "llama_4_scaling_beta": 0.1,
    "original_max_position_embeddings": 256,
}
_QWEN3_VL = {**_GROUPED, "rope_parameters": {**_ROTATION, "mrope_section": [4, 2, 2]}}

#: Each family's own settings. A name is a `model_type`, and after a hyphen a variant of it.
SETTINGS: dict[str, dict[str, Any]] = {
    "arcee": _GROUPED,
    "bloom": {},
    "cohere": {**_GROUPED, "logit_scale": 0.5},
    "cohere2": {**_GROUPED, "logit_scale": 0.5, "num_hidden_layers": 4},
    "ernie4_5": _GROUPED,
    "exaone4": {**_GROUPED, "sliding_window": None, "layer_types": ["full_attention"] * 3},
    "falcon_h1": _FALCON_H1,
    "gemma": _GROUPED,
    "gemma2": _GEMMA,
    "gemma3_text": {**_GEMMA, "num_hidden_layers": 6},  # llama.cpp needs one of its global layers.
    "gpt2": {},
    "gpt_neox": {},
    "gpt_oss": {**_GROUPED, "rope_parameters": _ROTATION, "num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": {**_GROUPED, **_GRANITE},
    "granitemoe": {**_GROUPED, **_GRANITE, "num_local_experts": 4},
    "granitemoehybrid": _GRANITE_HYBRID,
    "granitemoehybrid-dense": _GRANITE_DENSE,
    "granitemoehybrid-dense-attention": _GRANITE_ATTENTION,
    "lfm2": {**_GROUPED, "layer_types": ["conv", "full_attention", "conv"]},
    "llama": _GROUPED,
    "mamba": {"intermediate_size": 128, "state_size": 16},
    "ministral3": {**_GROUPED, "rope_parameters": _MINISTRAL3_ROTATION},
    "mistral": _GROUPED,
    "mixtral": {**_GROUPED, "num_local_experts": 4},
    "nemotron_h": _NEMOTRON_H,
    "olmo2": _GROUPED,
    "olmo3": {**_GROUPED, "num_hidden_layers": 4},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "phi3": _GROUPED,
    "qwen2": _GROUPED,
    "qwen2_moe": {**_GROUPED, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 48},
    "qwen3": _GROUPED,
    "qwen3_5_moe_text": {**_QWEN3_5, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 48},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": {**_GROUPED, **_QWEN_EXPERTS, "norm_topk_prob": True},
    "seed_oss": _GROUPED,
    "smollm3": {**_GROUPED, "num_hidden_layers": 4},
}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_GEMMA_TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_PIXTRAL_TOWER = {**_GEMMA_TOWER, "model_type": "pixtral", "head_dim": 8}
_QWEN3_VL_TOWER = {**_QWEN_TOWER, "deepstack_visual_indexes": [0]}


class Wrapper(NamedTuple):
    """A multimodal family: the `model_type` and the settings of its text model, and the settings of its tower."""

    text_type: str
    text: dict[str, Any]
    tower: dict[str, Any]


WRAPPERS = {
    "gemma3": Wrapper("gemma3_text", SETTINGS["gemma3_text"], _GEMMA_TOWER),
    "mistral3-ministral3": Wrapper("ministral3", SETTINGS["ministral3"], _PIXTRAL_TOWER),
    "qwen3_5": Wrapper("qwen3_5_text", SETTINGS["qwen3_5_text"], _QWEN_TOWER),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", SETTINGS["qwen3_5_moe_text"], _QWEN_TOWER),
    "qwen3_vl": Wrapper("qwen3_vl_text", _QWEN3_VL, _QWEN3_VL_TOWER),
    "qwen3_vl_moe": Wrapper("qwen3_vl_moe_text", {**_QWEN3_VL, **_QWEN_EXPERTS}, _QWEN3_VL_TOWER),
}
FAMILIES = sorted([*SETTINGS, *WRAPPERS])


@cache
def _pieces() -> Tokenizer:
    """A small byte-level BPE, which is the kind of tokenizer that gguf_models.py can write."""
    pieces = Tokenizer(models.BPE())
    pieces.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pieces.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=384, show_progress=False, special_tokens=[_END], initial_alphabet=alphabet)
    pieces.train_from_iterator(everyday_prompts(False, "train"), trainer)
    return pieces


def _text_config(model_type: str, settings: dict[str, Any], is_tied: bool) -> Any:
    settings = copy.deepcopy({**_SHARED, **settings})  # A config edits what it is given.
    vocab_size = _pieces().get_vocab_size()
    return transformers.AutoConfig.for_model(model_type, vocab_size=vocab_size, tie_word_embeddings=is_tied, **settings)


def tiny_lm(folder: Path, family: str, is_tied: bool, **changes: Any) -> FrozenLM:
    """A random LM, saved in `folder` as the class that its makers publish. `changes` are to its text model's config."""
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=_pieces(), bos_token=_END, eos_token=_END)
    tokenizer.save_pretrained(folder)

    model_type = family.partition("-")[0]
    if family in WRAPPERS:
        wrapper = WRAPPERS[family]
        text_config = _text_config(wrapper.text_type, {**wrapper.text, **changes}, is_tied)
        config = transformers.AutoConfig.for_model(
            model_type,
            text_config=text_config.to_dict(),
            vision_config=dict(wrapper.tower),
            tie_word_embeddings=is_tied,
        )
        auto_class = transformers.AutoModelForImageTextToText
    else:
        config = _text_config(model_type, {**SETTINGS[family], **changes}, is_tied)
        auto_class = transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    auto_class.from_config(config).save_pretrained(folder)
    return steerlet.load_lm(folder, device="cpu")


def random_lora(lm: FrozenLM, rank: int = 4, size: float = 0.3, seed: int = 0) -> Adapter:
    """A LoRA on the maps that `distil` trains. Each change is about `size` times as large as its map's weights."""
    modules = {}
    for index in range(len(decoder_layers(lm.model))):
        for name in residual_maps(lm.model, index):
            modules[name] = list(shape_of(lm.model.get_submodule(name)))
    spec = AdapterSpec(lm.name, lm.fingerprint, modules, rank, stores_transposed(lm.model), ["chance"])
    network = Lora(modules, rank).requires_grad_(False)
    draw = torch.Generator().manual_seed(seed)
    for down, up in network.changes.values():
        down.normal_(std=rank**-0.5, generator=draw)
        up.normal_(std=size * _SHARED["initializer_range"], generator=draw)
    return Adapter(network, spec)


def random_guides(lm: FrozenLM) -> dict[str, Any]:
    """A random guide of each kind that `merge` takes, by its kind."""
    draw = torch.Generator().manual_seed(0)
    vocabulary, width = lm.output_layer.table.shape
    vectors, means = 0.5 * torch.randn(2, 1, 2, width, generator=draw)  # [directions, ends, width] each
    down, up = 0.15 * torch.randn(2, width, 4, generator=draw)
    # The voice's bias is half of a direction of the output layer, and half of none, as a trained one's is.
    bias = lm.output_layer.table @ vectors[0, 1] + 0.15 * torch.randn(vocabulary, generator=draw)

    of_the_lm = (lm.name, lm.fingerprint, width)
    directions = Directions(vectors, means, probes=torch.zeros(1, width + 1))
    return {
        "lora": random_lora(lm),
        "vector": Vector(directions, VectorSpec(*of_the_lm, layers=[1], labels=[], poles=[])),
        "value": Value(LowRank(down, up), ValueSpec(*of_the_lm, 4, "chance", None, None)),
        "voice": OutputVoice(LowRank(down, up / 4, bias), OutputVoiceSpec(*of_the_lm, vocabulary, 4)),
    }
