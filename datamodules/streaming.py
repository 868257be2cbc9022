"""The stream of data version 1, which stored runs go on with. New runs take that of shares.py.

Each epoch shuffles the shards and takes them a group at a time. A group's shards are read in turn, a row from each, and
cut into blocks; a block's examples are shuffled by a keyed draw. Unlike a shuffle buffer, that can be replayed: a
resume opens the current group again, passes over its earlier rows without parsing them, and rebuilds one block.

Every rank reads and tokenises the whole stream.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice

from steerlet.data.corpus import Corpus
from steerlet.data.documents import Document, Tally
from steerlet.data.rows import Row
from steerlet.data.shards import Shard
from steerlet.data.splits import HashSplit
from steerlet.datamodules.order import Block, Example, Place
from steerlet.errors import DataError
from steerlet.keys import permutation

Cut = Callable[[Iterable[Document], Tally], Iterator[Example]]

# Stored positions depend on these three.
_LANES = 4
_GROUP_BYTES = 2**25
BLOCK_CHARACTERS = 2**25


def _groups(shards: list[Shard]) -> list[list[Shard]]:
    """At least a shard for each lane, and more where they are small."""
    groups: list[list[Shard]] = [[]]
    size = 0
    for shard in shards:
        if len(groups[-1]) >= _LANES and size >= _GROUP_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(shard)
        size += shard.size
    return groups


@dataclass(frozen=True)
class Streamed:
    corpus: Corpus
    split: HashSplit
    cut: Cut
    block_documents: int
    seed: int
    too_short: Callable[[Tally], DataError]

    def _rows(self, group: list[Shard]) -> Iterator[tuple[Shard, Row]]:
        def lane(shards: list[Shard]) -> Iterator[tuple[Shard, Row]]:
            return ((shard, row) for shard in shards for row in shard.rows(self.corpus.settings))

        lanes = deque(lane(group[first::_LANES]) for first in range(_LANES))
        while lanes:
            if item := next(lanes[0], None):
                yield item
                lanes.rotate(-1)
            else:
                lanes.popleft()

    def _take(self, rows: Iterator[tuple[Shard, Row]], tally: Tally) -> tuple[list[Document], int]:
        """A block's training documents, and the number of rows that it took."""
        documents: list[Document] = []
        taken = characters = 0
        for shard, row in rows:
            taken += 1
            document = self.corpus.document(shard, row, tally)
            if document and self.split(document.identity()) == "train":
                documents.append(document)
                characters += len(document.text)
                if len(documents) == self.block_documents or characters >= BLOCK_CHARACTERS:
                    break
        return documents, taken

    def __call__(self, resumed: Place | None) -> Iterator[Block]:
        start = resumed or Place()
        first_group, row, tally = start.group, start.row, Tally(start.tally)
        is_counted = has_examples = resumed is not None  # A stored tally includes its own block.
        shards = self.corpus.splits["train"]
        for epoch in count(start.epoch):
            groups = _groups([shards[i] for i in permutation((self.seed, "shards", epoch), len(shards))])
            for group in range(first_group, len(groups)):
                rows = islice(self._rows(groups[group]), row, None)
                while True:
                    counts = Tally() if is_counted or epoch > 0 else tally
                    documents, taken = self._take(rows, counts)
                    if not taken:
                        break
                    if examples := list(self.cut(documents, counts)):
                        has_examples = True
                        order = permutation((self.seed, "block", epoch, group, row), len(examples))
                        yield Block(Place(epoch, group, row, dict(tally)), examples, order.tolist())
                    row, is_counted = row + taken, False
                row = 0
            first_group = 0
            if not has_examples:
                raise self.too_short(tally)
