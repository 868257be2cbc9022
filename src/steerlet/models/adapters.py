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
    try:
        import peft
    except ImportError:
        raise UserError(f"{what} needs peft. Install it with: pip install peft") from None
    return peft


def _stored_base(path: Path) -> str:
    try:
        return json.loads(path.read_bytes())["base_model_name_or_path"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} names no base model ({first_line(error)}). Save the adapter again.") from error


def base_of(name: str) -> str | None:
    """The model that `name` adapts, if it is an adapter. One that was trained here keeps its base's Hub commit."""
    config = adapter_config(name)
    if config is None:
        return None
    base = located_model(_stored_base(config), config.parent)
    if base == UNNAMED:
        raise UserError(
            f"the adapter {name} was trained on a model in a folder of another machine. Say where that model is here, "
            f"as base_model_name_or_path in {config}."
        )
    return pinned(base, exported_manifest(name).get("training", {}).get("commits", {}))


def moved_base(name: str) -> str | None:
    """The same, if that is no longer where the adapter says."""
    path, base = adapter_config(name), base_of(name)
    return base if path and base != _stored_base(path) else None


def has_adapter(model: Any) -> bool:
    return any(type(module).__module__.startswith("peft.") for module in model.modules())


def scales_fingerprint(model: Any) -> str:
    """Of what an adapter's weights are multiplied by, which its config sets."""
    return digest(
        [list(one.scaling.values()) for one in model.modules() if isinstance(getattr(one, "scaling", 0), dict)]
    )


def fold_adapters(model: Any) -> None:
    """Put plain layers in the place of the adapted ones."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if hasattr(child, "unload_and_optionally_merge_module"):
                setattr(parent, name, child.unload_and_optionally_merge_module(True, False, None))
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
    output = model.get_output_embeddings()
    output = getattr(output, "base_layer", output)
    if is_tied := output.weight is model.get_input_embeddings().weight:
        output.weight = torch.nn.Parameter(output.weight.detach().clone(), output.weight.requires_grad)
    fold_adapters(model)
    table, output = model.get_input_embeddings().weight, model.get_output_embeddings()
    if not output.weight.equal(table):
        untie(model)
    elif is_tied:
        output.weight = table
    return model


def untie(model: Any) -> None:
    """Tell its config that the output layer has weights of its own."""
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
