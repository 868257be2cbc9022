"""Which LMs the fused back end serves. It reads their weights and skips their modules, so it must know each exactly."""

from typing import Any

from torch import nn

from steerlet.lm.architectures import Description, Gpt2, Llama

_FAMILIES = {
    "GPT2LMHeadModel": Description(Gpt2),
    "LlamaForCausalLM": Description(Llama),
    "MistralForCausalLM": Description(Llama),
    "Qwen2ForCausalLM": Description(Llama),
    "Qwen3ForCausalLM": Description(Llama, qk_norm=True),
}
_PLAIN = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.ModuleList, nn.Dropout)
_SHARED = ("transformers.activations", "transformers.pytorch_utils", "torch.nn.modules.activation")


def is_spread(model: Any) -> bool:
    """Whether `device_map` moves tensors between its layers."""
    return hasattr(model, "_hf_hook")


def _is_stock(module: nn.Module, family: str) -> bool:
    """An adapter's or a quantised layer still has a `weight`, which is not what it computes with."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    is_known = type(module) in _PLAIN or type(module).__module__ in (family, *_SHARED)
    return is_known and all(getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


def describe(model: Any) -> Description | None:
    """The fused pass that computes exactly what `model` does, if there is one."""
    config, family = model.config, type(model).__module__
    if type(model).__name__ not in _FAMILIES or not family.startswith("transformers.") or is_spread(model):
        return None
    # These two kinds of rotary embedding depend on the longest row in the batch.
    by_length = (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope")
    extras = (getattr(config, name, None) for name in ("quantization_config", "add_cross_attention", "sliding_window"))
    if by_length or any(extras) or not all(_is_stock(module, family) for module in model.modules()):
        return None
    return _FAMILIES[type(model).__name__]
