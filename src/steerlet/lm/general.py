"""The general path: any causal LM, through its own forward pass. Only this module knows `transformers`' cache.

Contexts are grouped by length and never padded: recurrent models and several attention variants have no way to ignore
padding. A model that returns no cache reads its whole text again at every token.
"""

import copy
import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from steerlet.lm.tokens import Ids

# The cache's keyword differs between versions and models, and an unknown keyword is swallowed in silence.
_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")


class _Group:
    """Rows of equal length, with the cache and the next-token logits that belong to them."""

    def __init__(self, model: Any, tokens: Tensor) -> None:
        self.model = model
        self.tokens = tokens
        accepted = inspect.signature(model.forward).parameters
        self.keyword = next((name for name in _CACHE_KEYWORDS if name in accepted), None)
        self.options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self.cache: Any = None
        self._forward()

    def _forward(self) -> None:
        cached = {self.keyword: self.cache} if self.keyword and self.cache is not None else {}
        output = self.model(
            input_ids=self.tokens[:, -1:] if cached else self.tokens,
            use_cache=self.keyword is not None,
            **cached,
            **self.options,
        )
        self.logits = output.logits[:, -1].float()
        self.cache = next((value for value in output.values() if isinstance(value, Cache)), None)

    def step(self, tokens: Tensor) -> None:
        self.tokens = torch.cat([self.tokens, tokens[:, None]], dim=1)
        self._forward()

    def repeated(self, copies: int) -> "_Group":
        rows = torch.arange(len(self.tokens), device=self.tokens.device).repeat_interleave(copies)
        twin = copy.copy(self)
        twin.tokens, twin.logits, twin.cache = self.tokens[rows], self.logits[rows], copy.deepcopy(self.cache)
        if twin.cache is not None:
            twin.cache.reorder_cache(rows)
        return twin


class GeneralPrefill:
    def __init__(self, model: Any, contexts: list[Ids], device: torch.device) -> None:
        self.model = model
        self.contexts = [torch.tensor(context, device=device) for context in contexts]
        by_length = defaultdict(list)
        for index, context in enumerate(contexts):
            by_length[len(context)].append(index)
        self.members = list(by_length.values())
        self.groups: list[_Group] = []

    def branch(self, copies: int, new_tokens: int) -> "GeneralBranches":
        if not self.groups:
            self.groups = [_Group(self.model, torch.stack([self.contexts[i] for i in m])) for m in self.members]
        rows = [[index * copies + branch for index in members for branch in range(copies)] for members in self.members]
        return GeneralBranches([group.repeated(copies) for group in self.groups], rows)

    def mean_states(self) -> Tensor:
        passes = (self.model.base_model(input_ids=context[None], use_cache=False) for context in self.contexts)
        return torch.cat([output.last_hidden_state.float().mean(1) for output in passes])

    def follow(self, continuations: Tensor) -> "GeneralFollowed":
        return GeneralFollowed(self.model, self.contexts, continuations)


class GeneralBranches:
    def __init__(self, groups: list[_Group], rows: list[list[int]]) -> None:
        self.groups = groups
        self.rows = [torch.tensor(members, device=groups[0].tokens.device) for members in rows]
        self.order = torch.cat(self.rows).argsort()

    def logits(self) -> Tensor:
        return torch.cat([group.logits for group in self.groups])[self.order]

    def step(self, tokens: Tensor) -> None:
        for group, rows in zip(self.groups, self.rows, strict=True):
            group.step(tokens[rows])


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
