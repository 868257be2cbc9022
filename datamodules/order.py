"""The order in which a run sees its examples.

Examples come in blocks, each of which is shuffled. A visit is one use of an example in a batch; with `reuse`, an
example gets several.

An indexed corpus is one endless sequence of blocks, the same on every rank. A batch takes the next visits from it, and
each rank keeps its slice. In a stream each rank has an endless sequence of its own: see shares.py. Either way ranks
take equal numbers of steps whatever the files' sizes, and a run can go on with another number of them. A batch may span
an epoch's end: no example is dropped to fill it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

Example = dict[str, Any]


class BlockStart(Protocol):
    """All that is needed to make a block again, and those after it: an `EpochStart`, or a stream's `Share`."""

    @property
    def epoch(self) -> int:
        """The earliest epoch that is not finished."""

    def as_stored(self) -> dict[str, Any]:
        """The plain values that a checkpoint holds."""


@dataclass(frozen=True)
class EpochStart:
    """The start of an epoch. In an indexed corpus each epoch is one block."""

    epoch: int = 0

    def as_stored(self) -> dict[str, Any]:
        return {"epoch": self.epoch}


@dataclass(frozen=True)
class Position:
    """Where a run is: its next visit is the `offset`th of the block at `place`. No place means the run's start."""

    place: BlockStart | None = None
    offset: int = 0

    @property
    def epoch(self) -> int:
        return self.place.epoch if self.place else 0

    def as_stored(self) -> dict[str, Any]:
        place = self.place.as_stored() if self.place else None
        return {"place": place, "offset": self.offset}


@dataclass(frozen=True)
class Block:
    """Examples that are shuffled together. It is never empty.

    Attributes:
        place: Where it starts.
        examples: Anything that gives an example for an index, such as a list or a `datasets` table.
        order: The indices of the examples to visit.
        visits_done: The visits that were made by another rank, before a resume dealt the block to this one.
    """

    place: BlockStart
    examples: Any
    order: Sequence[int]
    visits_done: int = 0


#: Gives the endless sequence of blocks from a `BlockStart` on, or for None from the run's start.
Blocks = Callable[[Any], Iterator[Block]]


@dataclass(frozen=True)
class Visit:
    """The `index`th example in a block's order. It is loaded only by the rank that trains on it."""

    block: Block
    index: int

    def load(self) -> Example:
        row = int(self.block.order[self.index])
        return {"epoch": self.block.place.epoch, **self.block.examples[row]}


class PlannedBatch(NamedTuple):
    """The visits of a batch, and the position after it."""

    visits: list[Visit]
    position: Position


def visited(offset: int, count: int, reuse: int, span: int) -> int:
    """Which of `count` examples the `offset`th visit is to, when each run of `span` is gone through `reuse` times."""
    runs_done = offset // (span * reuse)
    run_start = runs_done * span
    run_length = min(span, count - run_start)  # The last run may be short.
    visits_in_run = offset - run_start * reuse
    return run_start + visits_in_run % run_length


def planned_batches(blocks: Blocks, start: Position, size: int, reuse: int, span: int) -> Iterator[PlannedBatch]:
    """The endless sequence of batches of `size` visits, from `start` on."""
    remaining = blocks(start.place)
    block = next(remaining)
    offset = max(start.offset, block.visits_done)
    if offset >= len(block.order) * reuse:  # The release that stored the position cut more examples from this block.
        block = next(remaining)
        offset = block.visits_done
    while True:
        visits = []
        for _ in range(size):
            visits.append(Visit(block, visited(offset, len(block.order), reuse, span)))
            offset += 1
            if offset == len(block.order) * reuse:
                block = next(remaining)
                offset = block.visits_done
        yield PlannedBatch(visits, Position(block.place, offset))
