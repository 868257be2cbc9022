"""Where a model runs, and in which precision unless another is asked for."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from steerlet.errors import UserError, first_line
from steerlet.models.settings import Precision

#: As a device, it spreads an LM's layers over all GPUs. Smaller models take the first.
SPREAD = "auto"

Device = str | torch.device | None


def pick_device(device: Device) -> torch.device:
    """The device that a user named, once it is seen to work. By default, a CUDA GPU if there is one."""
    if device in (None, SPREAD):
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if str(device).startswith("mps"):
        raise UserError("Apple's MPS has no 64-bit floats, which sampling and metrics need. Use cpu.")
    try:
        return torch.empty(0, device=device).device  # It has an index, where `cuda` has none.
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"the device {str(device)!r} cannot be used: {first_line(error)}. Try cpu or cuda.") from error


def is_on_host(device: torch.device) -> bool:
    """Whether a device's values can be read without waiting for a queue of kernels."""
    return device.type == "cpu"


def has_bf16(device: torch.device) -> bool:
    """Whether a device is a GPU that computes in bf16, with no emulation."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)


def cpu_capabilities() -> Any:
    """The processor's name and instruction sets. An older torch tells none."""
    if not hasattr(torch.cpu, "get_capabilities"):
        return {}
    return torch.cpu.get_capabilities()


def multiplies_in_bf16(device: torch.device) -> bool:
    """Whether a device is a CPU with instructions for products in bf16."""
    capabilities = cpu_capabilities()
    return device.type == "cpu" and bool(capabilities.get("amx_bf16") or capabilities.get("avx512_bf16"))


def usual_precision(device: torch.device) -> Precision:
    """The precision in which an LM runs on a device by default."""
    return "bf16" if has_bf16(device) else "fp32"


def dtype_of(precision: Precision) -> torch.dtype:
    """The weights' dtype. int8 is rounded from fp32."""
    return torch.bfloat16 if precision == "bf16" else torch.float32


def selected(device: torch.device) -> AbstractContextManager[Any]:
    """Makes `device` this thread's current one. A new thread starts on card 0, whichever its rank has."""
    if device.type == "cpu":
        return nullcontext()
    return torch.get_device_module(device).device(device)


def is_spread(model: Any) -> bool:
    """Whether `device_map` moves tensors between the model's layers."""
    return hasattr(model, "_hf_hook")
