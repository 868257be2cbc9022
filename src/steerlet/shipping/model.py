"""Changes folded into their LM's weights, and saved as a stock Hugging Face model."""

from pathlib import Path
from typing import Any, Literal

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from steerlet.console import notice
from steerlet.generation.export import stopping_config
from steerlet.lm.low_rank import Changes
from steerlet.models.adapters import base_of, merged, untie
from steerlet.models.pretrained import pretrained, pretrained_weights
from steerlet.shipping.fidelity import Fidelity

Dtype = Literal["float32", "bfloat16", "float16"]
_MOST_ROUNDING = 0.1  # Of the guides' effect


def _fold(model: Any, changes: Changes) -> None:
    for name, (down, up) in changes.items():
        module = model.get_submodule(name)
        change = (down @ up.T if isinstance(module, Conv1D) else up @ down.T).cpu()
        module.weight = torch.nn.Parameter(module.weight + change, False)
        if module is model.get_output_embeddings():
            untie(model)


def _rounded(model: Any, dtype: Dtype | None, stored: torch.dtype, fidelity: Fidelity) -> Any:
    """By default to the LM's stored dtype, unless that would lose much of what is merged."""
    wanted = getattr(torch, dtype) if dtype else stored
    exact = {p: p.data for p in model.parameters() if not p.to(wanted).float().equal(p)}
    lost = fidelity.kept_by_model(model) if exact else 0.0
    for parameter in exact:
        parameter.data = parameter.data.to(wanted).float()
    if exact and (lost := lost - fidelity.kept_by_model(model)) > _MOST_ROUNDING:
        told = f"Rounding to {wanted} loses {min(lost, 1):.0%} of the effect."
        notice(f"{told} {'--dtype float32 keeps it exact' if dtype else 'So it is saved in float32'}.")
        for parameter, values in {} if dtype else exact.items():
            parameter.data, wanted = values, torch.float32
    return model.to(wanted)


def write_model(
    folder: Path, name: str, tokenizer: Any, changes: Changes, dtype: Dtype | None, fidelity: Fidelity, is_trusted: bool
) -> None:
    model = merged(pretrained_weights(AutoModelForCausalLM, name, is_trusted, torch.float32)).eval()
    _fold(model.requires_grad_(False), changes)
    for config in (model.config, model.config.get_text_config()):
        vars(config).pop("transformers_weights", None)  # Our own exports name their file.
    stored = pretrained(AutoConfig, base_of(name) or name, is_trusted).dtype or torch.float32
    model.generation_config = stopping_config(model, tokenizer)
    # The original format would be an adapter's.
    _rounded(model, dtype, stored, fidelity).save_pretrained(folder, save_original_format=not base_of(name))
