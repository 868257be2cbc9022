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

_ALWAYS_HASHED_BYTES = 2**20
TYPICAL_COMPRESSION = 3


class Shard(Protocol):
    """One that can seek also has `parts` and `part_rows`, as a `FileShard` does."""

    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def size(self) -> int:
        """A guess at its bytes of text."""

    def rows(self, settings: ReadSettings) -> Iterator[Row]: ...

    def fingerprint(self, thorough: bool) -> str:
        """Changes when the content does, and not when the shard is moved or touched."""


@dataclass(frozen=True)
class FileShard:
    path: Path
    label: str | None = None  # That of its folder

    @property
    def name(self) -> str:
        return str(self.path)

    @cached_property
    def size(self) -> int:
        is_packed = self.path.suffix.lower() in (*COMPRESSIONS, ".parquet")
        return self.path.stat().st_size * (TYPICAL_COMPRESSION if is_packed else 1)

    def rows(self, settings: ReadSettings) -> Iterator[Row]:
        return self._labelled(FORMATS[stem_and_format(self.path)[1]](self.path, settings), settings)

    def _labelled(self, rows: Iterator[Row], settings: ReadSettings) -> Iterator[Row]:
        if self.label is None:
            return rows
        label = {settings.label_column: self.label}
        return (Row(place, {**label, **x} if isinstance(x, dict) else x) for place, x in rows)

    def class_names(self, settings: ReadSettings) -> list[str]:
        return parquet_classes(self.path, settings) if stem_and_format(self.path)[1] == ".parquet" else []

    def parts(self, settings: ReadSettings) -> Sequence[Any] | None:
        """What `part_rows` takes, or None where the file cannot seek."""
        kind = stem_and_format(self.path)[1]
        if kind == ".parquet":
            return parquet_runs(self.path)
        has_lines = kind in (".jsonl", ".ndjson") or (kind == ".txt" and settings.text_unit in ("auto", "line"))
        if (
            has_lines
            and has_ranges(self.path, settings.encoding)
            and (kind == ".txt" or not is_json_array(self.path, settings))
        ):
            return range(math.ceil(self.path.stat().st_size / RANGE_BYTES))
        return None

    def part_rows(self, part: Any, settings: ReadSettings) -> Iterator[Row]:
        if (kind := stem_and_format(self.path)[1]) == ".parquet":
            return parquet_rows(self.path, settings, part)
        return self._labelled((line_row(*x, settings, kind != ".txt") for x in range_lines(self.path, part)), settings)

    def _hashed(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]

    def fingerprint(self, thorough: bool) -> str:
        """Of every byte. Unless it is `thorough`, the hash is kept in the cache until the file is written to."""
        try:
            found = self.path.stat()
            if thorough or found.st_size <= _ALWAYS_HASHED_BYTES:
                return self._hashed()
            key = digest([str(self.path.resolve()), found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns])
            with self.path.open("rb"):  # Or the error would be told as one of the cache.
                folder = build_once(f"hashes/{key}", lambda new: (new / "sha256").write_text(self._hashed()))
            return (folder / "sha256").read_text()
        except OSError as error:
            raise DataError(f"{self.path} cannot be read: {error.strerror}. Check the file.") from error
