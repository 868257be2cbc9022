"""Where a transformer that is to be trained comes from, and how it is set up."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, PreTrainedModel

from steerlet.console import notice
from steerlet.errors import UserError, first_line
from steerlet.lm.frozen import FrozenLM, context_limit
from steerlet.lm.loading import is_name, trainable_lm
from steerlet.lm.probe_texts import FITTING_TEXT, probe
from steerlet.models.adapters import base_of
from steerlet.models.names import portable_name, split_revision
from steerlet.models.pretrained import BUILDING, pretrained, pretrained_weights
from steerlet.models.quantised import dequantise, quantised_maps
from steerlet.models.wrappers import lm_class_for
from steerlet.tokenization.tokens import Tokens


def _make_trainable(model: Any, name: str) -> None:
    if quantised_maps(model):
        notice(f"{name} is quantised, so a copy of it in fp32 is trained.")
        dequantise(model)


def pretrained_backbone(given: Any, trust_remote_code: bool, device: str) -> tuple[Any, Tokens]:
    """A model without its task head, in fp32 and in training mode, which `from_pretrained` does not promise."""
    if not is_name(given) or base_of(given):  # An adapter's weights are named for the whole model.
        whole = trainable_lm(given, device, trust_remote_code)
        _make_trainable(whole.model, whole.name)
        return _checked(whole.model.base_model, whole.name).train().requires_grad_(True), whole.tokens
    backbone = pretrained_weights(AutoModel, given, trust_remote_code, torch.float32, device)
    _make_trainable(backbone, given)
    return _checked(backbone, given).train(), Tokens.load(given, trust_remote_code)


def fresh_encoder(
    name: str, overrides: dict[str, Any], lm_tokens: Tokens, trust_remote_code: bool
) -> tuple[Any, Tokens]:
    """An encoder with random weights, and its tokenizer. A config that comes with no tokenizer takes the LM's."""
    config = _changed_config(name, overrides, "encoder_config", trust_remote_code)
    path = Path(name)
    has_tokenizer = not path.exists() or any(path.glob("tokenizer*")) or any(path.glob("vocab*"))
    tokens = Tokens.load(name, trust_remote_code) if has_tokenizer else lm_tokens
    config.vocab_size = max(config.vocab_size, len(tokens.tokenizer))
    return _checked(_built(AutoModel, config, name, trust_remote_code), name).train(), tokens


def fresh_lm(name: str, overrides: dict[str, Any], trust_remote_code: bool) -> FrozenLM:
    """A causal LM with random weights."""
    name = portable_name(name)
    config = _changed_config(name, overrides, "lm_config", trust_remote_code)
    model = _built(lm_class_for(config), config, name, trust_remote_code)
    return FrozenLM(model, Tokens.load(name, trust_remote_code), split_revision(name)[0])


def _changed_config(name: str, overrides: dict[str, Any], setting: str, trust_remote_code: bool) -> Any:
    config = pretrained(AutoConfig, name, trust_remote_code)
    for key, value in overrides.items():
        if not hasattr(config, key):
            raise UserError(f"model.{setting} sets {key!r}, which the config of {name!r} does not have.")
        setattr(config, key, value)
    return config


def _built(auto_class: Any, config: Any, name: str, trust_remote_code: bool) -> Any:
    try:
        with BUILDING:
            return auto_class.from_config(config, trust_remote_code=trust_remote_code, dtype=torch.float32)
    except ValueError as error:
        raise UserError(f"no model can be built from the config of {name!r}: {first_line(error)}") from error


def probe_states(backbone: Any, tokens: Tokens) -> torch.Tensor:
    """Its top layer over a short English text. It is left in training mode."""
    ids = torch.tensor([probe(FITTING_TEXT, tokens, context_limit(backbone.config))], device=backbone.device)
    with torch.no_grad():
        states = backbone.eval()(input_ids=ids, use_cache=False).last_hidden_state[0, 1:]
    backbone.train()
    return states.float()


def standardise_states(backbone: Any, tokens: Tokens) -> None:
    """Change the last norm so that each feature of the top layer has unit spread, over a short English text.

    A few of a causal LM's features are hundreds of times the rest. A new head on them learns next to nothing in a
    short run. A model whose last norm is of no known kind is left as it is.
    """
    named = (getattr(backbone, name, None) for name in ("ln_f", "norm", "final_layer_norm"))
    norm: Any = next(
        (one for one in named if isinstance(one, torch.nn.LayerNorm) or hasattr(one, "variance_epsilon")), None
    )
    if norm is None:
        return
    states = probe_states(backbone, tokens)
    with torch.no_grad():
        has_bias = getattr(norm, "bias", None) is not None
        spread = (states - has_bias * states.mean(0)).square().mean(0).sqrt()
        spread = spread.clamp(min=0.1 * spread.median())
        norm.weight /= spread
        if has_bias:
            norm.bias.sub_(states.mean(0)).div_(spread)


def set_dropout(backbone: torch.nn.Module, rate: float) -> None:
    """Models keep their rates in Dropout modules, or as plain numbers beside them."""
    if not 0 <= rate < 1:
        raise UserError(f"model.dropout is {rate}, but must be at least 0 and below 1.")
    for module in backbone.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = rate
        for name, value in vars(module).items():
            if "dropout" in name and isinstance(value, float):
                setattr(module, name, rate)


def save_activations(backbone: Any, name: str) -> None:
    if not backbone.supports_gradient_checkpointing:
        raise UserError(f"{name} has no gradient checkpointing. Add --model.gradient_checkpointing false.")
    # The name differs between the supported versions of transformers.
    getattr(backbone, "activation_checkpointing_enable", backbone.gradient_checkpointing_enable)()


def has_unused_weights(module: torch.nn.Module) -> bool:
    """Whether text leaves out some trained weights of a transformer, as it does a multimodal LM's vision tower."""
    if not isinstance(module, PreTrainedModel):
        return any(map(has_unused_weights, module.children()))
    weights = [parameter for parameter in module.parameters() if parameter.requires_grad]
    with torch.enable_grad():
        output = module(input_ids=torch.zeros(1, 2, dtype=torch.long, device=module.device))[0]
        return any(found is None for found in torch.autograd.grad(output.sum(), weights, allow_unused=True))


def _checked(backbone: Any, name: str) -> Any:
    if backbone.config.is_encoder_decoder or backbone.main_input_name != "input_ids":
        raise UserError(f"{name!r} is not a text encoder. Give one such as distilbert/distilroberta-base.")
    return backbone
