"""Contexts that the LM has read once, and any number of rows that continue them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steerlet.lm.adapting import can_be_joined, joined_terms
from steerlet.lm.attention import running
from steerlet.lm.cache import JointCache, KVCache
from steerlet.lm.forward import Forward
from steerlet.lm.graphs import StaticStep, has_static_steps
from steerlet.lm.residual import Vectors
from steerlet.tokenization.tokens import Ids

_CPU_LOGITS_AT_ONCE, _GPU_LOGITS_AT_ONCE = 256, 2048  # Positions, each of which has a vocabulary's worth


class DecodeState(Protocol):
    """Texts being generated. With C copies of each context, row `context · C + copy` is one of them."""

    def logits(self) -> Tensor:
        """Each row's next-token logits [rows, vocabulary], in fp32. The caller may overwrite them."""

    def hidden(self) -> Tensor:
        """The last hidden states [rows, width] behind the logits that were just given."""

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        """Append one token to each row. `added` [rows, width] is added to its embedding."""

    def select(self, rows: Tensor) -> None:
        """Go on with these rows alone, between `logits` and `step`. They may repeat, but contexts keep their order."""


class Rows:
    """The `DecodeState` of the LM itself, which guides wrap."""

    def __init__(self, forward: Forward, cache: KVCache, logits: Tensor, states: Tensor, compiles: bool) -> None:
        self.forward, self.cache, self.next_logits, self.states = forward, cache, logits, states
        is_static = has_static_steps(forward, logits.device, compiles)
        self.static = StaticStep(forward, cache, compiles) if is_static else None

    def logits(self) -> Tensor:
        return self.next_logits.to(torch.float32, copy=True)

    def hidden(self) -> Tensor:
        return self.states

    @property
    def can_join(self) -> bool:
        """Whether its step can share a pass with those of other texts."""
        forward = self.forward
        is_plain = forward.shares_contexts and forward.allows_padding and not forward.has_chunks
        return is_plain and self.cache.padding_mask is None and can_be_joined(forward.terms)

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        if not (running.scheduler and added is None and self.can_join and running.scheduler.join(self, tokens)):
            self.step_alone(tokens, added)

    def step_alone(self, tokens: Tensor, added: Tensor | None = None) -> None:
        given = (tokens[:, None], None if added is None else added[:, None])
        if self.static:
            logits, states = self.static(*given)
        else:
            with torch.inference_mode():  # It spares a tenth of the time of a small LM's step on a CPU.
                logits, states = self.forward(self.cache, *given)
        self.next_logits, self.states = logits[:, 0], states[:, 0].clone()

    def select(self, rows: Tensor) -> None:
        self.cache.select(rows)
        if self.static:
            self.static.forget()


def step_together(steps: Sequence[tuple[Rows, Tensor]]) -> None:
    """Append tokens to several batches of one LM, with one read of its weights. Each keeps its own adapters."""
    if len(steps) == 1:
        return steps[0][0].step_alone(steps[0][1])
    batches, tokens = zip(*steps, strict=True)
    for rows in batches:
        rows.static = None
        rows.cache.free_shapes()
    with torch.inference_mode():
        cache = JointCache([rows.cache for rows in batches])
        terms = joined_terms([rows.forward.terms for rows in batches], cache.sizes)
        forward = batches[0].forward.adapted(terms)
        found = forward(cache, torch.cat(tokens)[:, None])
    for rows, logits, states in zip(batches, *(part[:, 0].split(cache.sizes) for part in found), strict=True):
        rows.next_logits, rows.states = logits, states.clone()


def end_turn() -> None:
    """Call it after each token. In a server, other requests then get a token too."""
    if running.scheduler:
        running.scheduler.end_turn()


class Grouped:
    """Several `DecodeState`s as one. Each comes with its rows' places among all the rows."""

    def __init__(self, groups: list[tuple[DecodeState, Tensor]]) -> None:
        self.groups = groups

    def _in_order(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts)[torch.cat([places for _, places in self.groups]).argsort()]

    def logits(self) -> Tensor:
        return self._in_order([group.logits() for group, _ in self.groups])

    def hidden(self) -> Tensor:
        return self._in_order([group.hidden() for group, _ in self.groups])

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        for group, places in self.groups:
            group.step(tokens[places], None if added is None else added[places])

    def select(self, rows: Tensor) -> None:
        before, self.groups = self.groups, []
        for group, places in before:
            kept, own = (rows[:, None] == places).nonzero(as_tuple=True)
            if len(own):
                group.select(own)
                self.groups.append((group, kept))


def grouped(states: Sequence[Any], batches: list[list[int]], copies: int, device: torch.device) -> DecodeState:
    """One state from those of `Forward.batches`."""
    if len(states) == 1:
        return states[0]
    places = ([index * copies + copy for index in members for copy in range(copies)] for members in batches)
    return Grouped([(state, torch.tensor(own, device=device)) for state, own in zip(states, places, strict=True)])


@dataclass(eq=False)
class Prefill:
    """Contexts, which are read when they are first needed. Branching leaves them as they are.

    Attributes:
        added: [contexts, longest, width], which is added to their embeddings.
        vectors: What is added to their residual streams, and to those of the rows that continue them.
    """

    forward: Forward
    contexts: list[Ids]
    device: torch.device
    added: Tensor | None = None
    vectors: Vectors = field(default_factory=dict)
    compiles: bool = False

    @cached_property
    def batches(self) -> list[list[int]]:
        return self.forward.batches(self.contexts)

    @cached_property
    def _read(self) -> list[tuple[KVCache, Tensor, Tensor]]:
        return [
            self.forward.prefill([self.contexts[i] for i in own], self.device, *self.added_to(own))
            for own in self.batches
        ]

    def added_to(self, members: list[int]) -> tuple[Tensor | None, Vectors]:
        """Those contexts' part of `added` and of `vectors`."""
        if len(self.batches) == 1:
            return self.added, self.vectors
        vectors = {layer: x.expand(len(self.contexts), -1)[members] for layer, x in self.vectors.items()}
        return self.added if self.added is None else self.added[members], vectors

    def branch(self, copies: int, new_tokens: int) -> DecodeState:
        """`copies` rows for each context, with room for `new_tokens`."""
        found = []
        for cache, logits, states in self._read:
            logits, last = (part.repeat_interleave(copies, 0) for part in (logits, states[:, -1]))
            found.append(Rows(self.forward, cache.branch(copies, new_tokens), logits, last, self.compiles))
        return grouped(found, self.batches, copies, self.device)

    def _each_states(self) -> list[Tensor]:
        pairs = zip(self.batches, self._read, strict=True)
        found = {index: row for members, (*_, states) in pairs for index, row in zip(members, states, strict=True)}
        return [found[index][-len(ids) :] for index, ids in enumerate(self.contexts)]

    def states(self) -> Tensor:
        """Each context's last hidden states [contexts, longest, width], and zeros after them."""
        return pad_sequence(self._each_states(), batch_first=True)

    def mean_states(self, starts: Sequence[int] | None = None) -> Tensor:
        """[contexts, width], in fp32: the mean of each context's last hidden states, from its one of `starts`."""
        pairs = zip(self._each_states(), starts or [0] * len(self.contexts), strict=True)
        return torch.stack([states[start:].mean(0, dtype=torch.float32) for states, start in pairs])

    def teacher_force(self, continuations: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """For each row of [contexts, copies, T]: its index, the state after each token, and the logits before each."""
        _, copies, length = continuations.shape
        at_once = max((_CPU_LOGITS_AT_ONCE if self.device.type == "cpu" else _GPU_LOGITS_AT_ONCE) // length, 1)
        for members, (cache, first, _) in zip(self.batches, self._read, strict=True):
            tokens = continuations[members].flatten(0, 1)
            for start in range(0, len(tokens), at_once):
                rows, branch = range(start, min(start + at_once, len(tokens))), cache.branch()
                branch.select(torch.arange(rows.start, rows.stop, device=self.device) // copies)
                logits, states = self.forward(branch, tokens[rows.start : rows.stop], logits=length)
                for row, own, after in zip(rows, logits, states, strict=True):
                    context, copy = divmod(row, copies)
                    yield members[context] * copies + copy, after, torch.cat([first[context, None], own[:-1]]).float()
