"""Loading from the Hugging Face Hub or a folder, with errors that say what to mend."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steerlet.errors import UserError, first_line
from steerlet.keys import digest


def pretrained(auto_class: Any, name: str, trust_remote_code: bool = False, **options: Any) -> Any:
    """`auto_class.from_pretrained`. Code that comes with a model runs only when asked for, and nothing prompts."""
    if name.startswith((".", os.sep, "~")) and not Path(name).exists():
        raise UserError(f"the model folder {name} does not exist. Give a folder or a Hugging Face id.")
    try:
        return auto_class.from_pretrained(name, trust_remote_code=trust_remote_code, **options)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Each of transformers, the Hub client and safetensors raises its own kinds.
        raise UserError(
            f"could not load the model {name!r}: {first_line(error)}\n"
            "Give a Hugging Face id such as distilbert/distilgpt2, or a folder written by save_pretrained. "
            "For a node with no network, run `steerlet prepare` first."
        ) from error


def pretrained_weights(auto_class: Any, name: str, trust_remote_code: bool, dtype: torch.dtype) -> Any:
    """A model whose weights all come from `name`: transformers would fill a missing one at random."""
    model, report = pretrained(auto_class, name, trust_remote_code, dtype=dtype, output_loading_info=True)
    missing = sorted(key for key in report["missing_keys"] if "pooler" not in key)
    if missing:
        raise UserError(
            f"{name!r} has no weights for {missing[0]} ({len(missing)} tensors in all), "
            f"so it is not a whole {type(model).__name__}. Give a model of that kind."
        )
    return model


def portable_name(name: str | os.PathLike[str]) -> str:
    """A name that finds the same model from any working folder. A run's folder means the LM that it exported."""
    path = Path(name).expanduser()
    if (path / "export" / "config.json").exists() and not (path / "config.json").exists():
        path = path / "export"
    return str(path.resolve()) if str(name) and path.exists() else str(name)


def pick_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"the device {str(device)!r} cannot be used: {first_line(error)}. Try cpu or cuda.") from error


def weights_fingerprint(tensors: Iterable[Tensor]) -> str:
    """Names weights by a spread of values from each tensor, whatever their names, order and device.

    Values are rounded to bf16 first, so that a model has one fingerprint in fp32 and in bf16.
    """
    parts = []
    for tensor in tensors:
        flat = tensor.detach().flatten()
        spread = flat[:: (len(flat) // 1024) | 1].to("cpu", torch.bfloat16).contiguous()
        parts.append(hashlib.sha256(spread.view(torch.int16).numpy().tobytes()).hexdigest())
    return digest(sorted(parts))
