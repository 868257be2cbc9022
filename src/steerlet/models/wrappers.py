"""Multimodal checkpoints: a wrapper around a text model and a tower for images or sound, which never runs here.

For a few families, such as Qwen3.5, `AutoModelForCausalLM` loads the text model alone. Its modules then have other
names than in the class that the makers publish: `model.layers.0` for `model.language_model.layers.0`.
"""

from typing import Any

from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
)


def _is_multimodal_lm(config: Any) -> bool:
    return type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING and not config.is_encoder_decoder


def continues_text(config: Any) -> bool:
    """Whether transformers has a class for this config that continues a text."""
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or _is_multimodal_lm(config)


def lm_class_for(config: Any) -> Any:
    """The auto class that builds an LM from this config. It leaves the tower out where transformers can."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and _is_multimodal_lm(config):
        return AutoModelForMultimodalLM
    return AutoModelForCausalLM


def loses_its_wrapper(config: Any) -> bool:
    """Whether `lm_class_for` builds only the text model of this config."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or not _is_multimodal_lm(config):
        return False
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)] is not MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)]


def name_in(model: nn.Module, module: nn.Module) -> str:
    """The dotted name of one of a model's modules."""
    return next(name for name, candidate in model.named_modules() if candidate is module)


def tower_modules(model: Any) -> set[nn.Module]:
    """The modules of a wrapper that are no part of its text model. Any other model has none."""
    if model.config.get_text_config() is model.config:
        return set()
    modules = set(model.modules())
    for part in (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()):
        if part is not None:
            modules -= set(part.modules())
    return modules


def _has_module(model: nn.Module, name: str) -> bool:
    try:
        model.get_submodule(name)
    except AttributeError:
        return False
    return True


def name_for(model: Any, name: str) -> str:
    """What `model` calls a module that was named in the same LM with or without its wrapper.

    A name that fits no module is given back as it is.
    """
    if _has_module(model, name):
        return name
    parts = name.split(".")
    output_name = name_in(model, model.get_output_embeddings())
    if parts[-1] == output_name.rpartition(".")[2]:
        return output_name
    decoder_name = name_in(model, model.get_decoder())
    for start in range(len(parts)):
        candidate = ".".join([decoder_name, *parts[start:]]).lstrip(".")  # Llama 4's text model is its own decoder.
        if _has_module(model, candidate):
            return candidate
    return name
