"""The frozen LM that every method samples from."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from steerlet.errors import UserError
from steerlet.lm.architectures import Architecture, architecture_of
from steerlet.lm.general import GeneralPrefill
from steerlet.lm.int8 import Int8Linear
from steerlet.lm.linear import FrozenLinear
from steerlet.lm.loading import pick_device, portable_name, pretrained_weights, weights_fingerprint
from steerlet.lm.packed import packed
from steerlet.lm.paths import Prefill
from steerlet.lm.probe_texts import FITTING_TEXT, probe
from steerlet.lm.reading import Reading, read
from steerlet.lm.settings import DEFAULT_LM
from steerlet.lm.tokens import Ids, Tokens
from steerlet.lm.tuned import TunedPrefill

_POOLED_TOKENS_AT_ONCE = 1024


def context_limit(config: Any) -> int | None:
    """The most tokens that a model can read, where it has a limit."""
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return limit if limit and limit > 0 else None


class FrozenLM:
    """A causal LM that never learns.

    It is no nn.Module on purpose: a module that holds it cannot save it, average it over ranks or wake its dropout.
    """

    def __init__(self, model: Any, tokens: Tokens, name: str, tuned: bool = True) -> None:
        self.model = model.eval().requires_grad_(False)
        self.tokens = tokens
        self.name = name
        self.limit = context_limit(model.config)
        self.fingerprint = {"weights": weights_fingerprint(model.parameters()), "tokenizer": tokens.fingerprint}
        self._architecture = architecture_of(model) if tuned else None
        self.is_int8 = self.is_compiled = False
        # For variants.py: the LM that this one is a variant of, its own variants, and how to load it again in fp32.
        self.origin: FrozenLM | None = None
        self.variants: dict[tuple[str, bool], FrozenLM] = {}
        self.reload: Callable[[], Any] | None = None
        listed = model.generation_config.eos_token_id
        self.stops: Ids = sorted({tokens.eos, *(listed if isinstance(listed, list) else [listed])} - {None})  # type: ignore[type-var, arg-type]

    @property
    def is_tuned(self) -> bool:
        return self._architecture is not None

    @property
    def device(self) -> torch.device:
        return self.model.device

    def to(self, device: torch.device) -> None:
        """Move the LM. On a GPU that has it, it runs in bf16."""
        if device != self.device:
            dtype = _dtype_on(device)
            for parameter in self.model.parameters():  # Not the buffers: rotary frequencies need fp32.
                parameter.data = parameter.data.to(dtype)
            self.model.to(device)
            self.forget()

    def forget(self) -> None:
        """Drop all that was built from the weights."""
        self.variants = {}
        for built in ("_network", "expected_embedding"):
            self.__dict__.pop(built, None)

    @property
    def precision(self) -> Any:
        """A model that the user loaded may be in another one than those that can be asked for."""
        named = {torch.float32: "fp32", torch.bfloat16: "bf16"}
        return "int8" if self.is_int8 else named.get(self.model.dtype, str(self.model.dtype))

    @property
    def width(self) -> int:
        """Of the last hidden states."""
        return self.model.get_output_embeddings().weight.shape[1]

    def check_room(self, context_tokens: int, new_tokens: int, what: str, mend: str) -> None:
        if self.limit is not None and context_tokens + new_tokens > self.limit:
            raise UserError(
                f"{what} has {context_tokens:,} tokens and {new_tokens:,} are to follow, "
                f"but the context of {self.name} holds {self.limit:,}. {mend}"
            )

    @contextmanager
    def running(self) -> Iterator[None]:
        """No gradients, and no autocast from a trainer: it would change the distribution that is sampled."""
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield

    @cached_property
    def _network(self) -> Architecture | None:
        with torch.inference_mode(False):  # The weights outlive the validation loop in which they may be packed.
            if self._architecture is None:
                return None
            # The compiler cannot see into packed weights.
            linear = Int8Linear if self.is_int8 else FrozenLinear if self.is_compiled else packed
            network = self._architecture(self.model, linear, self.is_compiled)
            if self.is_int8:
                network.for_contexts = self._architecture(self.model, FrozenLinear, False)
                first, *rest = probe(FITTING_TEXT, self.tokens, self.limit)
                with self.running():
                    TunedPrefill(network, [[first]], self.device, None).follow(torch.tensor([[rest]])).row(0)
            return network

    @cached_property
    def expected_embedding(self) -> FrozenLinear:
        """p ↦ pᵀE. Where the output layer is tied to the embeddings, its packed weights serve."""
        table = self.model.get_input_embeddings().weight
        if self._network and self._network.head.plain is table:
            return self._network.head.transposed
        return packed(table.T)

    def prefill(self, contexts: list[Ids], added: Tensor | None = None) -> Prefill:
        """Read each context once. They come from `tokens.context`, and may differ in length.

        `added` [contexts, longest, width] is added to their embeddings.
        """
        with self.running():
            if self._network is None:
                return GeneralPrefill(self.model, contexts, self.device, added)
            return TunedPrefill(self._network, contexts, self.device, added)

    def pool(self, contexts: list[Ids]) -> Tensor:
        """The mean of each context's last hidden states, BOS included: the one feature that every head sees."""
        order = sorted(range(len(contexts)), key=lambda index: len(contexts[index]))
        means, batch = [], list[Ids]()
        with self.running():
            for index, following in zip(order, [*order[1:], None], strict=True):
                batch.append(contexts[index])
                if following is None or (len(batch) + 1) * len(contexts[following]) > _POOLED_TOKENS_AT_ONCE:
                    means.append(self.prefill(batch).mean_states())
                    batch = []
        return torch.cat(means)[torch.tensor(order).argsort()]

    def read(self, contexts: list[Ids], continuations: Tensor) -> Reading:
        """Follow continuations [contexts, copies, T] token by token."""
        with self.running():
            return read(self.prefill(contexts), continuations)


def _dtype_on(device: torch.device) -> torch.dtype:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32


def around_weights(model: Any, dtype: torch.dtype | None = None) -> Any:
    """New modules around the same weights, or around cast copies. Buffers stay: rotary frequencies need fp32."""
    weights = {id(p): torch.nn.Parameter(p.detach().to(dtype or p.dtype), False) for p in model.parameters()}
    return copy.deepcopy(model, weights)


def _borrowed(model: Any, tokenizer: Any) -> FrozenLM:
    """Freezing it leaves the caller's model as it was."""
    if tokenizer is None:
        raise UserError("a model that is already loaded needs its tokenizer: load_lm(model, tokenizer=tokenizer).")
    return FrozenLM(around_weights(model), Tokens(copy.deepcopy(tokenizer)), model.name_or_path or "your model")


def load_lm(
    name: str | os.PathLike[str] | torch.nn.Module = DEFAULT_LM,
    *,
    tokenizer: Any = None,
    device: str | None = None,
    trust_remote_code: bool = False,
) -> FrozenLM:
    """Load a causal LM once, to pass as `lm` to many calls.

    Args:
        name: A Hugging Face id or a folder. Or a model that you have loaded, which stays as and where it is. Call this
            again after changing its weights.
        tokenizer: That model's tokenizer.
        device: Where it runs. By default, a CUDA GPU if there is one.
        trust_remote_code: Let code that comes with the model run.
    """
    if isinstance(name, torch.nn.Module):
        return _borrowed(name, tokenizer)
    name, target = portable_name(name), pick_device(device)
    model = pretrained_weights(AutoModelForCausalLM, name, trust_remote_code, _dtype_on(target))
    if any(kind.endswith("ForMaskedLM") for kind in model.config.architectures or []):
        raise UserError(f"{name!r} is a masked LM, which cannot write text. Give a causal LM, such as {DEFAULT_LM}.")
    lm = FrozenLM(model.to(target), Tokens.load(name, trust_remote_code), name)
    lm.reload = partial(pretrained_weights, AutoModelForCausalLM, name, trust_remote_code, torch.float32)
    return lm
