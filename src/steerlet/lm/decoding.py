"""Contexts that the LM has read once, and any number of rows that continue them."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steerlet.lm.adapting import can_be_joined
from steerlet.lm.cache import KVCache
from steerlet.lm.forward import Forward, Prefilled
from steerlet.lm.graphs import StaticStep, has_static_steps
from steerlet.lm.joint_cache import PagedCache
from steerlet.lm.residual import Vectors
from steerlet.tokenization.tokens import Ids

# For how many positions teacher forcing holds logits at once. Each has a vocabulary's worth.
_CPU_LOGITS_AT_ONCE = 256
_GPU_LOGITS_AT_ONCE = 2048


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


class Scheduler(Protocol):
    """What lets a server's requests take turns on one thread."""

    def join(self, batch: "Rows", tokens: Tensor) -> bool:
        """Wait for a step that is shared with other requests, and say whether it was taken."""

    def end_turn(self) -> None:
        """Give way to the other requests, unless `join` just did."""


class _Turns(threading.local):
    """The scheduler of the request that this thread is working on. Outside a server there is none."""

    scheduler: Scheduler | None = None


turns = _Turns()


def end_turn() -> None:
    """Let a server's other requests have a token too. Call it after each token."""
    if turns.scheduler:
        turns.scheduler.end_turn()


class Rows:
    """The `DecodeState` of the LM itself, which guides wrap.

    Attributes:
        static: Its step as a CUDA graph or as compiled code, where it has one.
        paged: Where its keys and values are, while it shares its steps with other batches.
    """

    def __init__(self, forward: Forward, cache: KVCache, logits: Tensor, states: Tensor, compiles: bool) -> None:
        self.forward = forward
        self.cache = cache
        self.next_logits = logits
        self.states = states
        self.paged: PagedCache | None = None
        self.static: StaticStep | None = None
        if has_static_steps(forward, logits.device, compiles):
            self.static = StaticStep(forward, cache, compiles)

    def logits(self) -> Tensor:
        return self.next_logits.to(torch.float32, copy=True)

    def hidden(self) -> Tensor:
        return self.states

    @property
    def can_join(self) -> bool:
        """Whether its step can share a pass with those of other texts."""
        forward = self.forward
        family_allows = forward.shares_contexts and forward.allows_padding and not forward.has_chunks
        return family_allows and self.cache.padding_mask is None and can_be_joined(forward.terms)

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        has_joined = False
        if turns.scheduler and added is None and self.can_join:
            has_joined = turns.scheduler.join(self, tokens)
        if not has_joined:
            self.step_alone(tokens, added)

    def step_alone(self, tokens: Tensor, added: Tensor | None = None) -> None:
        """`step`, in a pass of its own."""
        self._leave_pages()
        tokens = tokens[:, None]
        if added is not None:
            added = added[:, None]
        if self.static:
            logits, states = self.static(tokens, added)
        else:
            with torch.inference_mode():  # It spares a tenth of the time of a small LM's step on a CPU.
                logits, states = self.forward(self.cache, tokens, added)
        self.next_logits = logits[:, 0]
        self.states = states[:, 0].clone()  # Autograd can use a copy, and no inference tensor.

    def select(self, rows: Tensor) -> None:
        self._leave_pages()
        self.cache.select(rows)
        if self.static:
            self.static.forget()

    def _leave_pages(self) -> None:
        if self.paged:
            self.paged.move_out()
            self.paged = None


class Grouped:
    """Several `DecodeState`s as one. Each comes with its rows' places among all the rows."""

    def __init__(self, groups: list[tuple[DecodeState, Tensor]]) -> None:
        self.groups = groups

    def _in_order(self, parts: list[Tensor]) -> Tensor:
        """A tensor from each group, as one whose rows are in their places."""
        places = torch.cat([places for _, places in self.groups])
        return torch.cat(parts)[places.argsort()]

    def logits(self) -> Tensor:
        return self._in_order([group.logits() for group, _ in self.groups])

    def hidden(self) -> Tensor:
        return self._in_order([group.hidden() for group, _ in self.groups])

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        for group, places in self.groups:
            group.step(tokens[places], None if added is None else added[places])

    def select(self, rows: Tensor) -> None:
        remaining = []
        for group, places in self.groups:
            is_match = rows[:, None] == places  # [selected rows, the group's rows]
            new_places, rows_in_group = is_match.nonzero(as_tuple=True)
            if len(rows_in_group):
                group.select(rows_in_group)
                remaining.append((group, new_places))
        self.groups = remaining


def grouped(states: Sequence[DecodeState], batches: list[list[int]], copies: int, device: torch.device) -> DecodeState:
    """One state, from a state for each of `Forward.batches`."""
    if len(states) == 1:
        return states[0]
    groups = []
    for state, members in zip(states, batches, strict=True):
        places: list[int] = []
        for context in members:
            places += range(context * copies, (context + 1) * copies)
        groups.append((state, torch.tensor(places, device=device)))
    return Grouped(groups)


class Additions(NamedTuple):
    """What guides add to some contexts: to their embeddings, and to their residual streams."""

    added: Tensor | None
    vectors: Vectors


class ForcedRow(NamedTuple):
    """A teacher-forced row: its index, the state after each token [T, width], and the logits before each, in fp32."""

    row: int
    states: Tensor
    logits: Tensor


@dataclass(eq=False)
class Prefill:
    """Contexts, which the LM reads when they are first needed. Branching leaves them as they are.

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
        """The indices of the contexts that are read together."""
        return self.forward.batches(self.contexts)

    @cached_property
    def _prefilled(self) -> list[Prefilled]:
        """What the LM made of each batch."""
        prefilled = []
        for members in self.batches:
            contexts = [self.contexts[index] for index in members]
            added, vectors = self.added_to(members)
            prefilled.append(self.forward.prefill(contexts, self.device, added, vectors))
        return prefilled

    def added_to(self, members: list[int]) -> Additions:
        """One batch's part of `added` and of `vectors`."""
        if len(self.batches) == 1:
            return Additions(self.added, self.vectors)
        vectors = {}
        for layer, vector in self.vectors.items():
            vectors[layer] = vector.expand(len(self.contexts), -1)[members]
        added = None if self.added is None else self.added[members]
        return Additions(added, vectors)

    def branch(self, copies: int, new_tokens: int) -> DecodeState:
        """`copies` rows for each context, with room for `new_tokens`."""
        branches = []
        for cache, logits, states in self._prefilled:
            row_logits = logits.repeat_interleave(copies, 0)
            row_states = states[:, -1].repeat_interleave(copies, 0)
            branches.append(Rows(self.forward, cache.branch(copies, new_tokens), row_logits, row_states, self.compiles))
        return grouped(branches, self.batches, copies, self.device)

    def _each_states(self) -> list[Tensor]:
        """[its length, width] for each context."""
        by_context: dict[int, Tensor] = {}
        for members, prefilled in zip(self.batches, self._prefilled, strict=True):
            by_context.update(zip(members, prefilled.states, strict=True))
        return [by_context[index][-len(ids) :] for index, ids in enumerate(self.contexts)]

    def states(self) -> Tensor:
        """Each context's last hidden states [contexts, longest, width], and zeros after them."""
        return pad_sequence(self._each_states(), batch_first=True)

    def mean_states(self, starts: Sequence[int] | None = None) -> Tensor:
        """[contexts, width], in fp32: the mean of each context's last hidden states, from its one of `starts`."""
        if not starts:
            starts = [0] * len(self.contexts)
        means = []
        for states, start in zip(self._each_states(), starts, strict=True):
            means.append(states[start:].mean(0, dtype=torch.float32))
        return torch.stack(means)

    def teacher_force(self, continuations: Tensor) -> Iterator[ForcedRow]:
        """Read continuations [contexts, copies, T], a few rows at a time."""
        _, copies, length = continuations.shape
        most_logits = _CPU_LOGITS_AT_ONCE if self.device.type == "cpu" else _GPU_LOGITS_AT_ONCE
        at_once = max(most_logits // length, 1)
        for members, prefilled in zip(self.batches, self._prefilled, strict=True):
            tokens = continuations[members].flatten(0, 1)  # [rows, T]
            for start in range(0, len(tokens), at_once):
                end = min(start + at_once, len(tokens))
                branch = prefilled.cache.branch()
                branch.select(torch.arange(start, end, device=self.device) // copies)
                logits, states = self.forward(branch, tokens[start:end], logits=length)
                for row, logits_after, row_states in zip(range(start, end), logits, states, strict=True):
                    context, copy = divmod(row, copies)
                    logits_before = torch.cat([prefilled.logits[context, None], logits_after[:-1]])
                    yield ForcedRow(members[context] * copies + copy, row_states, logits_before.float())
