"""Where a new energy network's transformer comes from."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

from steerlet.errors import UserError, first_line
from steerlet.lm.loading import pretrained, pretrained_weights
from steerlet.lm.tokens import Tokens


def pretrained_backbone(name: str, trust_remote_code: bool) -> Any:
    """A model without its task head, in fp32 and in training mode: `from_pretrained` promises neither."""
    return _checked(pretrained_weights(AutoModel, name, trust_remote_code, torch.float32), name).train()


def fresh_encoder(
    name: str, overrides: dict[str, Any], lm_tokens: Tokens, trust_remote_code: bool
) -> tuple[Any, Tokens]:
    """An encoder with random weights, and its tokenizer. A config that comes with no tokenizer takes the LM's."""
    config = pretrained(AutoConfig, name, trust_remote_code)
    for key, value in overrides.items():
        if not hasattr(config, key):
            raise UserError(f"model.encoder_config sets {key!r}, which the config of {name!r} does not have.")
        setattr(config, key, value)
    path = Path(name)
    has_tokenizer = not path.exists() or any(path.glob("tokenizer*")) or any(path.glob("vocab*"))
    tokens = Tokens.load(name, trust_remote_code) if has_tokenizer else lm_tokens
    config.vocab_size = max(config.vocab_size, len(tokens.tokenizer))
    try:
        encoder = AutoModel.from_config(config, trust_remote_code=trust_remote_code, dtype=torch.float32)
    except ValueError as error:
        raise UserError(f"no encoder can be built from the config of {name!r}: {first_line(error)}") from error
    return _checked(encoder, name).train(), tokens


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


def _checked(backbone: Any, name: str) -> Any:
    if backbone.config.is_encoder_decoder or backbone.main_input_name != "input_ids":
        raise UserError(f"{name!r} is not a text encoder. Give one such as distilbert/distilroberta-base.")
    return backbone
