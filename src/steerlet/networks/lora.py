"""LoRA (Hu et al., 2022) for any transformer that is trained, by peft. Adapters are in fp32, whatever their base is."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from steerlet.errors import UserError
from steerlet.lm.frozen import FrozenLM, on_same_parameters
from steerlet.lm.low_rank import Factors, stores_transposed
from steerlet.lm.variants import in_precision
from steerlet.models.adapters import has_adapter, import_peft

#: The peak learning rate of an adapter, where none is given
LORA_LR = 5e-4
# Their kernels read these layers' weights directly, and would pass an adapter by.
_MAMBAS, _NO_LORA = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"), ["out_proj", "dt_proj"]


def with_lora(model: Any, rank: int, new_tokens: Sequence[int] = (), on_output: bool = False) -> Any:
    """Only adapters on the linear layers learn, and the new tokens' rows of both embeddings.

    `model` itself gets them. What is returned is peft's wrapper around it.
    """
    peft, modules = import_peft("model.lora_rank"), dict(model.named_modules())
    trainable: Any = None
    if new_tokens:
        tables = [model.get_input_embeddings(), model.get_output_embeddings()]
        names = [name for name, module in modules.items() if any(module is table for table in tables)]
        trainable = list(new_tokens) if tables[0].weight is tables[1].weight else {x: list(new_tokens) for x in names}
    linear = [name for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D)]
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=linear if on_output else "all-linear",
        exclude_modules=_NO_LORA if model.config.model_type in _MAMBAS else None,
        fan_in_fan_out=stores_transposed(model),
        trainable_token_indices=trainable,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # GPT-2's output layer is stored unlike its others.
        return peft.get_peft_model(model, config)


def sharing_lm(lm: FrozenLM) -> Any:
    """A second model on a frozen LM's own weights, to take an adapter."""
    if has_adapter(lm.model):
        raise UserError(f"{lm.name} is an adapter itself, and takes no second one. Merge it into its base first.")
    return on_same_parameters((in_precision(lm, "fp32") if lm.is_int8 else lm).model)


def lora_changes(model: Any) -> dict[str, Factors]:
    """What the adapters of `with_lora` hold, by the names of the bare model's modules."""
    adapted = ((name, one) for name, one in model.get_base_model().named_modules() if hasattr(one, "lora_A"))
    return {
        name: Factors(one.lora_A["default"].weight.T, one.scaling["default"] * one.lora_B["default"].weight)
        for name, one in adapted
    }


def without_base(network: nn.Module, base: str = "") -> dict[str, Tensor]:
    """Its state, less the weights that the adapters in its part `base` lie on."""
    return {name: x for name, x in network.state_dict().items() if ".lora_" in name or not name.startswith(base)}
