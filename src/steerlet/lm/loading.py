"""`load_lm`: from a name or a live model to a frozen LM, held once, in the precision and on the device of its use."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from transformers import AutoConfig

from steerlet.errors import UserError
from steerlet.lm.frozen import FrozenLM, sharing_weights
from steerlet.lm.identity import difference, lm_fingerprint
from steerlet.lm.variants import in_precision, tell_kl
from steerlet.models.adapters import base_of, merged
from steerlet.models.devices import Device, dtype_of, pick_device, usual_precision
from steerlet.models.names import UNNAMED, commit_of, exported_manifest, local_file, portable_name, split_revision
from steerlet.models.pretrained import lm_class, pretrained, pretrained_weights
from steerlet.models.quantised import keep_layout, quantised_maps
from steerlet.models.settings import DEFAULT_LM, Precision
from steerlet.models.wrappers import continues_text
from steerlet.storage import MANIFEST, is_export
from steerlet.tokenization.tokens import Tokens

if TYPE_CHECKING:
    #: A name; a live `transformers` model, perhaps as (model, tokenizer); or what `load_lm` gave.
    Model = Any
else:
    Model = str  # What the command line takes

#: Within `sharing_lms`, the LMs that have been loaded, by their commit or name, device and precision
_shared: ContextVar[dict[tuple[str, torch.device, str], FrozenLM] | None] = ContextVar("shared", default=None)
_AS_STORED: Any = "auto"  # As a dtype


@contextmanager
def sharing_lms() -> Iterator[None]:
    """Meanwhile, guides and judges that name the same LM get one copy of it."""
    outer = _shared.get()
    token = _shared.set({} if outer is None else outer)
    try:
        yield
    finally:
        _shared.reset(token)


def check_is_causal(config: Any, name: str) -> None:
    """Refuse a masked LM, which `AutoModelForCausalLM` would load."""
    if any(kind.endswith("ForMaskedLM") for kind in config.architectures or []):
        raise UserError(f"{name!r} is a masked LM, which cannot write text. Give a causal LM, such as {DEFAULT_LM}.")


def _why_no_lm(name: str) -> str | None:
    """Why `name` cannot be an LM, where its files tell."""
    if not local_file(name, "config.json"):
        if is_export(name):
            return f"{name} holds a guide, not an LM. Give it with --guide."
        if Path(name).exists() and not base_of(name):
            return f"{name} is no LM: it has no config.json. Give a folder that save_pretrained wrote, or a Hub id."
        return None
    with suppress(UserError):
        config = pretrained(AutoConfig, name)
        if not continues_text(config):
            return f"{name} is a {config.model_type} model, which cannot continue text. Give a causal LM."
    return None


def _causal_model(name: str, trust_remote_code: bool, dtype: torch.dtype, device: Device) -> Any:
    """The `transformers` model of that name, which can continue a text."""
    try:
        model = pretrained_weights(lm_class(name, trust_remote_code), name, trust_remote_code, dtype, device)
    except UserError as error:
        cause = _why_no_lm(name)
        if cause is None:
            raise
        raise UserError(cause) from error
    check_is_causal(model.config, name)
    return model


def _without_peft_model(model: Any) -> Any:
    """The model within a `PeftModel`, which only hands on its arguments. The layers inside hold the adapter."""
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise UserError("an adapter that learns a prompt cannot be the LM. Give one that adapts layers, as LoRA does.")
    return model.get_base_model()


def _borrowed(model: Any, tokenizer: Any) -> FrozenLM:
    """A frozen LM around a live model's weights. The caller's model stays as it was."""
    if tokenizer is None:
        raise UserError("a model that is already loaded needs its tokenizer: load_lm(model, tokenizer=tokenizer).")
    twin = sharing_weights(_without_peft_model(model))
    if getattr(twin, "use_kernels", False):
        twin.use_kernels = False
    keep_layout(twin)
    return FrozenLM(twin, Tokens(copy.deepcopy(tokenizer)), model.name_or_path or UNNAMED)


def _apply_manifest(lm: FrozenLM, name: str) -> None:
    """If the LM was trained here, note whether it learned from chats, and check that an adapter has its base."""
    base = base_of(name)
    if base and not Path(name).exists():
        repository, revision = split_revision(name)
        with suppress(EntryNotFoundError):  # transformers fetches only its own files.
            hf_hub_download(repository, MANIFEST, revision=revision)
    manifest = exported_manifest(name)
    spec = manifest.get(manifest.get("kind", ""), {})
    lm.learned_from_chats = bool(spec.get("chat"))
    if not base or "fingerprint" not in spec:
        return
    part = difference(spec["fingerprint"], lm_fingerprint(lm.model, lm.tokens, with_adapter=False))
    if part:
        raise UserError(
            f"the adapter {name} was trained on {base}, which now holds another model: it differs in its {part}. "
            "Put the first one back, or train the adapter again."
        )


def _loaded(name: str, trust_remote_code: bool, dtype: torch.dtype, device: Device) -> FrozenLM:
    """The LM of that name, with its tokenizer."""
    model = _causal_model(name, trust_remote_code, dtype, device)
    repository, _ = split_revision(name)
    lm = FrozenLM(model, Tokens.load(name, trust_remote_code), repository)
    _apply_manifest(lm, name)
    return lm


def _loaded_in(precision: Precision, name: str, device: Device, trust_remote_code: bool) -> FrozenLM:
    """The LM of that name in a precision. One that is lower than is usual on the device tells its KL from fp32."""
    lm = _loaded(name, trust_remote_code, dtype_of(precision), device)
    lm.reload = partial(_causal_model, name, trust_remote_code, torch.float32, device)
    if precision == "bf16" and usual_precision(pick_device(device)) != "bf16":
        stored_dtype = pretrained(AutoConfig, base_of(name) or name, trust_remote_code).dtype
        if stored_dtype == torch.bfloat16 and not quantised_maps(lm.model):
            tell_kl(None, lm)  # Loading lost nothing, so its own weights are upcast.
        else:
            tell_kl(lm.reload().eval(), lm)
    if precision == "int8":
        lm = in_precision(lm, precision)
        lm.origin = None  # So its fp32 weights are freed.
    return lm


@torch.inference_mode(False)
def load_lm(
    name: str | os.PathLike[str] | torch.nn.Module = DEFAULT_LM,
    *,
    tokenizer: Any = None,
    device: Device = None,
    precision: Precision | None = None,
    trust_remote_code: bool = False,
) -> FrozenLM:
    """Load a causal LM once, to pass as `lm` to many calls.

    Args:
        name: A Hugging Face id, perhaps as ID@REVISION, or a folder. Either may hold a PEFT adapter. Or a model that
            you have loaded, which stays as and where it is. Call this again after changing its weights.
        tokenizer: That model's tokenizer.
        device: Where it runs. By default, a CUDA GPU if there is one. `auto` spreads it over all of them.
        precision: fp32, bf16 or int8. By default fp32 on a CPU, and bf16 on a GPU that has it.
        trust_remote_code: Let code that comes with the model run.
    """
    if precision not in (*get_args(Precision), None):
        raise UserError(f"precision is {precision!r}, but must be {' or '.join(get_args(Precision))}.")
    if isinstance(name, torch.nn.Module):
        return in_precision(_borrowed(name, tokenizer), precision)
    name = portable_name(name)
    target = pick_device(device)
    if precision is None:
        precision = usual_precision(target)

    shared = _shared.get()
    if shared is None:
        return _loaded_in(precision, name, device, trust_remote_code)
    lm = shared.get((commit_of(name) or name, target, precision))
    if lm is None:
        lm = _loaded_in(precision, name, device, trust_remote_code)
        shared[commit_of(name) or name, target, precision] = lm  # Only now may its commit be known.
    return lm


def _live(model: Model) -> FrozenLM:
    """A frozen twin of a loaded model, around its weights. A bare model takes the tokenizer saved under its name."""
    if isinstance(model, FrozenLM):
        return FrozenLM(sharing_weights(model.model), model.tokens, model.name)
    tokenizer = None
    if isinstance(model, tuple):
        model, tokenizer = model
    if tokenizer is None and model.name_or_path:
        tokenizer = Tokens.load(model.name_or_path).tokenizer
    return _borrowed(model, tokenizer)


def is_name(model: Model) -> bool:
    """Whether a model is given by its name or folder, and is not loaded."""
    return isinstance(model, str | os.PathLike)


def name_of_model(model: Model) -> str:
    """What to call a loaded model in settings and messages."""
    if isinstance(model, tuple):
        model = model[0]
    for attribute in ("name_or_path", "name"):
        name = getattr(model, attribute, None)
        if name:
            return str(name)
    return type(model).__name__


def frozen_lm(model: Model, device: Device, trust_remote_code: bool) -> FrozenLM:
    """A frozen LM for a LightningModule to hold. Moving it leaves a live model as and where it is."""
    if is_name(model):
        return load_lm(model, device=device, trust_remote_code=trust_remote_code)
    return _live(model)


def trainable_lm(model: Model, device: Device, trust_remote_code: bool, precision: Precision = "fp32") -> FrozenLM:
    """An LM with weights of its own, for a LightningModule to unfreeze. It has the fingerprint that `load_lm` gives."""
    if is_name(model):
        lm = _loaded_in(precision, portable_name(model), device, trust_remote_code)
    else:
        twin = _live(model)
        copied = copy.deepcopy(twin.model)
        if quantised_maps(copied):  # transformers refuses to cast it, though only its codes must stay as they are.
            copied = sharing_weights(copied, torch.float32).to(device)
        else:
            copied = copied.to(device, torch.float32)
        lm = FrozenLM(copied, Tokens(copy.deepcopy(twin.tokens.tokenizer)), twin.name)
    merged(lm.model)
    return lm


def mapped_lm(model: Model, trust_remote_code: bool) -> FrozenLM:
    """An LM that a server runs in our place. Its weights stay mapped from their files, as they are stored."""
    if is_name(model):
        return _loaded(portable_name(model), trust_remote_code, _AS_STORED, "cpu")
    return _live(model)
