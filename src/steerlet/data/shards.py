"""The piece of a corpus that is read from start to end: a file, or one part of a Hub dataset."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from steerlet.data.formats import FORMATS, stem_and_format
from steerlet.data.rows import Row
from steerlet.data.settings import ReadSettings
from steerlet.errors import DataError

_PROBES, _PROBE_BYTES = 8, 2**14
_TYPICAL_COMPRESSION = 3


class Shard(Protocol):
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

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def size(self) -> int:
        is_packed = self.path.suffix.lower() in (".gz", ".zst", ".zstd", ".parquet")
        return self.path.stat().st_size * (_TYPICAL_COMPRESSION if is_packed else 1)

    def rows(self, settings: ReadSettings) -> Iterator[Row]:
        return FORMATS[stem_and_format(self.path)[1]](self.path, settings)

    def fingerprint(self, thorough: bool) -> str:
        """A corpus too large to read at every start is known by its files' sizes and a few stretches of each."""
        try:
            size = self.path.stat().st_size
            with self.path.open("rb") as file:
                if thorough or size <= _PROBES * _PROBE_BYTES:
                    return hashlib.file_digest(file, "sha256").hexdigest()[:16]
                probes = hashlib.sha256(str(size).encode())
                for probe in range(_PROBES):
                    file.seek((size - _PROBE_BYTES) * probe // (_PROBES - 1))
                    probes.update(file.read(_PROBE_BYTES))
                return probes.hexdigest()[:16]
        except OSError as error:
            raise DataError(f"{self.path} cannot be read: {error.strerror}. Check the file.") from error
