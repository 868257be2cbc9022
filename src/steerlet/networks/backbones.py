"""Where a transformer that is to be trained comes from, and how it is set up."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModel, PreTrainedModel

from steerlet.console import notice
from steerlet.errors import UserError, first_line
from steerlet.lm.frozen import FrozenLM, context_limit
from steerlet.lm.loading import Model, is_name, trainable_lm
from steerlet.lm.probe_texts import FITTING_TEXT, probe
from steerlet.models.adapters import base_of
from steerlet.models.names import portable_name, split_revision
from steerlet.models.pretrained import BUILDING, pretrained, pretrained_weights
from steerlet.models.quantised import dequantise, quantised_maps
from steerlet.models.wrappers import lm_class_for
from steerlet.tokenization.tokens import Tokens

_LEAST_SPREAD = 0.1  # Of the median feature's. A feature that is all but constant is not scaled up further.


class Backbone(NamedTuple):
    """A transformer without a task head, and its tokenizer."""

    model: Any
    tokens: Tokens


def _check_is_text_encoder(model: Any, name: str) -> None:
    if model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        raise UserError(f"{name!r} is not a text encoder. Give one such as distilbert/distilroberta-base.")


def _make_trainable(model: Any, name: str) -> None:
    if quantised_maps(model):
        notice(f"{name} is quantised, so a copy of it in fp32 is trained.")
        dequantise(model)


def pretrained_backbone(given: Model, trust_remote_code: bool, device: str) -> Backbone:
    """A model without its task head, in fp32 and in training mode, which `from_pretrained` does not promise."""
    if not is_name(given) or base_of(given):  # An adapter's weights are named for the whole model.
        lm = trainable_lm(given, device, trust_remote_code)
        _make_trainable(lm.model, lm.name)
        model = lm.model.base_model
        _check_is_text_encoder(model, lm.name)
        return Backbone(model.train().requires_grad_(True), lm.tokens)
    model = pretrained_weights(AutoModel, given, trust_remote_code, torch.float32, device)
    _make_trainable(model, given)
    _check_is_text_encoder(model, given)
    return Backbone(model.train(), Tokens.load(given, trust_remote_code))


def fresh_encoder(name: str, overrides: dict[str, Any], lm_tokens: Tokens, trust_remote_code: bool) -> Backbone:
    """An encoder with random weights, and its tokenizer. A config that comes with no tokenizer takes the LM's."""
    config = _changed_config(name, overrides, "encoder_config", trust_remote_code)
    path = Path(name)
    has_tokenizer = not path.exists() or any(path.glob("tokenizer*")) or any(path.glob("vocab*"))
    tokens = Tokens.load(name, trust_remote_code) if has_tokenizer else lm_tokens
    config.vocab_size = max(config.vocab_size, len(tokens.tokenizer))
    model = _built(AutoModel, config, name, trust_remote_code)
    _check_is_text_encoder(model, name)
    return Backbone(model.train(), tokens)


def fresh_lm(name: str, overrides: dict[str, Any], trust_remote_code: bool) -> FrozenLM:
    """A causal LM with random weights."""
    name = portable_name(name)
    config = _changed_config(name, overrides, "lm_config", trust_remote_code)
    model = _built(lm_class_for(config), config, name, trust_remote_code)
    repository, _ = split_revision(name)
    return FrozenLM(model, Tokens.load(name, trust_remote_code), repository)


def _changed_config(name: str, overrides: dict[str, Any], setting: str, trust_remote_code: bool) -> Any:
    """A model's config with `overrides` applied. `setting` is the flag that gave them."""
    config = pretrained(AutoConfig, name, trust_remote_code)
    for key, value in overrides.items():
        if not hasattr(config, key):
            raise UserError(f"model.{setting} sets {key!r}, which the config of {name!r} does not have.")
        setattr(config, key, value)
    return config


def _built(auto_class: Any, config: Any, name: str, trust_remote_code: bool) -> Any:
    """A model with random weights, in fp32."""
    try:
        with BUILDING:
            return auto_class.from_config(config, trust_remote_code=trust_remote_code, dtype=torch.float32)
    except ValueError as error:
        raise UserError(f"no model can be built from the config of {name!r}: {first_line(error)}") from error


def probe_states(backbone: Any, tokens: Tokens) -> torch.Tensor:
    """A backbone's last hidden states over a short English text, [tokens, width]. It is left in training mode."""
    ids = probe(FITTING_TEXT, tokens, context_limit(backbone.config))
    backbone.eval()
    with torch.no_grad():
        output = backbone(input_ids=torch.tensor([ids], device=backbone.device), use_cache=False)
    backbone.train()
    return output.last_hidden_state[0, 1:].float()  # The first position's state is unlike the others.


def _last_norm(backbone: Any) -> Any:
    """The backbone's final LayerNorm or RMSNorm, or None if it is of no known kind."""
    for name in ("ln_f", "norm", "final_layer_norm"):
        module = getattr(backbone, name, None)
        if isinstance(module, torch.nn.LayerNorm) or hasattr(module, "variance_epsilon"):
            return module
    return None


def standardise_states(backbone: Any, tokens: Tokens) -> None:
    """Change the last norm so that each feature of the top layer has unit spread, over a short English text.

    A few of a causal LM's features are hundreds of times the rest. A new head on them learns next to nothing in a
    short run. A model whose last norm is of no known kind is left as it is.
    """
    norm = _last_norm(backbone)
    if norm is None:
        return
    states = probe_states(backbone, tokens)
    mean = states.mean(0)  # [width]
    has_bias = getattr(norm, "bias", None) is not None
    if has_bias:  # Only a bias can take the mean away.
        states = states - mean
    spread = states.square().mean(0).sqrt()
    spread = spread.clamp(min=_LEAST_SPREAD * spread.median())
    with torch.no_grad():
        norm.weight /= spread
        if has_bias:
            norm.bias.sub_(mean).div_(spread)


def set_dropout(backbone: torch.nn.Module, rate: float) -> None:
    """Set every dropout rate. Models keep them in Dropout modules, or as plain numbers beside those."""
    if not 0 <= rate < 1:
        raise UserError(f"model.dropout is {rate}, but must be at least 0 and below 1.")
    for module in backbone.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = rate
        for name, value in vars(module).items():
            if "dropout" in name and isinstance(value, float):
                setattr(module, name, rate)


def enable_gradient_checkpointing(backbone: Any, name: str) -> None:
    """Turn gradient checkpointing on."""
    if not backbone.supports_gradient_checkpointing:
        raise UserError(f"{name} has no gradient checkpointing. Add --model.gradient_checkpointing false.")
    # The name differs between the supported versions of transformers.
    enable = getattr(backbone, "activation_checkpointing_enable", backbone.gradient_checkpointing_enable)
    enable()


def has_unused_weights(module: torch.nn.Module) -> bool:
    """Whether text leaves out some trained weights of a transformer, as it does a multimodal LM's vision tower."""
    if not isinstance(module, PreTrainedModel):
        return any(has_unused_weights(child) for child in module.children())
    weights = [parameter for parameter in module.parameters() if parameter.requires_grad]
    ids = torch.zeros(1, 2, dtype=torch.long, device=module.device)
    with torch.enable_grad():
        output = module(input_ids=ids)[0]
        gradients = torch.autograd.grad(output.sum(), weights, allow_unused=True)
    return any(gradient is None for gradient in gradients)
