"""An LM's fingerprint: what makes it the model that a guide was trained on, part by part."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from steerlet.keys import digest
from steerlet.models.pretrained import tensor_digest, weights_of
from steerlet.tokenization.tokens import Tokens

#: A digest of each part, by the part's name. Each setting of the config is a part.
Fingerprint = dict[str, str]

_TEMPLATE = "chat template"
# Settings that say how a model is stored, trained or called. They leave a text's logits as they are.
_NEUTRAL_SETTINGS = {
    *("architectures", "auto_map", "dtype", "torch_dtype", "transformers_version", "transformers_weights"),
    *("model_type", "quantization_config", "tie_word_embeddings", "use_cache", "cache_implementation", "return_dict"),
    *("id2label", "label2id", "problem_type", "task_specific_params", "initializer_range", "pretraining_tp"),
    *("max_position_embeddings", "chunk_size_feed_forward", "router_aux_loss_coef", "gradient_checkpointing"),
}
_NEUTRAL_PREFIXES = ("_", "output_", "summary_")
_NEUTRAL_SUFFIXES = ("_token_id", "dropout", "pdrop")


def _settings(config: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Those that bear on the logits, with nested ones under dotted names."""
    for name, value in config.items():
        name = str(name)
        if name in _NEUTRAL_SETTINGS or name.startswith(_NEUTRAL_PREFIXES) or name.endswith(_NEUTRAL_SUFFIXES):
            continue
        if isinstance(value, Mapping):
            yield from _settings(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def model_fingerprint(model: Any, with_adapter: bool = True) -> Fingerprint:
    """The parts that need no tokenizer. Without `with_adapter`, it is that of the model beneath a LoRA."""
    digests = []
    placed_digests = []
    names = [name for name, _ in model.named_parameters()]
    for name, tensor in zip(names, weights_of(model), strict=True):
        if ".lora_" in name and not with_adapter:
            continue
        digests.append(tensor_digest(tensor))
        # Only the numbers in a name count, since wrappers and versions of transformers change its words.
        layer_numbers = [part for part in name.split(".") if part.isdigit()]
        placed_digests.append([layer_numbers, digests[-1]])
    fingerprint = {"weights": digest(sorted(digests)), "order of layers": digest(sorted(placed_digests))}

    config_json = model.config.get_text_config().to_json_string(use_diff=False)
    config = json.loads(config_json, parse_int=float)  # A file may spell 10000.0 as 10000.
    for name, value in _settings(config, "config."):
        fingerprint[name] = digest(value)
    return fingerprint


def lm_fingerprint(model: Any, tokens: Tokens, with_adapter: bool = True) -> Fingerprint:
    fingerprint = model_fingerprint(model, with_adapter)
    fingerprint["tokenizer"] = tokens.fingerprint
    if tokens.tokenizer.chat_template:
        fingerprint[_TEMPLATE] = digest(tokens.tokenizer.chat_template)
    return fingerprint


def difference(trained_on: Fingerprint, given: Fingerprint) -> str | None:
    """The first part in which an LM differs from the one that a guide was trained on, or None if it is that LM.

    A part that only one of them names does not count. A version of transformers may add a setting, a base model may
    be given a template later, and a stored guide may name only the weights and the tokenizer.
    """
    for part, value in trained_on.items():
        if given.get(part, value) != value:
            return part
    has_lost_its_template = _TEMPLATE in trained_on and "tokenizer" in given and _TEMPLATE not in given
    return _TEMPLATE if has_lost_its_template else None
