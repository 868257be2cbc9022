"""A split as parts that can each be read alone, and an order of them whose every stretch spans the whole split.

A part is a range of a plain file's bytes, a run of a Parquet row group, or all of a shard that cannot seek. A few large
files that cannot seek are first copied into the cache, where they can. Stored positions depend on all of this.
"""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import Any

from steerlet.console import notice, progress
from steerlet.data.copies import Copy
from steerlet.data.rows import Row, Skipped
from steerlet.data.settings import ReadSettings
from steerlet.data.shards import FileShard, Shard
from steerlet.keys import integer

#: A shard up to this size is read whole, even for a sample.
SMALL_BYTES = 2**23
_MOST_COPIES, _MOST_COPIED_BYTES = 32, 2**34
_PARTS_COUNTED, _BYTES_COUNTED = 256, 2**25


def _parts_of(shard: Any, settings: ReadSettings) -> Any:
    """None where it cannot seek."""
    return shard.parts(settings) if hasattr(shard, "parts") else None


def _copied(shard: Shard, settings: ReadSettings) -> Copy:
    def rows(_: object) -> Iterator[Row]:
        notice(f"{shard.name} can be read only from its start, so it is copied into the cache, once.")
        with progress("Copying rows") as advance:
            for count, row in enumerate(shard.rows(settings), 1):
                if not count % 4096:
                    advance(4096)
                yield row

    return Copy.of(shard.name, [shard.fingerprint(False), settings.as_stored(), type(settings).__name__], rows)


class Parts:
    def __init__(self, shards: list[Shard], settings: ReadSettings) -> None:
        found = [(shard, _parts_of(shard, settings)) for shard in shards]
        large = [shard for shard, parts in found if parts is None and shard.size > SMALL_BYTES]
        is_few = len(large) <= _MOST_COPIES and sum(shard.size for shard in large) <= _MOST_COPIED_BYTES
        if large and is_few and all(isinstance(shard, FileShard) for shard in large):
            copies = (_copied(shard, settings) if shard in large else shard for shard in shards)
            found, large = [(shard, _parts_of(shard, settings)) for shard in copies], []
        #: The large shards that are each read from their start.
        self.unseekable = large
        self.settings, self._shards = settings, found
        self._starts = list(accumulate((1 if parts is None else len(parts) for _, parts in found), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def spread(self, key: tuple[int | str, ...], number: int) -> int:
        """The `number`th part of an order that `key` names. It goes to each half in turn, and so on within each."""
        start, count = integer(*key, "parts"), len(self)
        while count > 1:
            number, is_second = divmod(number, 2)
            start, count = (start + (count + 1) // 2, count // 2) if is_second else (start, (count + 1) // 2)
        return start % len(self)

    def _found(self, part: int) -> tuple[Any, Any, int]:
        index = bisect_right(self._starts, part) - 1
        return *self._shards[index], part - self._starts[index]

    def shard(self, part: int) -> Shard:
        return self._found(part)[0]

    def size(self, part: int) -> float:
        shard, parts, _ = self._found(part)
        return shard.size / (1 if parts is None else len(parts))

    def rows(self, part: int) -> Iterator[Row]:
        shard, parts, number = self._found(part)
        return shard.rows(self.settings) if parts is None else shard.part_rows(parts[number], self.settings)

    @cached_property
    def row_count(self) -> int | None:
        """Counted in a small split, and estimated in a large one. A Hub dataset may not say."""
        shards: list[Any] = [shard for shard, _ in self._shards]
        if all(hasattr(shard, "row_count") for shard in shards):
            counts = [shard.row_count for shard in shards]
            return None if None in counts else round(sum(counts))
        rows, size = 0, 0.0
        for part in (self.spread(("count",), number) for number in range(min(len(self), _PARTS_COUNTED))):
            rows += sum(not isinstance(row.content, Skipped) for row in self.rows(part))
            if (size := size + self.size(part)) > _BYTES_COUNTED:
                break
        return round(rows * sum(shard.size for shard in shards) / size) if size else 0
