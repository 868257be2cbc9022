"""What vLLM and llama.cpp do with a change to the output layer. Where they would drop one, they say nothing.

A change to an inner layer is safe everywhere, so only families that are known to be safe get one to the output layer.
"""

from typing import Any, Literal

Format = Literal["model", "adapter", "gguf"]
#: vLLM's default --max-lora-rank
MOST_RANK = 16

# One engine or both read the input embeddings as the output layer, whatever the file holds.
_ALWAYS_TIED = ("gemma", "cohere", "lfm2")
_MAY_BE_UNTIED = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "phi3", "granite", "gpt2", "opt")
# vLLM lists lm_head among their modules for LoRA.
_TAKE_AN_OUTPUT_ADAPTER = ("llama", "mixtral", "qwen3", "qwen3_moe", "granite")


def family_of(model: Any) -> str:
    return model.config.get_text_config().model_type.removesuffix("_text")


def _is_tied(model: Any) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def loses_own_output_layer(model: Any) -> bool:
    """Whether an engine would run another model than this, even with no guide."""
    return family_of(model).startswith(_ALWAYS_TIED) and not _is_tied(model)


def keeps_output_layer(model: Any, format: Format) -> bool:
    """An adapter on a tied layer has no tensor to name in GGUF, and merging it would change the embeddings too."""
    family, is_tied = family_of(model), _is_tied(model)
    if family.startswith(_ALWAYS_TIED):
        return False
    if format == "model":
        return not is_tied or family in _MAY_BE_UNTIED
    return not is_tied and (format == "gguf" or family in _TAKE_AN_OUTPUT_ADAPTER)
