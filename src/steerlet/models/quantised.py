"""Linear maps that bitsandbytes holds in 4 or 8 bits. Their weights are codes, which can be neither cast nor trained.

bitsandbytes is optional and slow to import, so its classes are known by their names.
"""

import copy
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

_IN_4_BITS = "Params4bit"
_IN_8_BITS = "Int8Params"


def is_quantised(weight: Any) -> bool:
    """Whether a parameter holds codes. Its dtype does not tell: they may be stored as bf16."""
    return type(weight).__name__ in (_IN_4_BITS, _IN_8_BITS)


def is_in_4_bits(weight: Any) -> bool:
    return type(weight).__name__ == _IN_4_BITS


def quantised_maps(model: nn.Module) -> dict[str, Any]:
    """The model's quantised linear maps, by name."""
    maps = {}
    for name, module in model.named_modules():
        if is_quantised(module._parameters.get("weight")):
            maps[name] = module
    return maps


def quantisation_of(model: nn.Module) -> str | None:
    """How the model is quantised, such as "nf4 in blocks of 64", if it is."""
    for module in quantised_maps(model).values():
        if not is_in_4_bits(module.weight):
            return "int8"
        state = module.weight.quant_state
        return f"{state.quant_type} in blocks of {state.blocksize}"
    return None


def is_conv1d(module: nn.Module) -> bool:
    """Whether a module is a map that stores [inputs, outputs], as GPT-2's do, or is the quantised form of one."""
    return getattr(module, "source_cls", type(module)) is Conv1D


def in_usual_layout(weight: Any) -> Any:
    """A new 4-bit parameter for the same weight, laid out as in a checkpoint.

    At its first pass on a CPU with bf16 instructions, bitsandbytes rearranges the codes for a kernel that has no
    gradient. Its own inverse leaves the scales transposed, or rounds them again, so they are put back here.
    """
    twin = copy.copy(weight)
    twin.quant_state = copy.copy(weight.quant_state)
    state = twin.quant_state
    if state.nested:
        state.state2 = copy.copy(state.state2)  # Moving a state to another device changes it in place.
    if getattr(state, "packing_format_for_cpu", False):
        from bitsandbytes.functional import _convert_weight_packed_for_cpu_inverse

        state.original_nested = False  # Or the inverse would round the scales again.
        state.absmax = state.absmax.T.flatten().float()  # The scales, one for each block of weights
        twin.data, _ = _convert_weight_packed_for_cpu_inverse(weight.data, state)
    return twin


def frozen_twin(parameter: Any, dtype: torch.dtype | None = None) -> nn.Parameter:
    """A new frozen parameter around the same values, or around a copy in `dtype`. Codes are never cast."""
    if is_in_4_bits(parameter):
        return in_usual_layout(parameter)
    if is_quantised(parameter):
        return type(parameter)(parameter.data, requires_grad=False, CB=parameter.CB, SCB=parameter.SCB)
    return nn.Parameter(parameter.detach().to(dtype or parameter.dtype), requires_grad=False)


def keep_layout(model: nn.Module) -> None:
    """Stop the quantised maps from changing their weights as they run, which would break gradients and sharing."""
    for module in quantised_maps(model).values():
        if is_in_4_bits(module.weight):
            module.support_avx512bf16_for_cpu = False  # See `in_usual_layout`.
            module.quant_state = module.weight.quant_state
        elif module.weight.CB is not None:
            module.init_8bit_state()  # Or the first map to run would take the scales from a weight that it shares.


def cast_other_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast the weights that are not quantised. transformers leaves them as a quantised checkpoint stores them."""
    for name, parameter in model.named_parameters():
        if name.endswith(".weight") and not is_quantised(parameter):
            parameter.data = parameter.data.to(dtype)


def _drop_scales(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for key in list(state):
        if key.startswith(prefix) and key.removeprefix(prefix) not in ("weight", "bias"):
            del state[key]


def omit_scales_from_state(model: nn.Module) -> None:
    """Leave the quantised maps' scales out of `state_dict`. They are frozen, and `load_state_dict` refuses them."""
    for module in quantised_maps(model).values():
        module.register_state_dict_post_hook(_drop_scales)


def _plain_map(module: Any, dtype: torch.dtype) -> nn.Module:
    """The linear map that a quantised one stands for, of the class that it replaced."""
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight  # It imports bitsandbytes.

    weight = dequantize_bnb_weight(module.weight, getattr(module, "state", None))  # [outputs, inputs]
    plain: Any
    with torch.device("meta"):
        if is_conv1d(module):
            plain = Conv1D(module.out_features, module.in_features)
            weight = weight.T
        else:
            plain = nn.Linear(module.in_features, module.out_features, bias=False)
    plain.weight = nn.Parameter(weight.to(dtype).contiguous())
    if module.bias is not None:
        plain.bias = nn.Parameter(module.bias.detach().to(dtype))
    return plain


def dequantise(model: Any) -> None:
    """Put plain linear maps in the place of the quantised ones. transformers' own way would transpose GPT-2's."""
    maps = quantised_maps(model)
    if not maps:
        return
    dtype = model.get_input_embeddings().weight.dtype
    for name, module in maps.items():
        model.set_submodule(name, _plain_map(module, dtype))
    for config in (model.config, model.config.get_text_config()):
        vars(config).pop("quantization_config", None)
    for mark in ("hf_quantizer", "quantization_method", "is_quantized", "is_loaded_in_4bit", "is_loaded_in_8bit"):
        vars(model).pop(mark, None)
