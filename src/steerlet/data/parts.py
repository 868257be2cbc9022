"""A split as parts that can each be read alone, and an order of them whose every stretch spans the whole split.

A part is a range of a plain file's bytes, a run of a Parquet row group, or all of a shard that cannot seek. A few large
files that cannot seek are first copied into the cache, where they can. Stored positions depend on all of this.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from steerlet.console import notice, progress
from steerlet.data.copies import Copy
from steerlet.data.rows import Row, Skipped
from steerlet.data.settings import ReadSettings
from steerlet.data.shards import FileShard, Shard
from steerlet.keys import Key, integer

#: A shard up to this size is read whole, even for a sample.
SMALL_BYTES = 2**23
# More files than this are parts enough as they are, and more bytes would fill the cache's disk.
_MOST_COPIES = 32
_MOST_COPIED_BYTES = 2**34
# The rows of a split are counted in at most so much of it.
_PARTS_COUNTED = 256
_BYTES_COUNTED = 2**25
_ROWS_PER_PROGRESS_STEP = 4096


class _ShardParts(NamedTuple):
    """A shard, and what its `part_rows` takes for each of its parts. That is None where it cannot seek."""

    shard: Shard
    parts: Sequence[Any] | None

    @property
    def part_count(self) -> int:
        return 1 if self.parts is None else len(self.parts)


def _with_parts(shard: Shard, settings: ReadSettings) -> _ShardParts:
    parts = shard.parts(settings) if hasattr(shard, "parts") else None
    return _ShardParts(shard, parts)


def _are_worth_copying(shards: list[Shard]) -> bool:
    is_little = len(shards) <= _MOST_COPIES and sum(shard.size for shard in shards) <= _MOST_COPIED_BYTES
    return is_little and all(isinstance(shard, FileShard) for shard in shards)


def _copied(shard: Shard, settings: ReadSettings) -> Copy:
    def rows(notes: dict[str, Any]) -> Iterator[Row]:
        notice(f"{shard.name} can be read only from its start, so it is copied into the cache, once.")
        with progress("Copying rows") as advance:
            for count, row in enumerate(shard.rows(settings), 1):
                if count % _ROWS_PER_PROGRESS_STEP == 0:
                    advance(_ROWS_PER_PROGRESS_STEP)
                yield row

    key = [shard.fingerprint(thorough=False), settings.as_stored(), type(settings).__name__]
    return Copy.of(shard.name, key, rows)


class Parts:
    """The parts of some shards, numbered from 0 through all of them."""

    def __init__(self, shards: list[Shard], settings: ReadSettings) -> None:
        self.settings = settings
        self._shards = [_with_parts(shard, settings) for shard in shards]
        #: The large shards that are each read from their start.
        self.unseekable = [shard for shard, parts in self._shards if parts is None and shard.size > SMALL_BYTES]
        if self.unseekable and _are_worth_copying(self.unseekable):
            for index, shard in enumerate(shards):
                if shard in self.unseekable:
                    self._shards[index] = _with_parts(_copied(shard, settings), settings)
            self.unseekable = []
        # The number of each shard's first part, and then the total
        self._starts = list(accumulate((entry.part_count for entry in self._shards), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def spread(self, key: Key, number: int) -> int:
        """The `number`th part of the order that `key` names.

        The order goes to each half of the parts in turn, and so on within each half, as a van der Corput sequence
        does: the lowest bit of `number` picks the half, and the next bit the quarter. The key only rotates it.
        """
        start = integer(*key, "parts")
        count = len(self)
        while count > 1:
            number, lowest_bit = divmod(number, 2)
            first_half = (count + 1) // 2
            if lowest_bit:
                start += first_half
                count -= first_half
            else:
                count = first_half
        return start % len(self)

    def _shard_index(self, part: int) -> int:
        return bisect_right(self._starts, part) - 1

    def shard(self, part: int) -> Shard:
        """The shard that a part lies in."""
        return self._shards[self._shard_index(part)].shard

    def size(self, part: int) -> float:
        """A guess at a part's bytes of text."""
        entry = self._shards[self._shard_index(part)]
        return entry.shard.size / entry.part_count

    def rows(self, part: int) -> Iterator[Row]:
        index = self._shard_index(part)
        shard, parts = self._shards[index]
        if parts is None:
            return shard.rows(self.settings)
        assert hasattr(shard, "part_rows")
        return shard.part_rows(parts[part - self._starts[index]], self.settings)

    @cached_property
    def row_count(self) -> int | None:
        """How many rows there are: counted in a small split, and estimated in a large one. A Hub's may be unknown."""
        shards = [entry.shard for entry in self._shards]
        declared = [shard.row_count for shard in shards if hasattr(shard, "row_count")]
        if len(declared) == len(shards):
            return None if None in declared else round(sum(declared))

        rows = 0
        bytes_counted = 0.0
        for number in range(min(len(self), _PARTS_COUNTED)):
            part = self.spread(("count",), number)
            rows += sum(1 for row in self.rows(part) if not isinstance(row.content, Skipped))
            bytes_counted += self.size(part)
            if bytes_counted > _BYTES_COUNTED:
                break
        if not bytes_counted:
            return 0
        return round(rows * sum(shard.size for shard in shards) / bytes_counted)
