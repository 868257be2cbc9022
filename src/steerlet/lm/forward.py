"""The one forward pass: the family's own, on our cache. Hooks, adapters and quantised weights need no code here.

A family remembers the tokens so far in one of four ways:

1. Most take our cache, with any recurrent states in it, and read only the new tokens.
2. With LongRoPE they do too. But when a text grows past the short length, every position is turned by other factors,
   so at that step the whole text is read again, into an empty cache.
3. Some return a cache of another kind, which our cache holds and hands back to them.
4. The rest keep nothing, and read the whole text again at every step.

For 2 and 4, `KVCache.inputs` keeps the embeddings of the text, for as long as it may have to be read again.
"""

import copy
import inspect
from collections import defaultdict
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple, Self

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
# Kinds of layer, as a config's `layer_types` names them
_PURE_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
_ATTENTION_LAYERS = _PURE_ATTENTION | {"hybrid", "hybrid_sliding"}
_OTHER_LAYERS = {"conv", "linear_attention", "dummy", "moe", "mlp"}
# Doge works its mask out from all the values so far.
_WITH_OWN_ATTENTION = ("doge",)
# RecurrentGemma keeps its state in its modules.
_WITH_NO_CACHE = ("recurrent_gemma",)
# These do not declare that they take another attention function, but do.
_WITH_USUAL_ATTENTION = ("falcon_h1", "nemotron_h", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next")
# These take no positions, and work ALiBi's distances out from the mask.
_WITH_ALIBI = ("bloom", "mpt")


class Outputs(NamedTuple):
    """Of a pass: logits [rows, as many as were asked for, vocabulary], and last hidden states [rows, T, width]."""

    logits: Tensor
    states: Tensor


class Prefilled(NamedTuple):
    """Contexts that have been read.

    Attributes:
        logits: [contexts, vocabulary], for the next token. Contexts with no tokens have none, as [contexts, 0].
        states: [contexts, longest, width], padded on the left.
    """

    cache: KVCache
    logits: Tensor
    states: Tensor


def note_states(module: Any, args: Any, output: Any) -> None:
    """A hook that notes the decoder's last hidden states. `output_hidden_states` would keep those of every layer."""
    running.states = output[0]


def shifted(embedded: Tensor, added: Tensor | None) -> Tensor:
    """Embeddings, with anything that a guide adds to them."""
    return embedded if added is None else embedded + added.to(embedded.dtype)


class Forward:
    """Calls a causal LM, or its backbone. It needs no weights to tell what the family allows.

    Attributes:
        accepted: The keywords of the model's `forward`.
        keyword: The one among them that takes a cache, if the family has any.
        takes_our_cache: Otherwise it goes on with the cache that it returns, or with none reads its whole text again.
        has_keys_and_values: Whether our cache holds any for it. Mamba has only recurrent states.
        is_recurrent: Whether it has a layer of any kind but attention.
        allows_padding: Otherwise only contexts of equal length go in one batch.
        short_rope: Past this length LongRoPE turns every position by other factors, those in the cache too.
        decoder: The model within it that gives the last hidden states, where there is one.
        terms: What adapters add to the linear maps in each of its passes.
        static_step_errors: Why a step could not be captured or compiled. Its adapted twins share the list.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.config = model.config.get_text_config()
        self.accepted = inspect.signature(model.forward).parameters.keys()
        self.keyword = self._cache_keyword()

        kinds = set(getattr(self.config, "layer_types", None) or ["full_attention"])
        self.takes_our_cache = self.keyword is not None and kinds <= _ATTENTION_LAYERS | _OTHER_LAYERS
        self.has_keys_and_values = self.takes_our_cache and bool(kinds & _ATTENTION_LAYERS)
        self.is_recurrent = bool(kinds - _PURE_ATTENTION)
        self.has_chunks = "chunked_attention" in kinds

        rope = getattr(self.config, "rope_parameters", None) or {}
        self.short_rope = 0
        if rope.get("rope_type") == "longrope":
            self.short_rope = rope["original_max_position_embeddings"]
        self.allows_padding = self.takes_our_cache and self._ignores_padding(rope.get("rope_type"))

        self.decoder = self._inner_decoder()
        self.terms: Terms = {}
        self.static_step_errors: list[str] = []

    def _cache_keyword(self) -> str | None:
        takes_a_cache = getattr(self.model, "_supports_default_dynamic_cache", lambda: True)()
        if not takes_a_cache or self.config.model_type in _WITH_NO_CACHE:
            return None
        return next((name for name in _CACHE_KEYWORDS if name in self.accepted), None)

    def _ignores_padding(self, rope_type: str | None) -> bool:
        """Whether a row's positions can be the same with padding before it, and beside longer rows."""
        if rope_type in ("dynamic", "longrope"):  # These rotate by the batch's longest row.
            return False
        embeddings = getattr(self.model.base_model, "embeddings", None)
        if hasattr(embeddings, "create_position_ids_from_input_ids"):  # RoBERTa counts from its padding token.
            return False
        if not self.has_keys_and_values:
            return True
        return "position_ids" in self.accepted or self.config.model_type in _WITH_ALIBI

    def _inner_decoder(self) -> PreTrainedModel | None:
        if self.model.get_output_embeddings() is None:
            return None
        decoder = self.model.get_decoder()
        if isinstance(decoder, PreTrainedModel) and decoder is not self.model:
            return decoder
        return None

    def use_shared_attention(self) -> None:
        """Give the model our attention function, for good. A family with attention code of its own keeps that."""
        family = self.config.model_type
        takes_another = self.model._supports_attention_backend or family in _WITH_USUAL_ATTENTION
        if self.has_keys_and_values and takes_another and family not in _WITH_OWN_ATTENTION:
            self.config._attn_implementation = IMPLEMENTATION
        if self.decoder is not None and not self._notes_states():
            self.decoder.register_forward_hook(note_states)

    def _notes_states(self) -> bool:
        return self.decoder is not None and note_states in self.decoder._forward_hooks.values()

    def adapted(self, terms: Terms) -> Self:
        """A twin on the same model, whose passes add these terms."""
        twin = copy.copy(self)
        twin.terms = terms
        return twin

    @property
    def shares_contexts(self) -> bool:
        """Whether the model runs our attention function, so that rows need no copy of their context."""
        return self.config._attn_implementation == IMPLEMENTATION

    @cached_property
    def layers(self) -> list[torch.nn.Module]:
        return decoder_layers(self.model)

    def new_cache(self, rows: int, device: torch.device) -> KVCache:
        config = self.model.config if self.takes_our_cache else None
        positions = torch.zeros(rows, dtype=torch.long, device=device)
        return KVCache(config, positions, is_read_by_family=not self.shares_contexts)

    def batches(self, contexts: list[Ids]) -> list[list[int]]:
        """The indices of the contexts, in groups that can be read together."""
        groups = defaultdict(list)
        for index, ids in enumerate(contexts):
            length = None if self.allows_padding else len(ids)
            groups[length].append(index)
        return list(groups.values())

    def prefill(
        self, contexts: list[Ids], device: torch.device, added: Tensor | None = None, vectors: Vectors | None = None
    ) -> Prefilled:
        """Read contexts into a new cache, which keeps `vectors` for the tokens that follow too.

        `added` [contexts, longest or more, width] is added to their embeddings, and is padded on the right.
        """
        rows = [torch.tensor(ids, dtype=torch.long) for ids in contexts]
        tokens = pad_sequence(rows, batch_first=True, padding_side="left")
        longest = tokens.shape[1]
        cache = self.new_cache(len(contexts), device)
        for index, vector in (vectors or {}).items():
            hook_for_vectors(self.layers[index], index)
            cache.vectors[index] = vector.to(device).expand(len(contexts), -1)
        if not longest:
            states = torch.zeros(len(contexts), 0, 1, device=device)
            return Prefilled(cache, states[..., 0], states)

        if min(map(len, contexts)) < longest:
            # Padding has negative positions, so that each context's first token is at 0.
            cache.positions = torch.tensor([len(ids) - longest for ids in contexts], device=device)
            positions = cache.positions[:, None] + torch.arange(longest, device=device)  # [contexts, longest]
            cache.padding_mask = positions >= 0
            if added is not None:
                added = added.take_along_dim(positions.clamp(min=0)[..., None], 1)
        if added is not None:
            added = added[:, :longest]
        logits, states = self(cache, tokens.to(device), added)
        return Prefilled(cache, logits[:, -1], states)

    def __call__(self, cache: KVCache, tokens: Tensor | None, added: Tensor | None = None, logits: int = 1) -> Outputs:
        """Append tokens [rows, T]. Give the logits after the last `logits` of them, and the states after each.

        `added` [rows, T, width] is added to their embeddings. With no tokens, it is the whole embedding.
        """
        inputs = self._inputs(tokens, added)
        if inputs.shape[1] > 1 and cache.has_recurrent_states:
            return self._read_one_by_one(cache, inputs, logits)
        if self.takes_our_cache and not self.short_rope:  # The first of the four ways
            return self._read(cache, inputs, logits)
        return self._read_keeping_inputs(cache, inputs, logits)

    def _inputs(self, tokens: Tensor | None, added: Tensor | None) -> Tensor:
        """What the model is given: ids [rows, T], or embeddings [rows, T, width]."""
        if tokens is None:
            assert added is not None
            return added
        if added is None:
            return tokens
        return shifted(self.model.get_input_embeddings()(tokens), added)

    def _read_one_by_one(self, cache: KVCache, inputs: Tensor, logits: int) -> Outputs:
        """Read a token a pass. Mamba forgets its state when it is given several."""
        steps = [self._read(cache, token, min(logits, 1)) for token in inputs.split(1, 1)]
        all_logits = torch.cat([step.logits for step in steps], 1)
        states = torch.cat([step.states for step in steps], 1)
        return Outputs(_last(all_logits, logits), states)

    def _read_keeping_inputs(self, cache: KVCache, inputs: Tensor, logits: int) -> Outputs:
        """Read for a family that may need its whole text again. Only its first pass shows if it returns a cache."""
        count = inputs.shape[1]
        text = inputs if inputs.ndim == 3 else self.model.get_input_embeddings()(inputs)
        is_whole_text = not cache.length
        if cache.inputs is not None:
            text = torch.cat([cache.inputs, text], 1)
            is_whole_text = True
            outgrows_short_rope = 0 < self.short_rope < text.shape[1]
            if outgrows_short_rope or not self._remembers(cache):
                self._empty(cache, len(text), text.device)
                inputs = text

        outputs = self._read(cache, inputs, logits)

        may_read_again = text.shape[1] <= self.short_rope or not self._remembers(cache)
        cache.inputs = text if is_whole_text and may_read_again else None
        return Outputs(outputs.logits, outputs.states[:, -count:])

    def _remembers(self, cache: KVCache) -> bool:
        """Whether the family has a cache of the tokens so far, ours or its own."""
        return self.takes_our_cache or bool(cache.family_cache)

    def _empty(self, cache: KVCache, rows: int, device: torch.device) -> None:
        """Drop all but a cache's vectors, in place, since its holders go on with it."""
        empty = self.new_cache(rows, device)
        empty.vectors = cache.vectors
        cache.__dict__.update(vars(empty))

    def _read(self, cache: KVCache, inputs: Tensor, logits: int) -> Outputs:
        """One pass of the model."""
        is_backbone = self.model.get_output_embeddings() is None
        notes_states = self._notes_states()
        arguments = self._arguments(cache, inputs, logits)
        if not (notes_states or is_backbone):
            arguments["output_hidden_states"] = True

        cache.next_layer = 0
        running.cache = None if cache.is_read_by_family else cache
        # Copying makes compiled code check their keys. It would not notice by itself that a hook has been added.
        running.vectors = dict(cache.vectors)
        running.terms = dict(self.terms)
        try:
            # The switch cannot be compiled, so a compiled step's caller sets it.
            with nullcontext() if torch.compiler.is_compiling() else without_cudnn_attention():
                output = self.model(**arguments)
        finally:
            running.cache = None
            running.vectors = {}
            running.terms = {}

        if not self.takes_our_cache:
            cache.family_cache = next((value for value in output.values() if isinstance(value, Cache)), None)
        cache.advance(inputs.shape[1])
        if is_backbone:
            return Outputs(output[0][:, :0], output[0])
        states: Any = running.states if notes_states else output.hidden_states[-1]
        running.states = None
        return Outputs(_last(output.logits, logits), states.to(output.logits.device))

    def _arguments(self, cache: KVCache, inputs: Tensor, logits: int) -> dict[str, Any]:
        """The keywords of a pass, as far as the family takes them."""
        count = inputs.shape[1]
        arguments: dict[str, Any] = {"use_cache": self.keyword is not None}
        if inputs.ndim == 2:
            arguments["input_ids"] = inputs
        else:
            arguments["inputs_embeds"] = inputs
        if self.keyword:
            arguments[self.keyword] = cache if self.takes_our_cache else cache.family_cache
        if self.allows_padding and "position_ids" in self.accepted:
            steps = torch.arange(count, device=inputs.device)
            arguments["position_ids"] = (cache.positions[:, None] + steps).clamp_(min=0)
        # A family with only recurrent states needs the mask only while it reads the padding itself.
        if cache.padding_mask is not None and (self.has_keys_and_values or not cache.length):
            slots, _ = cache.get_mask_sizes(count)
            new_slots = slots - cache.padding_mask.shape[1]
            arguments["attention_mask"] = F.pad(cache.padding_mask, (0, new_slots), value=True)
        if "logits_to_keep" in self.accepted:
            # To the model, 0 means all of them. An empty list of positions means none.
            arguments["logits_to_keep"] = logits if logits else inputs.new_empty(0, dtype=torch.long)
        return arguments


def _last(logits: Tensor, count: int) -> Tensor:
    """The last `count` positions of [rows, T, vocabulary], which may be none."""
    return logits[:, logits.shape[1] - count :]
