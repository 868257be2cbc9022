"""What the tuned and the general path both offer: one prefill for each context, then any number of branches."""

from typing import Protocol

from torch import Tensor


class Branches(Protocol):
    """Texts being written. With C branches for each context, row `context · C + branch` is one of them."""

    def logits(self) -> Tensor:
        """Each row's next-token logits [rows, vocabulary], in fp32. The caller may overwrite them."""

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        """Append one token to each row. `added` [rows, width] is added to its embedding."""

    def select(self, rows: Tensor) -> None:
        """Go on with these rows alone, between `logits` and `step`. They may repeat, but contexts keep their order."""


class Trunk(Protocol):
    """What the decoding loop starts from. Branching leaves it as it is, so it can be done again and again."""

    def branch(self, copies: int, new_tokens: int) -> Branches:
        """`copies` branches for each context, with room for `new_tokens`."""


class Prefill(Trunk, Protocol):
    """Contexts that the LM has read."""

    def mean_states(self) -> Tensor:
        """The mean of each context's last hidden states [contexts, width], in fp32."""

    def follow(self, continuations: Tensor) -> "Followed":
        """Read given continuations [contexts, copies, T]."""


class Followed(Protocol):
    """Continuations that the LM has read, a row at a time, because a row's logits are large."""

    def row(self, index: int) -> tuple[Tensor, Tensor]:
        """The state after each token [T, width], and the logits that predicted each token [T, vocabulary]."""


def shifted(embedded: Tensor, added: Tensor | None) -> Tensor:
    return embedded if added is None else embedded + added.to(embedded.dtype)
