"""PEFT adapters as LMs. A frozen one stays beside its base weights, which merging in bf16 would round away."""

import json
from typing import Any

from steerlet.errors import UserError, first_line
from steerlet.lm.names import adapter_config


def import_peft(what: str) -> Any:
    try:
        import peft
    except ImportError:
        raise UserError(f"{what} needs peft. Install it with: pip install peft") from None
    return peft


def base_of(name: str) -> str | None:
    """The model that `name` adapts, if it is an adapter."""
    path = adapter_config(name)
    try:
        return str(json.loads(path.read_bytes())["base_model_name_or_path"]) if path else None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} names no base model ({first_line(error)}). Save the adapter again.") from error


def has_adapter(model: Any) -> bool:
    return any(type(module).__module__.startswith("peft.") for module in model.modules())


def merged(model: Any) -> Any:
    """The model that `from_pretrained` gave, with its adapter folded into its weights, to be trained and exported."""
    if not has_adapter(model):
        return model
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if hasattr(child, "unload_and_optionally_merge_module"):
                setattr(parent, name, child.unload_and_optionally_merge_module(True, False, None))
            elif hasattr(child, "get_base_layer"):
                child.merge()
                setattr(parent, name, child.get_base_layer())
    del model.peft_config
    model._hf_peft_config_loaded = False
    return model
