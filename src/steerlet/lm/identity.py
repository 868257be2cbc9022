"""An LM's fingerprint: what makes it the model that a guide was trained on, part by part.

fp32 and bf16 give the same fingerprint, and a digest of the weights tells two such LMs apart. Any other precision
changes that digest, so there a sample of the weights decides.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from steerlet.keys import digest
from steerlet.lm.weight_sample import Intervals, sample_weights
from steerlet.models.pretrained import tensor_digest, weight_in_memory
from steerlet.models.quantised import quantisation_of
from steerlet.models.wrappers import loses_its_wrapper, tower_modules
from steerlet.tokenization.tokens import Tokens

#: A digest of each part, by the part's name. Each setting of the config is a part, and so is the sample of weights.
Fingerprint = dict[str, str]

_TEMPLATE = "chat template"
_WEIGHTS = "weights"
_ORDER = "order of layers"
_SAMPLE = "sampled weights"
_PRECISION = "precision"  # An LM in fp32 or bf16 has no such part.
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
    """A config's settings that bear on the logits, with nested ones under dotted names."""
    for name, value in config.items():
        name = str(name)
        if name in _NEUTRAL_SETTINGS or name.startswith(_NEUTRAL_PREFIXES) or name.endswith(_NEUTRAL_SUFFIXES):
            continue
        if isinstance(value, Mapping):
            yield from _settings(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _without_tower(model: Any, names: list[str]) -> list[str]:
    tower = tower_modules(model)
    return [name for name in names if model.get_submodule(name.rpartition(".")[0]) not in tower]


def _weight_digests(model: Any, names: list[str]) -> Fingerprint:
    """A digest of the named parameters, and one of which layer holds each."""
    digests = []
    placed_digests = []
    for name in names:
        with weight_in_memory(model, name) as weight:
            digests.append(tensor_digest(weight))
        # Only the numbers in a name count, since wrappers and versions of transformers change its words.
        layer_numbers = [part for part in name.split(".") if part.isdigit()]
        placed_digests.append([layer_numbers, digests[-1]])
    return {_WEIGHTS: digest(sorted(digests)), _ORDER: digest(sorted(placed_digests))}


def model_fingerprint(model: Any, with_adapter: bool = True) -> Fingerprint:
    """The parts of a fingerprint that need no tokenizer. Without `with_adapter`, it is of the model beneath a LoRA."""
    names = [name for name, _ in model.named_parameters() if with_adapter or ".lora_" not in name]
    text_names = _without_tower(model, names)
    # A tower counts only in a family that is never loaded without it. Stored guides name Gemma 3 with its tower.
    fingerprint = _weight_digests(model, text_names if loses_its_wrapper(model.config) else names)
    fingerprint[_SAMPLE] = sample_weights(model, text_names).as_text()
    quantisation = quantisation_of(model)
    if quantisation:
        fingerprint[_PRECISION] = quantisation
    elif model.dtype == torch.float16:
        fingerprint[_PRECISION] = "fp16"

    config_json = model.config.get_text_config().to_json_string(use_diff=False)
    config = json.loads(config_json, parse_int=float)  # A file may spell 10000.0 as 10000.
    for name, value in _settings(config, "config."):
        fingerprint[name] = digest(value)
    return fingerprint


def lm_fingerprint(model: Any, tokens: Tokens, with_adapter: bool = True) -> Fingerprint:
    """The fingerprint of a model, its tokenizer and its chat template."""
    fingerprint = model_fingerprint(model, with_adapter)
    fingerprint["tokenizer"] = tokens.fingerprint
    if tokens.tokenizer.chat_template:
        fingerprint[_TEMPLATE] = digest(tokens.tokenizer.chat_template)
    return fingerprint


def digests_in(fingerprint: Fingerprint) -> Fingerprint:
    """A fingerprint without the parts that only serve to match it in another precision."""
    return {part: value for part, value in fingerprint.items() if part not in (_SAMPLE, _PRECISION)}


def _weight_difference(trained_on: Fingerprint, given: Fingerprint) -> str | None:
    """How the weights of two LMs differ by more than their precision, or None if they do not."""
    if trained_on.get(_WEIGHTS, given[_WEIGHTS]) == given[_WEIGHTS]:
        is_reordered = _ORDER in trained_on and _ORDER in given and trained_on[_ORDER] != given[_ORDER]
        return _ORDER if is_reordered else None
    if _PRECISION not in trained_on and _PRECISION not in given:
        return _WEIGHTS
    if _SAMPLE not in trained_on or _SAMPLE not in given:
        return "weights or their precision, which a guide of an earlier release cannot tell apart"

    trained_sample = Intervals.from_text(trained_on[_SAMPLE])
    given_sample = Intervals.from_text(given[_SAMPLE])
    if not trained_sample.overlap(given_sample):
        return _WEIGHTS
    is_rounded_alike = trained_on.get(_PRECISION) == given.get(_PRECISION)
    if is_rounded_alike and not trained_sample.nearly_coincide(given_sample):
        return _WEIGHTS
    return None


def difference(trained_on: Fingerprint, given: Fingerprint) -> str | None:
    """The first part in which an LM differs from the one that a guide was trained on, or None if it is that LM.

    A part that only one of them names does not count. A version of transformers may add a setting, a base model may
    be given a template later, and a stored guide may name only the weights and the tokenizer.
    """
    in_weights = _weight_difference(trained_on, given)
    if in_weights:
        return in_weights
    for part, value in digests_in(trained_on).items():
        if part not in (_WEIGHTS, _ORDER) and given.get(part, value) != value:
            return part
    has_lost_its_template = _TEMPLATE in trained_on and "tokenizer" in given and _TEMPLATE not in given
    return _TEMPLATE if has_lost_its_template else None
