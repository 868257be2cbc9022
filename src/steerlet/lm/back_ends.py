"""What the fused and the `transformers` back ends both offer: one prefill for each context, then any number of rows."""

from collections.abc import Callable
from typing import Any, Protocol, Self

import torch
from torch import Tensor


class DecodeState(Protocol):
    """Texts being written. With C copies of each context, row `context · C + copy` is one of them."""

    def logits(self) -> Tensor:
        """Each row's next-token logits [rows, vocabulary], in fp32. The caller may overwrite them."""

    def hidden(self) -> Tensor:
        """The last hidden states [rows, width] behind the logits that were just given."""

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        """Append one token to each row. `added` [rows, width] is added to its embedding."""

    def select(self, rows: Tensor) -> None:
        """Go on with these rows alone, between `logits` and `step`. They may repeat, but contexts keep their order."""


class Gradient(Protocol):
    """A loss's gradient by a cache's keys and values."""

    def norms(self) -> Tensor:
        """[layers, rows]"""


class SteerableCache(Protocol):
    """A cache in which each row has its own keys and values, so that steering can change them.

    It starts with all of each context but the last token, which has been fed.

    Attributes:
        lengths: Each row's tokens in the cache.
        end: The slots before it are filled. Rows are padded on the left, by `most_padding` at most.
        earlier_states: The sum of each row's last hidden states at the start, in fp32.
    """

    lengths: Tensor
    end: int
    most_padding: int
    earlier_states: Tensor

    def feed(self, tokens: Tensor, added: Tensor | None) -> None:
        """Name each row's next token. `added` [rows, width] is added to its embedding."""

    def read(self, beside: Any = None, traces: bool = False) -> tuple[Tensor, Tensor, Any]:
        """The fed tokens' states [rows, 1, width] and logits, and with `traces` what `gradient` needs.

        Until `commit`, they may be read again. The cache `beside` reads them too, and its rows come second.
        """

    def commit(self) -> None:
        """Keep what was last read."""

    def gradient(self, of_logits: Tensor, trace: Any, slots: slice, factors: Tensor | None) -> Gradient:
        """For `slots` of those that are filled, each times its one of `factors` [rows, slots]."""

    def descend(self, gradient: Any, sizes: Tensor) -> None:
        """`sizes` are [layers, rows]."""

    def approach(self, other: Any, shares: Tensor) -> None:
        """Move each row that share of the way to `other`."""

    def tried(self, tokens: Tensor) -> Tensor:
        """The state that each of tokens [rows, T] would have as the next one. Nothing is stored."""

    def followed(self, embedded: Tensor) -> Tensor:
        """The states of embeddings [rows, T, width] that come next in turn. Autograd can follow; nothing is stored."""

    def select(self, rows: Tensor) -> None: ...

    def clone(self) -> Self: ...


class Prefill(Protocol):
    """Contexts that the LM has read. Branching leaves it as it is, so it can be done again and again."""

    def branch(self, copies: int, new_tokens: int) -> DecodeState:
        """`copies` rows for each context, with room for `new_tokens`."""

    def steered(self, copies: int, new_tokens: int, steer: Callable[[SteerableCache], DecodeState]) -> DecodeState:
        """As `branch`, where `steer` makes the state. It may be called for several groups of rows."""

    def states(self) -> Tensor:
        """Each context's last hidden states [contexts, longest, width], and zeros after them."""

    def mean_states(self) -> Tensor:
        """The mean of each context's last hidden states [contexts, width], in fp32."""

    def follow(self, continuations: Tensor) -> "Followed":
        """Read given continuations [contexts, copies, T]."""


class Followed(Protocol):
    """Continuations that the LM has read, a row at a time, because a row's logits are large."""

    def row(self, index: int) -> tuple[Tensor, Tensor]:
        """The state after each token [T, width], and the logits that predicted each token [T, vocabulary]."""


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


def shifted(embedded: Tensor, added: Tensor | None) -> Tensor:
    return embedded if added is None else embedded + added.to(embedded.dtype)
