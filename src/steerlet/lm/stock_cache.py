"""A model's own forward pass and cache. Only this module knows `transformers`' cache classes."""

import copy
import inspect
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel

from steerlet.lm.back_ends import shifted

# The cache's keyword differs between versions and models, and an unknown keyword is swallowed in silence.
_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")
_RECURRENT = ("conv_states", "recurrent_states")


def _parameters(model: Any) -> Any:
    return inspect.signature(model.forward).parameters


def has_keys_and_values(model: Any) -> bool:
    """For a model that has no weights, on the meta device, it is judged from its class and config alone."""
    if model.device.type != "meta":
        with torch.no_grad():
            reader = CachedRows(model)
            reader.read(torch.zeros(1, 2, dtype=torch.long, device=model.device))
        return bool(reader.attention_layers)
    if not {"cache", "past_key_values"} & _parameters(model).keys() or not model._supports_default_dynamic_cache():
        return False
    layers = DynamicCache(config=model.config).layers
    return not layers or any(hasattr(layer, "keys") for layer in layers)


def with_top_layer(model: Any, **arguments: Any) -> tuple[Any, Tensor]:
    """The output of an LM or a backbone, and its last hidden states, with no other layer's kept."""
    if model.get_output_embeddings() is None:
        output = model(**arguments)
        return output, output.last_hidden_state
    if model.get_decoder() is model or not isinstance(model.get_decoder(), PreTrainedModel):
        output = model(**arguments, output_hidden_states=True)
        return output, output.hidden_states[-1]
    seen = {}  # By thread, since negatives are sampled from the same model meanwhile.
    with model.get_decoder().register_forward_hook(lambda _, __, out: seen.update({threading.get_ident(): out[0]})):
        output = model(**arguments)
    return output, seen[threading.get_ident()].to(output.logits.device)


class CachedRows:
    """Rows of equal length that a model reads piece by piece. The model may be an LM or only its backbone.

    A model that returns no cache reads its whole text again each time.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        accepted = _parameters(model)
        self.keyword = next((name for name in _CACHE_KEYWORDS if name in accepted), None)
        self.trims_logits = "logits_to_keep" in accepted
        self.cache: Any = None
        self.inputs: Tensor | None = None  # Kept where the model gives no cache, or one that will go stale
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        # Past this length LongRoPE turns every position by other factors, those in the cache too.
        self.short_rope = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0

    def _layers(self) -> list[Any]:
        return getattr(getattr(self.cache, "self_attention_cache", self.cache), "layers", [])

    @property
    def attention_layers(self) -> list[Any]:
        """Those whose `keys` and `values` are [rows, heads, slots, D]. A sliding window has only the latest slots."""
        return [layer for layer in self._layers() if getattr(getattr(layer, "keys", None), "ndim", 0) == 4]

    def recurrent_states(self) -> Iterator[Tensor]:
        """What a recurrent or convolutional layer keeps, and overwrites in place."""
        for layer in self._layers():
            yield from (
                state for name in _RECURRENT for state in getattr(layer, name, {}).values() if state is not None
            )

    def read(self, tokens: Tensor | None, added: Tensor | None = None) -> tuple[Any, Tensor]:
        """Append tokens [rows, T], and give the model's output and their last hidden states.

        With no tokens, `added` is the whole embedding.
        """
        embed = self.model.get_input_embeddings()
        given: Any = added if tokens is None else tokens if added is None else shifted(embed(tokens), added)
        count = given.shape[1]
        whole, is_whole = given, self.cache is None or self.inputs is not None
        if self.inputs is not None:
            parts = [self.inputs, given]
            whole = torch.cat([embed(x) if x.ndim < max(y.ndim for y in parts) else x for x in parts], dim=1)
            if self.cache is None or whole.shape[1] > self.short_rope:
                given, self.cache = whole, None
        arguments = {"input_ids" if given.ndim == 2 else "inputs_embeds": given, "use_cache": self.keyword is not None}
        arguments.update({"logits_to_keep": 1} if self.trims_logits else {})
        arguments.update({self.keyword: self.cache} if self.keyword and self.cache is not None else {})
        output, states = with_top_layer(self.model, **arguments)
        self.cache = next((value for value in output.values() if isinstance(value, Cache)), None)
        self.inputs = whole if self.cache is None or (is_whole and whole.shape[1] <= self.short_rope) else None
        return output, states[:, -count:]

    def predict(self, tokens: Tensor, added: Tensor | None) -> tuple[Tensor, Tensor]:
        """Append as `read` does, and give the next-token logits in fp32, and the state behind them."""
        output, states = self.read(tokens, added)
        return output.logits[:, -1].float(), states[:, -1].clone()

    def states(self, tokens: Tensor | None, added: Tensor | None = None) -> Tensor:
        """Append any number of tokens. Mamba forgets its state when it is given several on top of it, so gets one."""
        if not any(True for _ in self.recurrent_states()):
            return self.read(tokens, added)[1]
        given: Any = added if tokens is None else tokens
        pieces = ([None if x is None else x[:, [place]] for x in (tokens, added)] for place in range(given.shape[1]))
        return torch.cat([self.read(*piece)[1] for piece in pieces], dim=1)

    def select(self, rows: Tensor) -> None:
        if self.inputs is not None:
            self.inputs = self.inputs[rows]
        if self.cache is not None:
            self.cache.reorder_cache(rows)

    def fork(self, rows: Tensor | None = None) -> "CachedRows":
        """A twin, or one of those rows, that reads on alone. Reading replaces keys and values, so they are shared."""
        shared = {id(part): part for layer in self.attention_layers for part in (layer.keys, layer.values)}
        twin = copy.copy(self)
        twin.cache = copy.deepcopy(self.cache, shared)
        if rows is not None:
            twin.select(rows)
        return twin
