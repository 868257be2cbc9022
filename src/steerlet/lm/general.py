"""The general path: any causal LM, through its own forward pass. Only this module knows `transformers`' cache.

Contexts are grouped by length and never padded: recurrent models and several attention variants have no way to ignore
padding. A model that returns no cache reads its whole text again at every token.
"""

import copy
import inspect
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from steerlet.lm.paths import shifted
from steerlet.lm.tokens import Ids

# The cache's keyword differs between versions and models, and an unknown keyword is swallowed in silence.
_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")


class CachedRows:
    """Rows of equal length that a model reads piece by piece. The model may be an LM or only its backbone."""

    def __init__(self, model: Any) -> None:
        self.model = model
        accepted = inspect.signature(model.forward).parameters
        self.keyword = next((name for name in _CACHE_KEYWORDS if name in accepted), None)
        self.options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self.cache: Any = None
        self.inputs: Tensor | None = None  # Kept only where the model gives no cache

    def read(self, tokens: Tensor, added: Tensor | None = None) -> Any:
        """Append tokens [rows, T], and give the model's output. `added` comes with every piece or with none."""
        given = tokens if added is None else shifted(self.model.get_input_embeddings()(tokens), added)
        given = given if self.inputs is None else torch.cat([self.inputs, given], dim=1)
        arguments = {"input_ids" if added is None else "inputs_embeds": given, **self.options}
        cached = {self.keyword: self.cache} if self.keyword and self.cache is not None else {}
        output = self.model(use_cache=self.keyword is not None, **arguments, **cached)
        self.cache = next((value for value in output.values() if isinstance(value, Cache)), None)
        self.inputs = given if self.cache is None else None
        return output

    def select(self, rows: Tensor) -> None:
        if self.inputs is None:
            self.cache.reorder_cache(rows)
        else:
            self.inputs = self.inputs[rows]

    def repeated(self, rows: Tensor) -> "CachedRows":
        twin = copy.copy(self)
        twin.cache = copy.deepcopy(self.cache)
        twin.select(rows)
        return twin


@dataclass
class _Group:
    """Rows of equal length, their places among all the rows, and their next-token logits."""

    reader: CachedRows
    places: Tensor
    logits: Tensor


class GeneralPrefill:
    def __init__(self, model: Any, contexts: list[Ids], device: torch.device, added: Tensor | None) -> None:
        self.model, self.device, self.added = model, device, added
        self.contexts = [torch.tensor(context, device=device) for context in contexts]

    @cached_property
    def _groups(self) -> list[_Group]:
        by_length = defaultdict(list)
        for index, context in enumerate(self.contexts):
            by_length[len(context)].append(index)
        groups = []
        for length, members in by_length.items():
            reader, added = CachedRows(self.model), None if self.added is None else self.added[members, :length]
            logits = reader.read(torch.stack([self.contexts[index] for index in members]), added).logits[:, -1]
            groups.append(_Group(reader, torch.tensor(members, device=self.device), logits.float()))
        return groups

    def branch(self, copies: int, new_tokens: int) -> "GeneralBranches":
        groups = []
        for group in self._groups:
            rows = torch.arange(len(group.places), device=self.device).repeat_interleave(copies)
            places = (group.places[:, None] * copies + torch.arange(copies, device=self.device)).flatten()
            groups.append(_Group(group.reader.repeated(rows), places, group.logits[rows]))
        return GeneralBranches(groups)

    def mean_states(self) -> Tensor:
        passes = (self.model.base_model(input_ids=context[None], use_cache=False) for context in self.contexts)
        return torch.cat([output.last_hidden_state.float().mean(1) for output in passes])

    def follow(self, continuations: Tensor) -> "GeneralFollowed":
        return GeneralFollowed(self.model, self.contexts, continuations)


class GeneralBranches:
    def __init__(self, groups: list[_Group]) -> None:
        self.groups = groups

    def logits(self) -> Tensor:
        order = torch.cat([group.places for group in self.groups]).argsort()
        return torch.cat([group.logits for group in self.groups])[order]

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        for group in self.groups:
            output = group.reader.read(tokens[group.places, None], None if added is None else added[group.places, None])
            group.logits = output.logits[:, -1].float()

    def select(self, rows: Tensor) -> None:
        for group in self.groups:
            group.places, own = (rows[:, None] == group.places).nonzero(as_tuple=True)
            if len(own):
                group.reader.select(own)
        self.groups = [group for group in self.groups if len(group.places)]


class GeneralFollowed:
    def __init__(self, model: Any, contexts: list[Tensor], continuations: Tensor) -> None:
        self.model = model
        self.contexts = contexts
        self.continuations = continuations

    def row(self, index: int) -> tuple[Tensor, Tensor]:
        context, branch = divmod(index, self.continuations.shape[1])
        start = len(self.contexts[context])
        tokens = torch.cat([self.contexts[context], self.continuations[context, branch]])[None]
        output = self.model(input_ids=tokens, use_cache=False, output_hidden_states=True)
        return output.hidden_states[-1][0, start:], output.logits[0, start - 1 : -1].float()
