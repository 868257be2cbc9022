"""Loading from the Hugging Face Hub or a folder, with errors that say what to fix."""

import hashlib
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import align_module_device
from huggingface_hub.errors import GatedRepoError
from torch import Tensor
from transformers import AutoConfig, AutoModelForMultimodalLM, Mxfp4Config

from steerlet.errors import UserError, first_line
from steerlet.keys import digest
from steerlet.models.adapters import base_of, import_peft, moved_base
from steerlet.models.devices import SPREAD, Device, pick_device
from steerlet.models.names import UNNAMED, fetch_adapter_config, split_revision
from steerlet.models.quantised import cast_other_weights, keep_layout, quantised_maps
from steerlet.models.wrappers import lm_class_for, loses_its_wrapper, name_in

#: Hold it to build a model. transformers patches its classes meanwhile, and two threads leave the patches in place.
BUILDING = threading.RLock()
_VALUES_IN_A_DIGEST = 1024  # About this many of a tensor's values are hashed.


def _is_gated(error: BaseException | None) -> bool:
    """Whether the Hub's refusal of a gated model is among an error's causes."""
    while error is not None:
        if isinstance(error, GatedRepoError):
            return True
        error = error.__cause__
    return False


def _check_name(name: str) -> None:
    if name == UNNAMED:
        raise UserError(
            "this guide does not say where its LM is: that was a live model with no name, or a folder on the "
            "machine that trained it. Give it as --lm, or as lm=steerlet.load_lm(model, tokenizer=tokenizer)."
        )
    if name.startswith((".", os.sep, "~")) and not Path(name).exists():
        raise UserError(f"the model folder {name} does not exist. Give a folder or a Hugging Face id.")
    repository, revision = split_revision(name)
    if revision and Path(repository).exists():
        raise UserError(f"{repository} is a folder, which has no revisions. Leave out @{revision}.")


def _loading_error(name: str, error: Exception) -> UserError:
    repository, revision = split_revision(name)
    if _is_gated(error):
        return UserError(
            f"the model {repository!r} is gated. Accept its terms on its Hugging Face page, and then log in with "
            "`hf auth login`, or set HF_TOKEN."
        )
    about_revision = "Check the revision: a branch, a tag or a whole commit hash. " if revision else ""
    return UserError(
        f"could not load the model {name!r}: {first_line(error)}\n{about_revision}"
        "Give a Hugging Face id such as distilbert/distilgpt2, or a folder written by save_pretrained. "
        "For a node with no network, run `steerlet prepare` first."
    )


def pretrained(auto_class: Any, name: str, trust_remote_code: bool = False, **options: Any) -> Any:
    """`auto_class.from_pretrained`. Code that comes with a model runs only when asked for, and nothing prompts."""
    _check_name(name)
    repository, revision = split_revision(name)
    if revision:
        options["revision"] = revision
    try:
        with BUILDING:
            return auto_class.from_pretrained(repository, trust_remote_code=trust_remote_code, **options)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Each of transformers, the Hub client and safetensors raises its own kinds.
        raise _loading_error(name, error) from error


def empty_wrapper(config: Any) -> Any:
    """The multimodal model of a config, with its modules and no weights."""
    with BUILDING, torch.device("meta"):
        return AutoModelForMultimodalLM.from_config(config)


def _adapts_wrapper(adapter: str, base_config: Any) -> bool:
    """Whether an adapter names its modules as the wrapper does, and not as the text model alone."""
    wrapper = empty_wrapper(base_config)
    decoder_name = name_in(wrapper, wrapper.get_decoder())
    repository, revision = split_revision(adapter)
    peft = import_peft(f"the adapter {adapter}")
    weights = peft.load_peft_weights(repository, device="cpu", revision=revision)
    return any(f".{decoder_name}." in key for key in weights)


def lm_class(name: str, trust_remote_code: bool) -> Any:
    """The auto class that loads `name` as an LM. An adapter gets the class that it was made for."""
    fetch_adapter_config(name)
    base = base_of(name)
    config = pretrained(AutoConfig, base or name, trust_remote_code)
    if base and loses_its_wrapper(config) and _adapts_wrapper(name, config):
        return AutoModelForMultimodalLM
    return lm_class_for(config)


def _is_in_mxfp4(name: str, trust_remote_code: bool) -> bool:
    config = pretrained(AutoConfig, name, trust_remote_code)
    quantisation = getattr(config, "quantization_config", None) or {}
    return quantisation.get("quant_method") == "mxfp4"


def pretrained_weights(
    auto_class: Any, name: str, trust_remote_code: bool, dtype: torch.dtype, device: Device = "cpu"
) -> Any:
    """A model whose weights all come from `name`: transformers would fill a missing one at random.

    Each tensor goes from the file to its device and dtype, with no whole copy on the host. Kernels from the Hub stay
    off: they need a network, and those for inference have no gradient.
    """
    base = base_of(name)
    if base:
        import_peft(f"the adapter {name}")
    options: dict[str, Any] = {"dtype": dtype, "use_kernels": False, "output_loading_info": True}
    options["device_map"] = SPREAD if device == SPREAD else {"": pick_device(device)}
    if _is_in_mxfp4(base or name, trust_remote_code):  # As gpt-oss is. Its loader ignores `use_kernels`.
        options["quantization_config"] = Mxfp4Config(dequantize=True)

    moved = moved_base(name)
    if moved:  # transformers looks for an adapter's base only where it was.
        model, report = pretrained(auto_class, moved, trust_remote_code, **options)
        model.load_adapter(name)
    else:
        model, report = pretrained(auto_class, name, trust_remote_code, **options)

    missing = sorted(key for key in report["missing_keys"] if "pooler" not in key)  # A masked LM has no pooler.
    if missing:
        raise UserError(
            f"{name!r} has no weights for {missing[0]} ({len(missing)} tensors in all), "
            f"so it is not a whole {type(model).__name__}. Give a model of that kind."
        )
    if quantised_maps(model):
        keep_layout(model)
        cast_other_weights(model, model.config.dtype)  # That is `dtype`, or for "auto" the checkpoint's.
    return model


@contextmanager
def weight_in_memory(model: torch.nn.Module, name: str) -> Iterator[Tensor]:
    """A parameter's values. One that `device_map` offloaded is fetched for the moment."""
    parameter = model.get_parameter(name)
    if not parameter.is_meta:
        yield parameter
        return
    with align_module_device(model.get_submodule(name.rpartition(".")[0]), "cpu"):
        yield model.get_parameter(name)


def weights_of(model: torch.nn.Module) -> Iterator[Tensor]:
    """Each parameter's values, offloaded ones too."""
    for name in dict(model.named_parameters()):
        with weight_in_memory(model, name) as weight:
            yield weight


def tensor_digest(tensor: Tensor) -> str:
    """A hash of evenly spaced values of a tensor, on whichever device it lies.

    Values are rounded to bf16 first, so that a model has one fingerprint in fp32 and in bf16.
    """
    flat = tensor.detach().flatten()
    stride = (len(flat) // _VALUES_IN_A_DIGEST) | 1  # It is odd, so that it does not keep to a few columns.
    values = flat[::stride].to("cpu", torch.bfloat16).contiguous()
    return hashlib.sha256(values.view(torch.int16).numpy().tobytes()).hexdigest()


def weights_fingerprint(tensors: Iterable[Tensor]) -> str:
    """A digest of a set of tensors, whatever their names and order."""
    return digest(sorted(map(tensor_digest, tensors)))
