"""A stream of which each rank reads and tokenises only its own share.

The parts of all epochs are numbered on and on, each epoch in an order that spans the corpus, and are dealt to the ranks
in turn. Where parts are too few for that, every rank opens each, and parses only its own rows of it. A rank reads
several parts at once, a row from each, and shuffles a block of documents' examples by a keyed draw. Unlike a shuffle
buffer, that can be replayed: a block is the rows that it spans.

A checkpoint holds every rank's share. On another number of ranks, all that they have left is dealt out again.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import count, islice
from typing import Any, NamedTuple

from steerlet.data.corpus import Corpus
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.parts import Parts
from steerlet.data.rows import Row
from steerlet.data.splits import HashSplit
from steerlet.datamodules.order import Block, Example, Place, Position
from steerlet.errors import DataError
from steerlet.keys import permutation

# Stored positions depend on these. An open shard of the Hub holds a row group in memory.
_OPEN_PARTS, _OPEN_REMOTE_PARTS, _LEAST_PARTS_OF_A_RANK = 32, 8, 8
_BLOCK_CHARACTERS = 2**25


class PartCursor(NamedTuple):
    """Of the `number`th part, the rows from `row` on whose place is `remainder` modulo `modulus`."""

    number: int
    row: int = 0
    remainder: int = 0
    modulus: int = 1


@dataclass(frozen=True)
class Share:
    """What one rank has left, in plain values.

    Attributes:
        epoch: The earliest that it has not finished.
        blocks: Those that are begun, its current one first. Each has `spans`, as [*lane, end], and an `offset`.
        lanes: The parts that are begun, or that a resume dealt it.
        next: It has taken all its own parts below this number.
        documents: How many it has read in the first epoch, whose skipped rows are in `tally`.
    """

    rank: int
    ranks: int
    epoch: int = 0
    blocks: list[dict[str, Any]] = field(default_factory=list)
    lanes: list[list[int]] = field(default_factory=list)
    next: int = 0
    documents: int = 0
    tally: dict[str, int] = field(default_factory=dict)


def _dealt(share: Share, parts: int) -> Iterator[PartCursor]:
    rank, ranks = share.rank, share.ranks
    if parts < _LEAST_PARTS_OF_A_RANK * ranks:
        return (
            PartCursor(number, 0, (rank + sum(divmod(number, parts))) % ranks, ranks) for number in count(share.next)
        )
    return map(PartCursor, count(share.next + (rank - share.next) % ranks, ranks))


def dealt_again(positions: list[Position], parts: int, rank: int, ranks: int) -> Position:
    """One rank's part of what others had left."""
    shares: list[Any] = [position.place for position in positions]
    frontier, blocks, lanes = max(share.next for share in shares), [], []
    for position, share in zip(positions, shares, strict=True):
        blocks += [{**x, "offset": position.offset or x["offset"]} for x in share.blocks[:1]] + share.blocks[1:]
        lanes += share.lanes
        for lane in _dealt(share, parts):
            if lane.number >= frontier:
                break
            lanes.append(list(lane))
    own = Share(rank, ranks, min(x.epoch for x in shares), blocks[rank::ranks], sorted(lanes)[rank::ranks], frontier)
    tally, documents = sum((SkipCounter(x.tally) for x in shares), SkipCounter()), sum(x.documents for x in shares)
    return Position(own if rank else replace(own, tally=dict(tally), documents=documents))


class Cursors:
    """The parts that a rank has open, which are all of one epoch."""

    def __init__(self, corpus: Corpus, parts: Parts, seed: int, share: Share) -> None:
        self.parts, self.seed, self.width = parts, seed, _OPEN_REMOTE_PARTS if corpus.is_on_hub else _OPEN_PARTS
        self.waiting, self.next = deque(PartCursor(*lane) for lane in share.lanes), share.next
        self.corpus, self._shard = corpus, lru_cache(2 * _OPEN_PARTS)(lambda number: parts.shard(self._part(number)))
        self.coming = _dealt(share, len(parts))
        self.open: deque[tuple[PartCursor, Iterator[tuple[int, Row]]]] = deque()

    def _part(self, number: int) -> int:
        epoch, number = divmod(number, len(self.parts))
        return self.parts.spread((self.seed, epoch), number)

    def document(self, lane: PartCursor, row: Row, tally: SkipCounter) -> Document | None:
        return self.corpus.document(self._shard(lane.number), row, tally)

    def rows(self, lane: PartCursor, end: int | None = None) -> Iterator[tuple[int, Row]]:
        first = lane.row + (lane.remainder - lane.row) % lane.modulus
        return islice(enumerate(self.parts.rows(self._part(lane.number))), first, end, lane.modulus)

    def _head(self) -> PartCursor:
        if not self.waiting:
            self.waiting.append(next(self.coming))
            self.next = self.waiting[0].number + 1
        return self.waiting[0]

    @property
    def epoch(self) -> int:
        return (self.open[0][0] if self.open else self._head()).number // len(self.parts)

    @property
    def state(self) -> dict[str, Any]:
        return {"lanes": [list(lane) for lane in (*(x for x, _ in self.open), *self.waiting)], "next": self.next}

    def __iter__(self) -> Iterator[tuple[PartCursor, int, Row]]:
        """To the epoch's end: a row from each in turn, with its lane as it was, and its place in the part."""
        epoch = self.epoch
        while True:
            while len(self.open) < self.width and self._head().number // len(self.parts) == epoch:
                self.open.append((lane := self.waiting.popleft(), self.rows(lane)))
            if not self.open:
                return
            lane, rows = self.open.popleft()
            if found := next(rows, None):
                self.open.append((lane._replace(row=found[0] + 1), rows))
                yield lane, *found


@dataclass(frozen=True)
class ShardedStream:
    corpus: Corpus
    parts: Parts
    split: HashSplit
    cut: Callable[[Iterable[Document], SkipCounter], Iterator[Example]]
    block_documents: int
    seed: int
    too_short: Callable[[SkipCounter], DataError]
    ranks: Callable[[], tuple[int, int]]

    def _document(self, lanes: Cursors, lane: PartCursor, row: Row, tally: SkipCounter) -> list[Document]:
        document = lanes.document(lane, row, tally)
        return [document] if document and self.split(document.identity()) == "train" else []

    def _take(self, lanes: Cursors, tally: SkipCounter) -> tuple[list[list[int]], list[Document]]:
        """A block's spans, and their training documents, one span's after another's."""
        spans: dict[tuple[int, ...], tuple[list[int], list[Document]]] = {}
        taken = characters = 0
        for lane, place, row in lanes:
            span, documents = spans.setdefault(lane._replace(row=0), ([*lane, 0], []))
            span[-1], found = place + 1, self._document(lanes, lane, row, tally)
            documents += found
            taken, characters = taken + len(found), characters + sum(len(one.text) for one in found)
            if taken == self.block_documents or characters >= _BLOCK_CHARACTERS:
                break
        return [span for span, _ in spans.values()], [one for _, own in spans.values() for one in own]

    def _again(self, lanes: Cursors, spans: list[list[int]]) -> list[Document]:
        rows = ((PartCursor(*lane), row) for *lane, end in spans for _, row in lanes.rows(PartCursor(*lane), end))
        return [one for lane, row in rows for one in self._document(lanes, lane, row, SkipCounter())]

    def _epoch_of(self, block: dict[str, Any]) -> int:
        return block["spans"][0][0] // len(self.parts)

    def _block(self, share: Share, lanes: Cursors, examples: list[Any]) -> Block:
        begun, state = share.blocks[0], lanes.state
        epoch = min(*map(self._epoch_of, share.blocks), *(lane[0] // len(self.parts) for lane in state["lanes"]), 2**62)
        order = permutation((self.seed, "block", *begun["spans"][0]), len(examples)).tolist()
        dated = [{**example, "epoch": self._epoch_of(begun)} for example in examples]
        return Block(replace(share, epoch=epoch, **state), dated, order, begun["offset"])

    def __call__(self, resumed: Place | Share | None) -> Iterator[Block]:
        epoch = resumed.epoch if resumed else 0
        share = resumed if isinstance(resumed, Share) else Share(*self.ranks(), epoch, next=epoch * len(self.parts))
        lanes, tally, read = (
            Cursors(self.corpus, self.parts, self.seed, share),
            SkipCounter(share.tally),
            share.documents,
        )
        for number, begun in enumerate(share.blocks):
            examples = list(self.cut(self._again(lanes, begun["spans"]), SkipCounter()))
            yield self._block(replace(share, blocks=share.blocks[number:]), lanes, examples)
        fruitful = lanes.epoch - (not isinstance(resumed, Share))
        while (epoch := lanes.epoch) <= fruitful + share.ranks:
            counts = SkipCounter() if epoch else tally
            spans, documents = self._take(lanes, counts)
            read += 0 if epoch else len(documents)
            if examples := list(self.cut(documents, counts)):
                fruitful, known = epoch, replace(share, tally=dict(tally), documents=read)
                yield self._block(replace(known, blocks=[{"spans": spans, "offset": 0}]), lanes, examples)
        raise self.too_short(tally)
