"""The piece of a corpus that is read from start to end: a file, or one part of a Hub dataset."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from steerlet.data.formats import FORMATS, is_json_array, line_row, stem_and_format
from steerlet.data.lines import COMPRESSIONS
from steerlet.data.parquet import parquet_classes, parquet_rows, parquet_runs
from steerlet.data.ranges import RANGE_BYTES, has_ranges, range_lines
from steerlet.data.rows import Row
from steerlet.data.settings import ReadSettings
from steerlet.errors import DataError
from steerlet.keys import digest
from steerlet.storage import build_once

# A file up to this size is hashed sooner than its hash is looked up in the cache.
_ALWAYS_HASHED_BYTES = 2**20
#: How many times larger than its file the text of a compressed one is taken to be
TYPICAL_COMPRESSION = 3


class Shard(Protocol):
    """A source of rows. One that can seek also has `parts` and `part_rows`, as a `FileShard` does."""

    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def size(self) -> int:
        """A guess at its bytes of text."""

    def rows(self, settings: ReadSettings) -> Iterator[Row]: ...

    def fingerprint(self, thorough: bool) -> str:
        """A hash that changes when the content does, and not when the shard is moved or touched."""


@dataclass(frozen=True)
class FileShard:
    """A file as a shard. `label` is one that its folder's name or its own gives to all of its rows."""

    path: Path
    label: str | None = None

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def _format(self) -> str:
        return stem_and_format(self.path).format

    @cached_property
    def size(self) -> int:
        file_bytes = self.path.stat().st_size
        if self.path.suffix.lower() in (*COMPRESSIONS, ".parquet"):
            return file_bytes * TYPICAL_COMPRESSION
        return file_bytes

    def rows(self, settings: ReadSettings) -> Iterator[Row]:
        read_rows = FORMATS[self._format]
        return self._labelled(read_rows(self.path, settings), settings)

    def _labelled(self, rows: Iterator[Row], settings: ReadSettings) -> Iterator[Row]:
        """The rows, with the file's label if it has one."""
        if self.label is None:
            return rows
        return (_with_label(row, settings.label_column, self.label) for row in rows)

    def class_names(self, settings: ReadSettings) -> list[str]:
        """The names of labels that the file stores as numbers, which only Parquet can say."""
        if self._format == ".parquet":
            return parquet_classes(self.path, settings)
        return []

    def _has_a_row_on_each_line(self, settings: ReadSettings) -> bool:
        if self._format == ".txt":
            return settings.text_unit in ("auto", "line")
        return self._format in (".jsonl", ".ndjson") and not is_json_array(self.path, settings)

    def parts(self, settings: ReadSettings) -> Sequence[Any] | None:
        """What `part_rows` takes for each part, or None where the file cannot seek."""
        if self._format == ".parquet":
            return parquet_runs(self.path)
        if self._has_a_row_on_each_line(settings) and has_ranges(self.path, settings.encoding):
            return range(math.ceil(self.path.stat().st_size / RANGE_BYTES))
        return None

    def part_rows(self, part: Any, settings: ReadSettings) -> Iterator[Row]:
        """The rows of one of `parts`: a run of a Parquet file, or the index of a range of bytes."""
        if self._format == ".parquet":
            return parquet_rows(self.path, settings, part)
        is_json = self._format != ".txt"
        rows = (line_row(place, line, settings, is_json) for place, line in range_lines(self.path, part))
        return self._labelled(rows, settings)

    def _hashed(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]

    def fingerprint(self, thorough: bool) -> str:
        """A hash of every byte. Unless it is `thorough`, it is kept in the cache until the file is written to."""
        try:
            stat = self.path.stat()
            if thorough or stat.st_size <= _ALWAYS_HASHED_BYTES:
                return self._hashed()
            key = digest([str(self.path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
            with self.path.open("rb"):  # Or a file that cannot be opened would be reported as a fault of the cache.
                folder = build_once(f"hashes/{key}", lambda new: (new / "sha256").write_text(self._hashed()))
            return (folder / "sha256").read_text()
        except OSError as error:
            raise DataError(f"{self.path} cannot be read: {error.strerror}. Check the file.") from error


def _with_label(row: Row, column: str, label: str) -> Row:
    if not isinstance(row.content, dict):
        return row
    return Row(row.place, {column: label, **row.content})
