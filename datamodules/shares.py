"""What each rank has left to read of a stream, and how that is dealt out again when the number of ranks changes.

A corpus is cut into parts that can be read alone (data/parts.py). The parts of all epochs are numbered on and on: with
100 parts, number 205 is the sixth in the order of the third epoch. Four things are built on those numbers:

- A cursor is a place in one part: the rows that are left of it.
- A span is the rows that a cursor has passed over.
- A block is a few hundred documents whose examples are shuffled together. It is stored as its spans, and so, unlike a
  shuffle buffer, it can be read again after a resume.
- A share is all that one rank has left: its unfinished blocks, its cursors, and its turn of the parts to come.

A checkpoint holds every rank's share. stream.py reads one.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count, takewhile
from typing import Any, NamedTuple, Self

from steerlet.data.documents import SkipCounter

# With fewer parts than this for each rank, ranks take turns by rows. Stored positions depend on it.
_LEAST_PARTS_OF_A_RANK = 8


class Cursor(NamedTuple):
    """The rows that are left of a part: those from `row` on whose index is `remainder` modulo `modulus`.

    The modulus is 1 where a rank has the whole part, and otherwise the number of ranks that take turns in it.
    """

    part_number: int
    row: int = 0
    remainder: int = 0
    modulus: int = 1

    def epoch(self, parts_in_epoch: int) -> int:
        return self.part_number // parts_in_epoch


class Span(NamedTuple):
    """The rows of the cursor `start` that lie before the row `end`."""

    start: Cursor
    end: int

    def as_stored(self) -> list[int]:
        return [*self.start, self.end]

    @classmethod
    def from_stored(cls, numbers: list[int]) -> Self:
        *start, end = numbers
        return cls(Cursor(*start), end)


class UnfinishedBlock(NamedTuple):
    """A block, as the spans of its rows, which are all of one epoch. `visits_done` were made by another rank."""

    spans: list[Span]
    visits_done: int = 0

    def epoch(self, parts_in_epoch: int) -> int:
        return self.spans[0].start.epoch(parts_in_epoch)

    def as_stored(self) -> dict[str, Any]:
        return {"spans": [span.as_stored() for span in self.spans], "offset": self.visits_done}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        return cls([Span.from_stored(numbers) for numbers in stored["spans"]], stored["offset"])


@dataclass(frozen=True)
class Share:
    """What one rank has left of a stream.

    Attributes:
        rank: The rank that it belongs to, of `ranks`.
        epoch: The earliest epoch that it has not finished.
        blocks: The blocks that are read but not finished, the current one first. Only a resume leaves several.
        cursors: The parts that it has begun, or that a resume dealt it.
        next_part_number: It has taken all of its own parts below this number.
        documents: How many training documents it has read in the first epoch.
        tally: The rows that it has skipped in the first epoch. Later epochs would count them again.
    """

    rank: int
    ranks: int
    epoch: int = 0
    blocks: list[UnfinishedBlock] = field(default_factory=list)
    cursors: list[Cursor] = field(default_factory=list)
    next_part_number: int = 0
    documents: int = 0
    tally: dict[str, int] = field(default_factory=dict)

    def parts_to_come(self, parts_in_epoch: int) -> Iterator[Cursor]:
        """A cursor for each part that this rank is yet to take, without end."""
        if parts_in_epoch >= _LEAST_PARTS_OF_A_RANK * self.ranks:
            # Ranks take whole parts in turn.
            first = self.next_part_number + (self.rank - self.next_part_number) % self.ranks
            for part_number in count(first, self.ranks):
                yield Cursor(part_number)
        else:
            # Every rank opens each part, and parses only its turn of the rows. The turn shifts with the part and the
            # epoch, or rank 0 would get the first row of every part, and a rank the same rows in every epoch.
            for part_number in count(self.next_part_number):
                epoch, index_in_epoch = divmod(part_number, parts_in_epoch)
                remainder = (self.rank + epoch + index_in_epoch) % self.ranks
                yield Cursor(part_number, remainder=remainder, modulus=self.ranks)

    def as_stored(self) -> dict[str, Any]:
        return {
            "rank": self.rank,
            "ranks": self.ranks,
            "epoch": self.epoch,
            "blocks": [block.as_stored() for block in self.blocks],
            "lanes": [list(cursor) for cursor in self.cursors],
            "next": self.next_part_number,
            "documents": self.documents,
            "tally": dict(self.tally),
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        return cls(
            rank=stored["rank"],
            ranks=stored["ranks"],
            epoch=stored["epoch"],
            blocks=[UnfinishedBlock.from_stored(block) for block in stored["blocks"]],
            cursors=[Cursor(*numbers) for numbers in stored["lanes"]],
            next_part_number=stored["next"],
            documents=stored["documents"],
            tally=stored["tally"],
        )

    def after_visits(self, visits: int) -> Self:
        """The same share, with its current block marked as having had so many visits. With 0 it stays as it is."""
        if not (visits and self.blocks):
            return self
        current, *later = self.blocks
        return replace(self, blocks=[current._replace(visits_done=visits), *later])


def dealt_again(shares: list[Share], parts_in_epoch: int, rank: int, ranks: int) -> Share:
    """One new rank's share of all that the former ranks had left in `shares`."""
    # The new ranks take turns from the furthest part that any former rank has reached.
    frontier = max(share.next_part_number for share in shares)
    blocks = []
    cursors = []
    tally = SkipCounter()
    for share in shares:
        blocks += share.blocks
        cursors += share.cursors
        # A slower rank also leaves the parts that it had yet to take below the frontier.
        cursors += takewhile(lambda cursor: cursor.part_number < frontier, share.parts_to_come(parts_in_epoch))
        tally += SkipCounter(share.tally)

    new_share = Share(
        rank,
        ranks,
        epoch=min(share.epoch for share in shares),
        blocks=blocks[rank::ranks],
        cursors=sorted(cursors)[rank::ranks],
        next_part_number=frontier,
    )
    if rank > 0:
        return new_share
    # Counts are summed over ranks, so only the first takes over the former ones.
    return replace(new_share, tally=dict(tally), documents=sum(share.documents for share in shares))
