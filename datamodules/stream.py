"""A stream of which each rank reads and tokenises only its own share. shares.py says what the terms mean.

A rank keeps several parts open and takes a row from each in turn, so that a block has documents from all over the
corpus. The block's examples are then shuffled by a keyed draw.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, islice
from typing import NamedTuple

from steerlet.data.corpus import Corpus
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.parts import Parts
from steerlet.data.rows import Row
from steerlet.data.splits import HashSplit
from steerlet.datamodules.order import Block, EpochStart, Example
from steerlet.datamodules.shares import Cursor, Share, Span, UnfinishedBlock
from steerlet.errors import DataError
from steerlet.keys import permutation

# Stored positions depend on these three.
_OPEN_PARTS = 32
_OPEN_REMOTE_PARTS = 8  # Fewer, since an open shard of the Hub holds a row group in memory
_BLOCK_CHARACTERS = 2**25  # A block of long documents ends early, to bound its memory.


class TakenRow(NamedTuple):
    """A row, its index in its part, and the cursor as it was before the row was taken."""

    cursor: Cursor
    row_index: int
    row: Row


class _OpenPart(NamedTuple):
    """A cursor, and the rows that are left of it, each with its index in the part."""

    cursor: Cursor
    rows: Iterator[tuple[int, Row]]


class ShareReader:
    """Reads the rows of one rank's share. The parts that it has open are all of one epoch."""

    def __init__(self, corpus: Corpus, parts: Parts, seed: int, share: Share) -> None:
        self.corpus = corpus
        self.parts = parts
        self.seed = seed
        self.next_part_number = share.next_part_number
        self._most_open = _OPEN_REMOTE_PARTS if corpus.is_on_hub else _OPEN_PARTS
        # A part moves up these three: it is to come, then waits, and then is open until its rows run out.
        self._to_come = share.parts_to_come(len(parts))
        self._waiting = deque(share.cursors)
        self._open: deque[_OpenPart] = deque()
        # Each row asks for its shard, and finding that takes a hash and a search.
        self._shard_of = lru_cache(2 * _OPEN_PARTS)(lambda part_number: parts.shard(self._part_of(part_number)))

    def _part_of(self, part_number: int) -> int:
        """The index in `parts` of the part with this running number. Each epoch has an order of its own."""
        epoch, index_in_epoch = divmod(part_number, len(self.parts))
        return self.parts.spread((self.seed, epoch), index_in_epoch)

    def document(self, cursor: Cursor, row: Row, tally: SkipCounter) -> Document | None:
        """The document of a row that came from this cursor, or None where the row is skipped and counted."""
        return self.corpus.document(self._shard_of(cursor.part_number), row, tally)

    def rows_of(self, cursor: Cursor, end: int | None = None) -> Iterator[tuple[int, Row]]:
        """A cursor's rows before `end`, each with its index in the part."""
        first = cursor.row + (cursor.remainder - cursor.row) % cursor.modulus
        all_rows = self.parts.rows(self._part_of(cursor.part_number))
        return islice(enumerate(all_rows), first, end, cursor.modulus)

    def _first_waiting(self) -> Cursor:
        """The cursor that will be opened next. If none waits, the rank takes its next part."""
        if not self._waiting:
            cursor = next(self._to_come)
            self._waiting.append(cursor)
            self.next_part_number = cursor.part_number + 1
        return self._waiting[0]

    @property
    def epoch(self) -> int:
        """The epoch that is being read."""
        cursor = self._open[0].cursor if self._open else self._first_waiting()
        return cursor.epoch(len(self.parts))

    @property
    def cursors(self) -> list[Cursor]:
        """The cursors from which a new reader would go on just as this one will."""
        return [part.cursor for part in self._open] + list(self._waiting)

    def rest_of_epoch(self) -> Iterator[TakenRow]:
        """A row from each open part in turn. A caller may stop at any row, and a later call goes on from there."""
        epoch = self.epoch
        parts_in_epoch = len(self.parts)
        while True:
            while len(self._open) < self._most_open and self._first_waiting().epoch(parts_in_epoch) == epoch:
                cursor = self._waiting.popleft()
                self._open.append(_OpenPart(cursor, self.rows_of(cursor)))
            if not self._open:
                return
            cursor, rows = self._open.popleft()
            indexed_row = next(rows, None)
            if indexed_row is None:
                continue
            row_index, row = indexed_row
            self._open.append(_OpenPart(cursor._replace(row=row_index + 1), rows))
            yield TakenRow(cursor, row_index, row)


class _NewBlock(NamedTuple):
    """The spans that a block took, and their training documents: all of one span's, and then the next one's."""

    spans: list[Span]
    documents: list[Document]


@dataclass(frozen=True)
class ShardedStream:
    """The `Blocks` of a streamed corpus, for this rank.

    Attributes:
        split: Tells the training documents from those that are held out.
        cut: Makes examples of documents.
        block_documents: How many documents a block has.
        too_short: Makes the error for a corpus that gives no examples.
        ranks: Gives this rank and the number of ranks, which are known only once training starts.
    """

    corpus: Corpus
    parts: Parts
    split: HashSplit
    cut: Callable[[Iterable[Document], SkipCounter], Iterator[Example]]
    block_documents: int
    seed: int
    too_short: Callable[[SkipCounter], DataError]
    ranks: Callable[[], tuple[int, int]]

    def __call__(self, start: EpochStart | Share | None) -> Iterator[Block]:
        share = start if isinstance(start, Share) else self._share_at(start or EpochStart())
        reader = ShareReader(self.corpus, self.parts, self.seed, share)
        yield from self._unfinished_blocks(share, reader)
        yield from self._new_blocks(share, reader, is_resumed=isinstance(start, Share))

    def _share_at(self, start: EpochStart) -> Share:
        rank, ranks = self.ranks()
        return Share(rank, ranks, start.epoch, next_part_number=start.epoch * len(self.parts))

    def _unfinished_blocks(self, share: Share, reader: ShareReader) -> Iterator[Block]:
        """The blocks that a resume left this rank, read again from their spans. Their skips were counted then."""
        for index, unfinished in enumerate(share.blocks):
            documents = self._read_again(reader, unfinished.spans)
            examples = list(self.cut(documents, SkipCounter()))
            yield self._shuffled(replace(share, blocks=share.blocks[index:]), reader, examples)

    def _new_blocks(self, share: Share, reader: ShareReader, is_resumed: bool) -> Iterator[Block]:
        """Blocks without end, unless the corpus turns out to give no examples."""
        tally = SkipCounter(share.tally)
        documents_read = share.documents
        # In a tiny corpus a rank may draw nothing in an epoch. Its turn of the rows shifts with each, so after as many
        # epochs as there are ranks it has seen them all. A resumed epoch may have given its examples before the stop.
        last_epoch_with_examples = reader.epoch if is_resumed else reader.epoch - 1
        while reader.epoch <= last_epoch_with_examples + share.ranks:
            epoch = reader.epoch
            block_tally = tally if epoch == 0 else SkipCounter()
            spans, documents = self._read_block(reader, block_tally)
            if epoch == 0:
                documents_read += len(documents)
            examples = list(self.cut(documents, block_tally))
            if not examples:
                continue
            last_epoch_with_examples = epoch
            share_now = replace(share, blocks=[UnfinishedBlock(spans)], tally=dict(tally), documents=documents_read)
            yield self._shuffled(share_now, reader, examples)
        raise self.too_short(tally)

    def _training_document(self, reader: ShareReader, cursor: Cursor, row: Row, tally: SkipCounter) -> Document | None:
        """A row's document, or None if the row is skipped or held out."""
        document = reader.document(cursor, row, tally)
        if document is None or self.split(document.identity()) != "train":
            return None
        return document

    def _read_block(self, reader: ShareReader, tally: SkipCounter) -> _NewBlock:
        """Read rows until a block is full, or the epoch ends."""
        # Rows come from several parts of the corpus in turn. A cursor says which part, and how far it has been read.
        # With its row set to 0 it names the part alone, and keys what has been read of that.
        spans: dict[Cursor, Span] = {}
        documents: dict[Cursor, list[Document]] = {}
        document_count = 0
        characters = 0
        for cursor, row_index, row in reader.rest_of_epoch():
            key = cursor._replace(row=0)
            start = spans[key].start if key in spans else cursor
            spans[key] = Span(start, end=row_index + 1)
            documents_of_span = documents.setdefault(key, [])

            document = self._training_document(reader, cursor, row, tally)
            if document is None:
                continue
            documents_of_span.append(document)
            document_count += 1
            characters += len(document.text)
            if document_count == self.block_documents or characters >= _BLOCK_CHARACTERS:
                break
        # Span by span, and not as they came, so that `_read_again` gives the same order.
        return _NewBlock(list(spans.values()), list(chain.from_iterable(documents.values())))

    def _read_again(self, reader: ShareReader, spans: list[Span]) -> list[Document]:
        documents = []
        for start, end in spans:
            for _, row in reader.rows_of(start, end):
                document = self._training_document(reader, start, row, SkipCounter())
                if document is not None:
                    documents.append(document)
        return documents

    def _shuffled(self, share: Share, reader: ShareReader, examples: list[Example]) -> Block:
        """The share's current block, which has these examples. Its place is the share as the reader now has it."""
        parts_in_epoch = len(self.parts)
        cursors = reader.cursors
        unfinished_epochs = [block.epoch(parts_in_epoch) for block in share.blocks]
        unfinished_epochs += [cursor.epoch(parts_in_epoch) for cursor in cursors]
        place = replace(share, epoch=min(unfinished_epochs), cursors=cursors, next_part_number=reader.next_part_number)

        current = share.blocks[0]
        # The first span names the block, so any rank that is dealt it shuffles it alike.
        order = permutation((self.seed, "block", *current.spans[0].as_stored()), len(examples)).tolist()
        epoch = current.epoch(parts_in_epoch)
        dated_examples = [{**example, "epoch": epoch} for example in examples]
        return Block(place, dated_examples, order, current.visits_done)
