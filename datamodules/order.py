"""The order in which a run sees its examples.

An indexed corpus is one endless sequence, the same on every rank. A batch takes the next examples from it, and each
rank keeps its share. In a stream each rank has an endless sequence of its own: see shares.py. Either way ranks take
equal numbers of steps whatever the files' sizes, and a run can go on with another number of them. A batch may span an
epoch's end: no example is dropped to fill it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Example = dict[str, Any]


@dataclass(frozen=True)
class Place:
    """Where a block of an indexed corpus starts. Each epoch is one block."""

    epoch: int = 0


@dataclass(frozen=True)
class Position:
    """The next example is the block's `offset`th visit. No place means the start of the run."""

    place: Any = None  # A Place, or a Share
    offset: int = 0


@dataclass(frozen=True)
class Block:
    """Examples that are shuffled together. It is never empty."""

    place: Any
    examples: Any
    order: Sequence[int]
    start: int = 0  # The visits that another rank has made


Blocks = Callable[[Any], Iterator[Block]]


@dataclass(frozen=True)
class ExampleRef:
    block: Block
    index: int

    def load(self) -> Example:
        return {"epoch": self.block.place.epoch, **self.block.examples[int(self.block.order[self.index])]}


def visited(offset: int, count: int, reuse: int, span: int) -> int:
    """Which of `count` examples the `offset`th visit is to, when each run of `span` is gone through `reuse` times."""
    start = offset // (span * reuse) * span
    return start + (offset - start * reuse) % min(span, count - start)


def batches(
    blocks: Blocks, start: Position, size: int, reuse: int, span: int
) -> Iterator[tuple[list[ExampleRef], Position]]:
    """Each batch of all ranks together, and the position after it."""
    remaining = blocks(start.place)
    offset = max(start.offset, (block := next(remaining)).start)
    if offset >= len(block.order) * reuse:  # The release that stored the position cut more examples from this block.
        offset = (block := next(remaining)).start
    while True:
        visits = []
        for _ in range(size):
            visits.append(ExampleRef(block, visited(offset, len(block.order), reuse, span)))
            offset += 1
            if offset == len(block.order) * reuse:
                offset = (block := next(remaining)).start
        yield visits, Position(block.place, offset)
