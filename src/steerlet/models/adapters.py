"""PEFT adapters as LMs. A frozen one stays beside its base weights, which merging in bf16 would round away."""

import json
from pathlib import Path
from typing import Any

import torch

from steerlet.errors import UserError, first_line
from steerlet.keys import digest
from steerlet.models.names import UNNAMED, adapter_config, exported_manifest, located_model, pinned
from steerlet.models.quantised import quantised_maps


def import_peft(what: str) -> Any:
    """The optional package peft. `what` names the thing that needs it, for the error."""
    try:
        import peft
    except ImportError:
        raise UserError(f"{what} needs peft. Install it with: pip install peft") from None
    return peft


def _stored_base(config_file: Path) -> str:
    """The base model as an adapter's config names it."""
    try:
        return json.loads(config_file.read_bytes())["base_model_name_or_path"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{config_file} names no base model ({first_line(error)}). Save the adapter again.") from error


def base_of(name: str) -> str | None:
    """The model that `name` adapts, if it is an adapter. One that was trained here keeps its base's Hub commit."""
    config_file = adapter_config(name)
    if config_file is None:
        return None
    base = located_model(_stored_base(config_file), config_file.parent)
    if base == UNNAMED:
        raise UserError(
            f"the adapter {name} was trained on a model in a folder of another machine. Say where that model is here, "
            f"as base_model_name_or_path in {config_file}."
        )
    training = exported_manifest(name).get("training", {})
    return pinned(base, training.get("commits", {}))


def moved_base(name: str) -> str | None:
    """The model that `name` adapts, if that is no longer where the adapter's config says."""
    config_file = adapter_config(name)
    if config_file is None:
        return None
    base = base_of(name)
    if base == _stored_base(config_file):
        return None
    return base


def has_adapter(model: Any) -> bool:
    """Whether peft has put an adapter into the model."""
    return any(type(module).__module__.startswith("peft.") for module in model.modules())


def scales_fingerprint(model: Any) -> str:
    """A digest of what an adapter's weights are multiplied by, which its config sets."""
    scales = []
    for module in model.modules():
        by_adapter = getattr(module, "scaling", None)
        if isinstance(by_adapter, dict):  # An attention module's `scaling` is a number.
            scales.append(list(by_adapter.values()))
    return digest(scales)


def fold_adapters(model: Any) -> None:
    """Put plain layers, whose weights hold the adapter, in the place of the adapted ones."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if hasattr(child, "unload_and_optionally_merge_module"):
                plain = child.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
                setattr(parent, name, plain)
            elif hasattr(child, "get_base_layer"):
                child.merge()
                setattr(parent, name, child.get_base_layer())
    del model.peft_config
    model._hf_peft_config_loaded = False


def merged(model: Any) -> Any:
    """The model that `from_pretrained` gave, with its adapter folded into its weights, to be trained and exported.

    An adapter on one of two tied embeddings leaves the other as it was, so they are untied.
    """
    if not has_adapter(model):
        return model
    if quantised_maps(model):
        raise UserError(
            f"this adapter lies on {model.name_or_path}, which is quantised, so it cannot be folded into the weights. "
            "Merge it into the full-precision model first, and give that."
        )

    output_layer = model.get_output_embeddings()
    output_layer = getattr(output_layer, "base_layer", output_layer)
    was_tied = output_layer.weight is model.get_input_embeddings().weight
    if was_tied:
        shared = output_layer.weight
        output_layer.weight = torch.nn.Parameter(shared.detach().clone(), shared.requires_grad)

    fold_adapters(model)

    embeddings = model.get_input_embeddings().weight
    output_layer = model.get_output_embeddings()
    if not output_layer.weight.equal(embeddings):
        untie(model)
    elif was_tied:
        output_layer.weight = embeddings
    return model


def untie(model: Any) -> None:
    """Tell the model's config that the output layer has weights of its own."""
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
