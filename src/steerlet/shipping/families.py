"""What the inference engines do with each family of LMs. An engine that drops a change does so in silence.

The llama.cpp columns are confirmed by tests/test_shipping.py and tests/test_control_vector.py, which run every row in
llama.cpp. The vLLM and SGLang columns come from those engines' documentation and source. To add a family, add a row
here, its conversion to benchmarks/gguf_models.py, and its tiny model to benchmarks/random_lms.py.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from steerlet.lm.low_rank import Factors

#: One engine or another reads these families' input embeddings as their output layer, whatever the file holds.
ALWAYS_TIED = ("gemma", "cohere", "lfm2")
#: peft takes no adapter on the output of a Mamba layer of these, and such a layer has no other map for a guide.
NO_PEFT_ADAPTER = ("falcon_mamba", "mamba", "mamba2", "nemotron_h")


@dataclass(frozen=True)
class GgufTensor:
    """Where llama.cpp keeps a linear map.

    Attributes:
        name: The tensor's name, without its layer's prefix.
        convert: Given a change and the LM's config, it does what llama.cpp's converter does to that map's weights.
    """

    name: str
    convert: Callable[[Factors, Any], Factors] = lambda change, config: change


@dataclass(frozen=True)
class Family:
    """What the engines do with one family of LMs. The defaults describe a family about which nothing is known.

    Attributes:
        architecture: Its name in llama.cpp.
        tensors: The maps that a GGUF adapter may change, by their names within a layer, and "lm_head".
        vllm: Whether vLLM runs it.
        vllm_lora: Whether vLLM takes our adapters for it.
        vllm_output_lora: Whether those may change the output layer.
        sglang: Whether SGLang runs it, with or without an adapter on inner maps.
        can_be_untied: Whether those engines read an output layer that a merge has split from the embeddings.
        control_vector_layer_type: If set, llama.cpp adds a control vector only after layers of this type.
    """

    architecture: str | None = None
    tensors: Mapping[str, GgufTensor] = field(default_factory=dict)
    vllm: bool = False
    vllm_lora: bool = False
    vllm_output_lora: bool = False
    sglang: bool = False
    can_be_untied: bool = False
    control_vector_layer_type: str | None = None


def _value_heads_first(change: Factors, config: Any) -> Factors:
    """The change with its inputs reordered, from [key head, value head in it] to [value head in it, key head]."""
    heads = (config.linear_num_key_heads, -1, config.linear_value_head_dim)
    down = change.down.unflatten(0, heads)  # [key heads, value heads in each, head size, rank]
    return Factors(down.transpose(0, 1).flatten(0, 2), change.up)


def _times(multiplier: Callable[[Any], float]) -> Callable[[Factors, Any], Factors]:
    """The conversion of a map whose output the LM multiplies by a setting. llama.cpp holds the product."""
    return lambda change, config: Factors(change.down, change.up * multiplier(config))


_ATTENTION_OUTPUT = GgufTensor("attn_output")
_MLP_OUTPUT = GgufTensor("ffn_down")
_HEAD = {"lm_head": GgufTensor("output")}
_ATTENTION = {"self_attn.o_proj": _ATTENTION_OUTPUT}
_MLP = {"mlp.down_proj": _MLP_OUTPUT}
_LINEAR_ATTENTION = {"linear_attn.out_proj": GgufTensor("ssm_out", _value_heads_first)}
_DENSE = _ATTENTION | _MLP | _HEAD
_SPARSE = _ATTENTION | _HEAD  # No guide changes an expert.
_GPT2 = {"attn.c_proj": _ATTENTION_OUTPUT, "mlp.c_proj": _MLP_OUTPUT} | _HEAD
_GPT_NEOX = {"attention.dense": _ATTENTION_OUTPUT, "mlp.dense_4h_to_h": _MLP_OUTPUT} | _HEAD
_BLOOM = {"self_attention.dense": _ATTENTION_OUTPUT, "mlp.dense_4h_to_h": _MLP_OUTPUT} | _HEAD
_LFM2 = {"self_attn.out_proj": _ATTENTION_OUTPUT, "feed_forward.w2": _MLP_OUTPUT}
_FALCON_H1 = {
    "self_attn.o_proj": GgufTensor("attn_output", _times(lambda config: config.attention_out_multiplier)),
    "feed_forward.down_proj": GgufTensor("ffn_down", _times(lambda config: config.mlp_multipliers[1])),
    "lm_head": GgufTensor("output", _times(lambda config: config.lm_head_multiplier)),
}
_GRANITE_SHARED_EXPERT = {"shared_mlp.output_linear": GgufTensor("ffn_down_shexp")} | _ATTENTION | _HEAD
_GRANITE_SHARED_MLP = {"shared_mlp.output_linear": _MLP_OUTPUT} | _ATTENTION | _HEAD
_MAMBA = {"mixer.out_proj": GgufTensor("ssm_out")} | _HEAD
_NEMOTRON_H = {"mixer.o_proj": _ATTENTION_OUTPUT, "mixer.down_proj": _MLP_OUTPUT} | _MAMBA

_WITH_LORA = Family(vllm=True, vllm_lora=True)
_LIKE_LLAMA = replace(_WITH_LORA, tensors=_DENSE, sglang=True, can_be_untied=True)
_GEMMA3 = replace(_WITH_LORA, architecture="gemma3", tensors=_ATTENTION | _MLP)
# vLLM runs these only inside their wrapper, and is not known to take our adapters for them.
_QWEN3_5 = Family("qwen35", _DENSE | _LINEAR_ATTENTION, vllm=True)
_QWEN3_5_MOE = Family("qwen35moe", _SPARSE | _LINEAR_ATTENTION, vllm=True)

#: By the name that `family_name` gives. GLM-4 is left out: llama.cpp aborts on an adapter for its attention.
FAMILIES = {
    "arcee": Family("arcee", _DENSE),
    "bloom": Family("bloom", _BLOOM, vllm=True),
    "cohere": replace(_WITH_LORA, architecture="command-r", tensors=_ATTENTION | _MLP),
    "cohere2": Family("cohere2", _ATTENTION | _MLP),
    "ernie4_5": Family("ernie4_5", _DENSE),
    "exaone4": Family("exaone4", _DENSE),
    "falcon_h1": replace(_WITH_LORA, architecture="falcon-h1", tensors=_FALCON_H1),
    "gemma": Family("gemma", _ATTENTION | _MLP),
    "gemma2": replace(_WITH_LORA, architecture="gemma2", tensors=_ATTENTION | _MLP),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gpt2": Family("gpt2", _GPT2, vllm=True, can_be_untied=True),
    "gpt_neox": Family("gptneox", _GPT_NEOX, vllm=True),
    "gpt_oss": replace(_WITH_LORA, architecture="gpt-oss", tensors=_SPARSE),
    "granite": replace(_LIKE_LLAMA, architecture="granite", vllm_output_lora=True, sglang=False),
    "granitemoe": Family("granitemoe", _SPARSE),
    "granitemoehybrid": Family("granitehybrid", _GRANITE_SHARED_EXPERT),
    "granitemoehybrid-dense": Family("granitehybrid", _GRANITE_SHARED_MLP),
    "granitemoehybrid-dense-attention": Family("granite", _GRANITE_SHARED_MLP),
    "lfm2": replace(_WITH_LORA, architecture="lfm2", tensors=_LFM2),
    "llama": replace(_LIKE_LLAMA, architecture="llama", vllm_output_lora=True),
    "mamba": Family("mamba", _MAMBA, vllm=True),
    "ministral3": Family("mistral3", _DENSE),
    "mistral": replace(_LIKE_LLAMA, architecture="llama"),
    "mistral3-ministral3": Family("mistral3", _DENSE),
    "mixtral": replace(_LIKE_LLAMA, architecture="llama", tensors=_SPARSE, vllm_output_lora=True, sglang=False),
    "nemotron_h": Family("nemotron_h", _NEMOTRON_H, control_vector_layer_type="mlp"),
    "olmo2": replace(_WITH_LORA, architecture="olmo2", tensors=_DENSE),
    "olmo3": Family("olmo2", _DENSE),
    "olmoe": Family("olmoe", _SPARSE),
    "opt": replace(_WITH_LORA, can_be_untied=True),
    "phi3": replace(_LIKE_LLAMA, architecture="phi3", sglang=False),
    "qwen2": replace(_LIKE_LLAMA, architecture="qwen2"),
    "qwen2_moe": Family("qwen2moe", _SPARSE),
    "qwen3": replace(_LIKE_LLAMA, architecture="qwen3", vllm_output_lora=True),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5_MOE,
    "qwen3_5_moe_text": replace(_QWEN3_5_MOE, vllm=False),
    "qwen3_5_text": replace(_QWEN3_5, vllm=False),
    "qwen3_moe": replace(_LIKE_LLAMA, architecture="qwen3moe", tensors=_SPARSE, vllm_output_lora=True, sglang=False),
    "qwen3_vl": Family("qwen3vl", _DENSE),
    "qwen3_vl_moe": Family("qwen3vlmoe", _SPARSE),
    "seed_oss": Family("seed_oss", _DENSE),
    "smollm3": Family("smollm3", _DENSE),
}


def family_name(config: Any) -> str:
    """A checkpoint's `model_type`, and after a hyphen its variant, where llama.cpp lays variants out differently."""
    name = config.model_type
    if name == "granitemoehybrid":
        if not config.num_local_experts:
            name += "-dense"
        if set(config.layer_types) == {"full_attention"}:
            name += "-attention"
    elif name == "nemotron_h" and "moe" in config.layer_types:
        name += "-moe"
    elif name == "mistral3":  # It wraps text models of several families.
        name += f"-{config.text_config.model_type}"
    return name


def family_of(config: Any) -> Family:
    return FAMILIES.get(family_name(config), Family())
