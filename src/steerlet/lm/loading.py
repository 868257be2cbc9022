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

_shared: ContextVar[dict[tuple[Any, ...], FrozenLM] | None] = ContextVar("shared", default=None)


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
    if any(kind.endswith("ForMaskedLM") for kind in config.architectures or []):
        raise UserError(f"{name!r} is a masked LM, which cannot write text. Give a causal LM, such as {DEFAULT_LM}.")


def _why_no_lm(name: str) -> str | None:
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
    try:
        model = pretrained_weights(lm_class(name, trust_remote_code), name, trust_remote_code, dtype, device)
    except UserError as error:
        if (cause := _why_no_lm(name)) is None:
            raise
        raise UserError(cause) from error
    check_is_causal(model.config, name)
    return model


def _wraps_layers(model: Any) -> bool:
    if not hasattr(model, "get_base_model"):
        return False
    if model.active_peft_config.is_prompt_learning:
        raise UserError("an adapter that learns a prompt cannot be the LM. Give one that adapts layers, as LoRA does.")
    return True


def _borrowed(model: Any, tokenizer: Any) -> FrozenLM:
    """Freezing it leaves the caller's model as it was."""
    if tokenizer is None:
        raise UserError("a model that is already loaded needs its tokenizer: load_lm(model, tokenizer=tokenizer).")
    # A PEFT model only hands on its arguments, and the model inside holds the adapter.
    twin = sharing_weights(model.get_base_model() if _wraps_layers(model) else model)
    if getattr(twin, "use_kernels", False):
        twin.use_kernels = False
    keep_layout(twin)
    return FrozenLM(twin, Tokens(copy.deepcopy(tokenizer)), model.name_or_path or UNNAMED)


def _as_it_was_trained(lm: FrozenLM, name: str) -> None:
    """An LM that was trained here knows whether it learned from chats, and an adapter knows its base."""
    base = base_of(name)
    if base and not Path(name).exists():
        repository, revision = split_revision(name)
        with suppress(EntryNotFoundError):  # transformers fetches only its own files.
            hf_hub_download(repository, MANIFEST, revision=revision)
    manifest = exported_manifest(name)
    spec = manifest.get(manifest.get("kind", ""), {})
    lm.learned_from_chats = bool(spec.get("chat"))
    if base and "fingerprint" in spec:
        base_fingerprint = lm_fingerprint(lm.model, lm.tokens, with_adapter=False)
        if part := difference(spec["fingerprint"], base_fingerprint):
            raise UserError(
                f"the adapter {name} was trained on {base}, which now holds another model: it differs in its {part}. "
                "Put the first one back, or train the adapter again."
            )


def _named(name: str, device: Device, precision: Precision, trust_remote_code: bool) -> FrozenLM:
    model = _causal_model(name, trust_remote_code, dtype_of(precision), device)
    lm = FrozenLM(model, Tokens.load(name, trust_remote_code), split_revision(name)[0])
    _as_it_was_trained(lm, name)
    lm.reload = partial(_causal_model, name, trust_remote_code, torch.float32, device)
    if precision == "bf16" != usual_precision(pick_device(device)):
        is_stored_so = pretrained(AutoConfig, base_of(name) or name, trust_remote_code).dtype == torch.bfloat16
        can_be_upcast = is_stored_so and not quantised_maps(model)
        tell_kl(None if can_be_upcast else lm.reload().eval(), lm)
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
    name, target, shared = portable_name(name), pick_device(device), _shared.get()
    precision, shared = precision or usual_precision(target), {} if shared is None else shared

    def key() -> tuple[Any, ...]:
        return (commit_of(name) or name, target, precision)

    lm = shared.get(key()) or _named(name, device, precision, trust_remote_code)
    shared[key()] = lm  # Only now may its commit be known.
    return lm


def _live(model: Any) -> FrozenLM:
    """A twin around the same weights. A bare model takes the tokenizer that is saved under its name."""
    if isinstance(model, FrozenLM):
        return FrozenLM(sharing_weights(model.model), model.tokens, model.name)
    model, tokenizer = model if isinstance(model, tuple) else (model, None)
    return _borrowed(model, tokenizer or (Tokens.load(model.name_or_path).tokenizer if model.name_or_path else None))


def is_name(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


def name_of_model(model: Any) -> str:
    model = model[0] if isinstance(model, tuple) else model
    return str(getattr(model, "name_or_path", None) or getattr(model, "name", None) or type(model).__name__)


def frozen_lm(model: Model, device: Device, trust_remote_code: bool) -> FrozenLM:
    """For a module to hold. Moving it leaves a live model as and where it is."""
    if is_name(model):
        return load_lm(model, device=device, trust_remote_code=trust_remote_code)
    return _live(model)


def trainable_lm(model: Model, device: Device, trust_remote_code: bool, precision: Precision = "fp32") -> FrozenLM:
    """A copy of its own, for a module to thaw. It has the fingerprint that `load_lm` gives."""
    if is_name(model):
        lm = _named(portable_name(model), device, precision, trust_remote_code)
    else:
        lm = _live(model)
        own = copy.deepcopy(sharing_weights(lm.model, torch.float32)).to(device)
        lm = FrozenLM(own, Tokens(copy.deepcopy(lm.tokens.tokenizer)), lm.name)
    merged(lm.model)
    return lm


def mapped_lm(model: Model, trust_remote_code: bool) -> FrozenLM:
    """For an LM that a server runs. Its weights stay mapped from their files, as they are stored, on no device."""
    if not is_name(model):
        return _live(model)
    name = portable_name(model)
    stored: Any = "auto"
    model = _causal_model(name, trust_remote_code, stored, "cpu")
    lm = FrozenLM(model, Tokens.load(name, trust_remote_code), split_revision(name)[0])
    _as_it_was_trained(lm, name)
    return lm
