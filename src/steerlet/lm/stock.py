"""The `transformers` back end: any causal LM, through its own forward pass.

Contexts are grouped by length and never padded: recurrent models and several attention variants have no way to ignore
padding.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steerlet.lm.autograd_cache import AutogradCache
from steerlet.lm.back_ends import DecodeState, Grouped, SteerableCache
from steerlet.lm.stock_cache import CachedRows, with_top_layer
from steerlet.lm.tokens import Ids


class StockPrefill:
    def __init__(self, model: Any, contexts: list[Ids], device: torch.device, added: Tensor | None) -> None:
        self.model, self.device, self.added = model, device, added
        self.contexts = [torch.tensor(context, device=device) for context in contexts]
        by_length = defaultdict(list)
        for index, context in enumerate(contexts):
            by_length[len(context)].append(index)
        self.groups = list(by_length.values())

    def _given(self, members: list[int]) -> tuple[Tensor, Tensor | None]:
        tokens = torch.stack([self.contexts[index] for index in members])
        return tokens, None if self.added is None else self.added[members, : tokens.shape[1]]

    @cached_property
    def _read(self) -> list["_EqualRows"]:
        readers = [(CachedRows(self.model), members) for members in self.groups]
        return [_EqualRows(one, *one.predict(*self._given(members))) for one, members in readers]

    def _grouped(self, parts: list[Any], copies: int) -> DecodeState:
        if len(parts) == 1:
            return parts[0]
        places = [[index * copies + copy for index in members for copy in range(copies)] for members in self.groups]
        return Grouped(list(zip(parts, (torch.tensor(own, device=self.device) for own in places), strict=True)))

    def branch(self, copies: int, new_tokens: int) -> DecodeState:
        return self._grouped([group.repeated(copies) for group in self._read], copies)

    def steered(self, copies: int, new_tokens: int, steer: Callable[[SteerableCache], DecodeState]) -> DecodeState:
        caches = (AutogradCache(self.model, *self._given(members), copies) for members in self.groups)
        return self._grouped(list(map(steer, caches)), copies)

    def _each_states(self) -> Iterator[Tensor]:
        for ids in self.contexts:
            yield with_top_layer(self.model.base_model, input_ids=ids[None], use_cache=False)[1].to(self.device)

    def states(self) -> Tensor:
        return pad_sequence([states[0] for states in self._each_states()], batch_first=True)

    def mean_states(self) -> Tensor:
        return torch.cat([states.float().mean(1) for states in self._each_states()])

    def follow(self, continuations: Tensor) -> "StockFollowed":
        return StockFollowed(self.model, self.contexts, continuations)


class _EqualRows:
    """Rows whose texts are equally long."""

    def __init__(self, reader: CachedRows, logits: Tensor, states: Tensor) -> None:
        self.reader, self.next, self.states = reader, logits, states

    def repeated(self, copies: int) -> "_EqualRows":
        rows = torch.arange(len(self.next), device=self.next.device).repeat_interleave(copies)
        return _EqualRows(self.reader.fork(rows), self.next[rows], self.states[rows])

    def logits(self) -> Tensor:
        return self.next.clone()

    def hidden(self) -> Tensor:
        return self.states

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.next, self.states = self.reader.predict(tokens[:, None], None if added is None else added[:, None])

    def select(self, rows: Tensor) -> None:
        self.reader.select(rows)


class StockFollowed:
    def __init__(self, model: Any, contexts: list[Tensor], continuations: Tensor) -> None:
        self.model = model
        self.contexts = contexts
        self.continuations = continuations

    def row(self, index: int) -> tuple[Tensor, Tensor]:
        context, branch = divmod(index, self.continuations.shape[1])
        start = len(self.contexts[context])
        tokens = torch.cat([self.contexts[context], self.continuations[context, branch]])[None]
        output, states = with_top_layer(self.model, input_ids=tokens, use_cache=False)
        return states[0, start:], output.logits[0, start - 1 : -1].float()
