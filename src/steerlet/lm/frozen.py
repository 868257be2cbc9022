"""The frozen LM that every method samples from."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from steerlet.errors import UserError
from steerlet.lm.adapting import hook_for_changes, terms_of
from steerlet.lm.decoding import Prefill
from steerlet.lm.forward import Forward
from steerlet.lm.hooks import removing_new_hooks
from steerlet.lm.identity import lm_fingerprint
from steerlet.lm.linear import FrozenLinear, fuse_elementwise, pack, unpack
from steerlet.lm.low_rank import Changes
from steerlet.lm.memory import Footprint
from steerlet.lm.output_layer import OutputLayer
from steerlet.lm.reading import Reading, read
from steerlet.lm.residual import Vectors
from steerlet.models.adapters import has_adapter, scales_fingerprint
from steerlet.models.devices import dtype_of, is_spread, usual_precision
from steerlet.models.quantised import frozen_twin, is_quantised
from steerlet.tokenization.chat import ends_of_turn
from steerlet.tokenization.tokens import Ids, Tokens

# In tokens, with padding
_POOLED_AT_ONCE_ON_A_CPU = 1024
_POOLED_AT_ONCE_ON_A_GPU = 16_384
# Where the hooks of `device_map` keep the weights that it has offloaded
_OFFLOADED = ("weights_map", "tied_params_map")


def context_limit(config: Any) -> int | None:
    """The most tokens that a model can read, where it has a limit. Scaled rotary positions may reach further."""
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not (limit and limit > 0):
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "dynamic"):
        return max(int(limit * rope["factor"]), limit)
    longest = limit
    for parameters in (rope, *rope.values()):  # Some families have a set for each kind of layer.
        if isinstance(parameters, dict) and parameters.get("rope_type") == "yarn":
            factor = parameters.get("factor") or 1
            original = parameters.get("original_max_position_embeddings", limit)
            longest = max(longest, int(factor * original))
    return longest


def _stop_tokens(tokens: Tokens, generation_config: dict[str, Any]) -> Ids:
    """The tokenizer's end of a text, and any that the generation config lists."""
    stops = set(tokens.ending)
    listed = generation_config.get("eos_token_id")
    if isinstance(listed, list):
        stops.update(token for token in listed if token is not None)
    elif listed is not None:
        stops.add(listed)
    return sorted(stops)


class FrozenLM:
    """A causal LM that never learns.

    It is no nn.Module on purpose: a module that holds it cannot save it, average it over ranks or wake its dropout.
    """

    def __init__(self, model: Any, tokens: Tokens, name: str) -> None:
        self.model = model.eval().requires_grad_(False)
        self.name = name
        self.limit = context_limit(model.config)
        self.tokens = tokens.of_model(name, len(model.get_input_embeddings().weight), self.limit)
        self.fingerprint = lm_fingerprint(model, tokens)
        #: Whether it was trained here on chats, so that a prompt is meant as a user's turn.
        self.learned_from_chats = False
        self.is_int8 = False
        self.is_compiled = False
        # For variants.py: the LM that this one is a variant of, its own variants, and how to load it again in fp32.
        self.origin: FrozenLM | None = None
        self.variants: dict[tuple[str, bool], FrozenLM] = {}
        self.reload: Callable[[], Any] | None = None
        self.generation_config: dict[str, Any] = model.generation_config.to_diff_dict() if model.can_generate() else {}
        self.stops = _stop_tokens(tokens, self.generation_config)

    @cached_property
    def forward(self) -> Forward:
        """Its forward pass. The model is changed at first use, so one that is only trained or merged is not."""
        with torch.inference_mode(False):
            pack(fuse_elementwise(self.model))
        forward = Forward(self.model)
        forward.use_shared_attention()
        return forward

    @cached_property
    def footprint(self) -> Footprint:
        return Footprint.of(self.model.config, self.model.dtype.itemsize)

    @property
    def has_keys_and_values(self) -> bool:
        """Whether it has a cache that PPLM can take gradient steps on."""
        return Forward(self.model).has_keys_and_values

    @property
    def key(self) -> dict[str, Any]:
        """What names its results in caches."""
        key: dict[str, Any] = dict(self.fingerprint)
        if has_adapter(self.model):
            key["adapter"] = scales_fingerprint(self.model)
        return key

    @cached_property
    def untokenizable_ids(self) -> Tensor:
        """The ids that the output layer has and the tokenizer lacks, as where a vocabulary is padded."""
        ids = set(range(len(self.model.get_output_embeddings().weight))) - {*self.tokens.ids, *self.stops}
        return torch.tensor(sorted(ids), dtype=torch.long, device=self.device)

    @cached_property
    def for_chat(self) -> "FrozenLM":
        """This LM, or a twin of it, that also stops at its template's end of a turn."""
        stops = ends_of_turn(self.tokens)
        if set(stops) <= set(self.stops):
            return self
        twin = copy.copy(self)
        twin.stops = sorted({*self.stops, *stops})
        return twin

    def reply_ending(self, is_chat: bool) -> Ids:
        """The token with which the LM ends a text, or a turn of a chat. It is empty if it has none."""
        end_of_turn = ends_of_turn(self.tokens) if is_chat else []
        if end_of_turn:
            return end_of_turn[:1]
        if self.tokens.ending:
            return self.tokens.ending[:1]
        return self.stops[:1]

    @property
    def device(self) -> torch.device:
        """Where its inputs go and its outputs arrive."""
        device_map = getattr(self.model, "hf_device_map", None)
        if not (device_map and is_spread(self.model)):
            return self.model.device
        first = next((place for place in device_map.values() if place not in ("cpu", "disk")), "cpu")
        return torch.empty(0, device=first).device  # A map may name a card by its number alone.

    def to(self, device: torch.device) -> None:
        """Move the LM. On a GPU that has it, it runs in bf16."""
        if device != self.device:
            dtype = dtype_of(usual_precision(device))
            for parameter in self.model.parameters():  # Not the buffers: rotary frequencies need fp32.
                if not is_quantised(parameter):  # A cast would destroy its codes.
                    parameter.data = parameter.data.to(device, dtype)
            unpack(self.model.to(device))
            self.forget()

    def forget(self) -> None:
        """Drop all that was built from the weights."""
        self.variants = {}
        for built in ("forward", "expected_embedding", "output_layer", "untokenizable_ids", "for_chat", "footprint"):
            self.__dict__.pop(built, None)

    @property
    def precision(self) -> Any:
        """Its precision's name. A model that the user loaded may be in another than those that can be asked for."""
        if self.is_int8:
            return "int8"
        named = {torch.float32: "fp32", torch.bfloat16: "bf16"}
        return named.get(self.model.dtype, str(self.model.dtype))

    @property
    def width(self) -> int:
        """The size of the LM's last hidden state."""
        return self.model.get_output_embeddings().weight.shape[1]

    def check_room(self, context_tokens: int, new_tokens: int, what: str, fix: str) -> None:
        """Refuse a text, which is called `what`, if it would outgrow the context. `fix` is the advice."""
        if self.limit is not None and context_tokens + new_tokens > self.limit:
            raise UserError(
                f"{what} has {context_tokens:,} tokens and {new_tokens:,} are to follow, "
                f"but the context of {self.name} holds {self.limit:,}. {fix}"
            )

    @contextmanager
    def running(self) -> Iterator[None]:
        """A context with no gradients, and no autocast from a trainer, which would change what is sampled.

        A hook that is put on the LM meanwhile is taken off at the end.
        """
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False), removing_new_hooks(self.model):
            yield

    @cached_property
    def expected_embedding(self) -> FrozenLinear:
        """The map from a distribution to its mean embedding. The table is read through its module, which may scale."""
        embedding = self.model.get_input_embeddings()
        table = embedding(torch.arange(len(embedding.weight), device=self.device))  # [vocabulary, width]
        return FrozenLinear(table.to(self.device).T)

    @cached_property
    def output_layer(self) -> OutputLayer:
        with torch.inference_mode(False), self.running():
            return OutputLayer.of(self.model, self.name, self.device)

    def prefill(
        self,
        contexts: list[Ids],
        added: Tensor | None = None,
        vectors: Vectors | None = None,
        changes: Changes | None = None,
    ) -> Prefill:
        """Read each context once. They may differ in length. The rows that continue them keep `changes` too."""
        forward = self.forward
        if changes:
            hook_for_changes(self.model, changes)
            forward = forward.adapted(terms_of(changes, self.device, self.model.dtype))
        return Prefill(forward, contexts, self.device, added, vectors or {}, self.is_compiled)

    def warm_up(self) -> None:
        """Pack the weights now, and not for the first text."""
        with self.running():
            self.prefill([self.tokens.context([])]).branch(1, 1).logits()

    def pool(self, contexts: list[Ids], starts: list[int] | None = None) -> Tensor:
        """The mean of each context's last hidden states, from BOS or from its one of `starts`: what a head sees."""
        order = sorted(range(len(contexts)), key=lambda index: len(contexts[index]))
        most_tokens = _POOLED_AT_ONCE_ON_A_CPU if self.device.type == "cpu" else _POOLED_AT_ONCE_ON_A_GPU
        batches: list[list[int]] = []
        for index in order:
            # They come shortest first, so this one sets the length to which its batch is padded.
            if not batches or (len(batches[-1]) + 1) * len(contexts[index]) > most_tokens:
                batches.append([])
            batches[-1].append(index)

        def cost(members: Sequence[int]) -> int:
            return self.footprint.of_batch(len(members), len(contexts[members[-1]]))

        def pooled(members: Sequence[int]) -> list[Tensor]:
            prefill = self.prefill([contexts[index] for index in members])
            their_starts = [starts[index] for index in members] if starts else None
            return [prefill.mean_states(their_starts)]

        means = []
        with self.running():
            for batch in batches:
                means += self.footprint.in_parts(batch, self.device, cost, pooled)
        return torch.cat(means)[torch.tensor(order).argsort()]

    def features(self, texts: list[Ids], max_tokens: int) -> Tensor:
        """`pool` for texts with no BOS, each cut to its first `max_tokens` or to what the LM holds."""
        most = max_tokens
        if self.limit:
            room = self.limit if self.tokens.bos is None else self.limit - 1
            most = min(max_tokens, room)
        return self.pool([self.tokens.after_bos(ids[:most]) for ids in texts])

    def teacher_force(self, contexts: list[Ids], continuations: Tensor) -> Reading:
        """Teacher-force continuations [contexts, copies, T]."""
        with self.running():
            return read(self.prefill(contexts), continuations)

    def logits_before(self, context: Ids, continuation: Ids) -> Tensor:
        """[T, vocabulary]: the logits that predict each of the continuation's tokens."""
        with self.running():
            tokens = torch.tensor([[continuation]], device=self.device)
            return next(self.prefill([context]).teacher_force(tokens)).logits


def sharing_weights(model: Any, dtype: torch.dtype | None = None) -> Any:
    """New modules around the same weights, or around cast copies. Buffers stay: rotary frequencies need fp32."""
    # `deepcopy` puts what its memo holds in the place of the objects with those ids.
    memo: dict[int, Any] = {id(parameter): frozen_twin(parameter, dtype) for parameter in model.parameters()}
    for module in model.modules():
        outer_hook = getattr(module, "_hf_hook", None)
        for hook in getattr(outer_hook, "hooks", [outer_hook]):
            for name in _OFFLOADED:
                offloaded = getattr(hook, name, None)
                memo[id(offloaded)] = offloaded
    return unpack(copy.deepcopy(model, memo))


def on_same_parameters(model: Any) -> Any:
    """New modules around the very same parameters, so that the two stay one when either moves."""
    return unpack(copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()}))
