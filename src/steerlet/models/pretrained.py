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
from steerlet.models.names import UNNAMED, split_revision
from steerlet.models.quantised import keep_layout
from steerlet.models.wrappers import lm_class_for, loses_its_wrapper, name_in

#: Hold it to build a model. transformers patches its classes meanwhile, and two threads leave the patches in place.
BUILDING = threading.RLock()


def _is_gated(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, GatedRepoError) or _is_gated(error.__cause__))


def pretrained(auto_class: Any, name: str, trust_remote_code: bool = False, **options: Any) -> Any:
    """`auto_class.from_pretrained`. Code that comes with a model runs only when asked for, and nothing prompts."""
    if name == UNNAMED:
        raise UserError(
            "this guide does not say where its LM is: that was a live model with no name, or a folder on the "
            "machine that trained it. Give it as --lm, or as lm=steerlet.load_lm(model, tokenizer=tokenizer)."
        )
    if name.startswith((".", os.sep, "~")) and not Path(name).exists():
        raise UserError(f"the model folder {name} does not exist. Give a folder or a Hugging Face id.")
    home, revision = split_revision(name)
    if revision and Path(home).exists():
        raise UserError(f"{home} is a folder, which has no revisions. Leave out @{revision}.")
    options.update({"revision": revision} if revision else {})
    try:
        with BUILDING:
            return auto_class.from_pretrained(home, trust_remote_code=trust_remote_code, **options)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Each of transformers, the Hub client and safetensors raises its own kinds.
        if _is_gated(error):
            raise UserError(
                f"the model {home!r} is gated. Accept its terms on its Hugging Face page, and then log in with "
                "`hf auth login`, or set HF_TOKEN."
            ) from error
        raise UserError(
            f"could not load the model {name!r}: {first_line(error)}\n"
            f"{'Check the revision: a branch, a tag or a whole commit hash. ' if revision else ''}"
            "Give a Hugging Face id such as distilbert/distilgpt2, or a folder written by save_pretrained. "
            "For a node with no network, run `steerlet prepare` first."
        ) from error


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
    base = base_of(name)
    config = pretrained(AutoConfig, base or name, trust_remote_code)
    if base and loses_its_wrapper(config) and _adapts_wrapper(name, config):
        return AutoModelForMultimodalLM
    return lm_class_for(config)


def _dequantising(name: str, trust_remote_code: bool) -> dict[str, Any]:
    """The options that unpack an MXFP4 model, such as gpt-oss, whose loader ignores `use_kernels`."""
    config = pretrained(AutoConfig, name, trust_remote_code)
    quantisation = getattr(config, "quantization_config", None) or {}
    if quantisation.get("quant_method") != "mxfp4":
        return {}
    return {"quantization_config": Mxfp4Config(dequantize=True)}


def pretrained_weights(
    auto_class: Any, name: str, trust_remote_code: bool, dtype: torch.dtype, device: Device = "cpu"
) -> Any:
    """A model whose weights all come from `name`: transformers would fill a missing one at random.

    Each tensor goes from the file to its device and dtype, with no whole copy on the host. Kernels from the Hub stay
    off: they need a network, and those for inference have no gradient.
    """
    if base_of(name):
        import_peft(f"the adapter {name}")
    placing = {"dtype": dtype, "device_map": SPREAD if device == SPREAD else {"": pick_device(device)}}
    source = moved_base(name) or name
    options = {**placing, **_dequantising(base_of(name) or name, trust_remote_code)}
    model, report = pretrained(
        auto_class, source, trust_remote_code, **options, use_kernels=False, output_loading_info=True
    )
    if source != name:  # transformers looks for the base only where it was.
        model.load_adapter(name)
    missing = sorted(key for key in report["missing_keys"] if "pooler" not in key)
    if missing:
        raise UserError(
            f"{name!r} has no weights for {missing[0]} ({len(missing)} tensors in all), "
            f"so it is not a whole {type(model).__name__}. Give a model of that kind."
        )
    keep_layout(model)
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
    """Names a tensor by a spread of its values, on whichever device it lies.

    Values are rounded to bf16 first, so that a model has one fingerprint in fp32 and in bf16.
    """
    flat = tensor.detach().flatten()
    spread = flat[:: (len(flat) // 1024) | 1].to("cpu", torch.bfloat16).contiguous()
    return hashlib.sha256(spread.view(torch.int16).numpy().tobytes()).hexdigest()


def weights_fingerprint(tensors: Iterable[Tensor]) -> str:
    """Names a set of tensors, whatever their names and order."""
    return digest(sorted(map(tensor_digest, tensors)))
