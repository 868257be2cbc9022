"""The one forward pass: the family's own, on our cache. Hooks, adapters and quantised weights need no code here."""

import copy
import inspect
from collections import defaultdict
from contextlib import nullcontext
from functools import cached_property
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, PreTrainedModel

from steerlet.lm.adapting import Terms
from steerlet.lm.attention import IMPLEMENTATION, running
from steerlet.lm.cache import KVCache
from steerlet.lm.kernels import without_cudnn_attention
from steerlet.lm.residual import Vectors, decoder_layers, hook_for_vectors
from steerlet.tokenization.tokens import Ids

# The cache's keyword differs between versions and models, and an unknown keyword is swallowed in silence.
_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")
_PURE_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
_ATTENTION_LAYERS = _PURE_ATTENTION | {"hybrid", "hybrid_sliding"}
_OTHER_LAYERS = {"conv", "linear_attention", "dummy", "moe", "mlp"}
# Doge works its mask out from all the values so far, and RecurrentGemma keeps its state in its modules.
_WITH_OWN_ATTENTION, _WITH_NO_CACHE = ("doge",), ("recurrent_gemma",)
# These do not declare that they take another attention function, but do.
_WITH_USUAL_ATTENTION = ("falcon_h1", "nemotron_h", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next")


def note_states(module: Any, args: Any, output: Any) -> None:
    """A hook on the decoder. `output_hidden_states` would keep the states of every layer."""
    running.states = output[0]


def shifted(embedded: Tensor, added: Tensor | None) -> Tensor:
    return embedded if added is None else embedded + added.to(embedded.dtype)


class Forward:
    """Calls a causal LM, or its backbone. It needs no weights to tell what the family allows.

    Attributes:
        takes_our_cache: Otherwise it goes on with the cache that it returns, or with none reads its whole text again.
        allows_padding: Otherwise only contexts of equal length go in one batch.
        short_rope: Past this length LongRoPE turns every position by other factors, those in the cache too.
        terms: What adapters add to the linear maps in each of its passes.
        static_step_errors: Why a step could not be captured or compiled. Its adapted twins share the list.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.config = model, model.config.get_text_config()
        self.accepted = inspect.signature(model.forward).parameters.keys()
        is_cached = getattr(model, "_supports_default_dynamic_cache", lambda: True)()
        is_cached &= self.config.model_type not in _WITH_NO_CACHE
        self.keyword = next((name for name in _CACHE_KEYWORDS if is_cached and name in self.accepted), None)
        kinds = set(getattr(self.config, "layer_types", None) or ["full_attention"])
        self.takes_our_cache = bool(self.keyword) and kinds <= _ATTENTION_LAYERS | _OTHER_LAYERS
        self.has_keys_and_values = self.takes_our_cache and bool(kinds & _ATTENTION_LAYERS)
        self.is_recurrent = bool(kinds - _PURE_ATTENTION)
        self.has_chunks = "chunked_attention" in kinds
        rope = getattr(self.config, "rope_parameters", None) or {}
        self.short_rope = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0
        # These rotate by the batch's longest row, and RoBERTa counts its positions from its padding token.
        is_by_length = rope.get("rope_type") in ("dynamic", "longrope")
        is_by_length |= hasattr(getattr(model.base_model, "embeddings", None), "create_position_ids_from_input_ids")
        is_told_positions = "position_ids" in self.accepted or self.config.model_type in ("bloom", "mpt")  # ALiBi
        self.allows_padding = self.takes_our_cache and not is_by_length
        self.allows_padding &= is_told_positions or not self.has_keys_and_values
        decoder = model if model.get_output_embeddings() is None else model.get_decoder()
        self.terms: Terms = {}
        self.static_step_errors: list[str] = []
        self.decoder = decoder if isinstance(decoder, PreTrainedModel) and decoder is not model else None

    def use_shared_attention(self) -> None:
        """Change the model for good. A family with attention code of its own keeps that."""
        is_plugged = self.model._supports_attention_backend or self.config.model_type in _WITH_USUAL_ATTENTION
        if self.has_keys_and_values and is_plugged and self.config.model_type not in _WITH_OWN_ATTENTION:
            self.config._attn_implementation = IMPLEMENTATION
        if self.decoder is not None and note_states not in self.decoder._forward_hooks.values():
            self.decoder.register_forward_hook(note_states)

    def adapted(self, terms: Terms) -> Self:
        """A twin on the same model, whose passes add these terms."""
        twin = copy.copy(self)
        twin.terms = terms
        return twin

    @property
    def shares_contexts(self) -> bool:
        return self.config._attn_implementation == IMPLEMENTATION

    @cached_property
    def layers(self) -> list[torch.nn.Module]:
        return decoder_layers(self.model)

    def new_cache(self, rows: int, device: torch.device) -> KVCache:
        config = self.model.config if self.takes_our_cache else None
        return KVCache(config, torch.zeros(rows, dtype=torch.long, device=device), not self.shares_contexts)

    def batches(self, contexts: list[Ids]) -> list[list[int]]:
        """The indices of those that can be read together."""
        found = defaultdict(list)
        for index, ids in enumerate(contexts):
            found[self.allows_padding or len(ids)].append(index)
        return list(found.values())

    def prefill(
        self, contexts: list[Ids], device: torch.device, added: Tensor | None = None, vectors: Vectors | None = None
    ) -> tuple[Any, ...]:
        """A new cache, the next token's logits, and the states [contexts, longest, width], padded on the left.

        `added` is padded on the right. The cache keeps `vectors`, for the tokens that follow too.
        """
        tokens = pad_sequence([torch.tensor(x, dtype=torch.long) for x in contexts], True, padding_side="left")
        cache, longest = self.new_cache(len(contexts), device), tokens.shape[1]
        for index, vector in (vectors or {}).items():
            hook_for_vectors(self.layers[index], index)
            cache.vectors[index] = vector.to(device).expand(len(contexts), -1)
        if not longest:
            return cache, None, torch.zeros(len(contexts), 0, 1, device=device)
        if min(map(len, contexts)) < longest:
            cache.positions = torch.tensor([len(ids) - longest for ids in contexts], device=device)
            places = cache.positions[:, None] + torch.arange(longest, device=device)
            cache.padding_mask = places >= 0
            added = added if added is None else added.take_along_dim(places.clamp(min=0)[..., None], 1)
        logits, states = self(cache, tokens.to(device), added if added is None else added[:, :longest])
        return cache, logits[:, -1], states

    def __call__(
        self, cache: KVCache, tokens: Tensor | None, added: Tensor | None = None, logits: int = 1
    ) -> tuple[Tensor, Tensor]:
        """Append tokens [rows, T]. Give the logits after the last `logits` of them, and the states after each.

        `added` [rows, T, width] is added to their embeddings. With no tokens, it is the whole embedding.
        """
        embed = self.model.get_input_embeddings()
        given: Any = added if tokens is None else tokens if added is None else shifted(embed(tokens), added)
        count = given.shape[1]
        if count > 1 and any(True for _ in cache.recurrent_states()):  # Mamba forgets its state when given several.
            steps = [self._read(cache, piece, min(logits, 1)) for piece in given.split(1, 1)]
            found, states = (torch.cat(part, 1) for part in zip(*steps, strict=True))
            return found[:, found.shape[1] - logits :], states
        if self.takes_our_cache and not self.short_rope:
            return self._read(cache, given, logits)
        whole = given if given.ndim == 3 else embed(given)
        if cache.inputs is not None:
            whole = torch.cat([cache.inputs, whole], 1)
            if not (self.takes_our_cache or cache.family_cache) or 0 < self.short_rope < whole.shape[1]:
                given = whole
                cache.__dict__.update(vars(self.new_cache(len(whole), whole.device)), vectors=cache.vectors)
        is_whole = cache.inputs is not None or not cache.length
        found, states = self._read(cache, given, logits)
        is_needed = whole.shape[1] <= self.short_rope or not (self.takes_our_cache or cache.family_cache)
        cache.inputs = whole if is_whole and is_needed else None
        return found, states[:, -count:]

    def _read(self, cache: KVCache, given: Tensor, logits: int) -> tuple[Tensor, Tensor]:
        count, cache.next_layer = given.shape[1], 0
        arguments: dict[str, Any] = {"input_ids" if given.ndim == 2 else "inputs_embeds": given}
        arguments["use_cache"] = bool(self.keyword)
        if self.keyword:
            arguments[self.keyword] = cache if self.takes_our_cache else cache.family_cache
        if self.allows_padding and "position_ids" in self.accepted:
            steps = torch.arange(count, device=given.device)
            arguments["position_ids"] = (cache.positions[:, None] + steps).clamp_(min=0)
        if (mask := cache.padding_mask) is not None and (self.has_keys_and_values or not cache.length):
            arguments["attention_mask"] = F.pad(mask, (0, cache.get_mask_sizes(count)[0] - mask.shape[1]), value=True)
        if "logits_to_keep" in self.accepted:
            arguments["logits_to_keep"] = logits or given.new_empty(0, dtype=torch.long)
        is_noted = self.decoder is not None and note_states in self.decoder._forward_hooks.values()
        is_backbone = self.model.get_output_embeddings() is None
        running.cache = None if cache.is_read_by_family else cache
        # Copying makes compiled code check their keys. It would not notice by itself that a hook has been added.
        running.vectors = dict(cache.vectors)
        running.terms = dict(self.terms)
        if not (is_noted or is_backbone):
            arguments["output_hidden_states"] = True
        try:
            # The switch cannot be compiled, so a compiled step's caller sets it.
            with nullcontext() if torch.compiler.is_compiling() else without_cudnn_attention():
                output = self.model(**arguments)
        finally:
            running.cache, running.vectors = None, {}
            running.terms = {}
        if not self.takes_our_cache:
            cache.family_cache = next((value for value in output.values() if isinstance(value, Cache)), None)
        cache.advance(count)
        if is_backbone:
            return output[0][:, :0], output[0]
        states, running.states = running.states if is_noted else output.hidden_states[-1], None
        return output.logits[:, output.logits.shape[1] - logits :], states.to(output.logits.device)
