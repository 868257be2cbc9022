"""From a file, compressed or not, to numbered lines of text."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

import zstandard

from steerlet.data.settings import MAX_ROW_CHARACTERS, most_expanded, too_expanded
from steerlet.errors import DataError, first_line

Line = tuple[int, str]

GZIP, ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class _Zstd(io.RawIOBase):
    """A zstd stream that fails where the file is cut off. The library's own reader just ends there."""

    _CHUNK = 4096  # Small, since one chunk is inflated whole.

    def __init__(self, source: IO[bytes], path: Path) -> None:
        self.source, self.path, self.room = source, path, most_expanded(path)
        self.decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
        self.frame = self.decompressor.decompressobj()
        self.pending = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self.pending:
            chunk = (self.frame.eof and self.frame.unused_data) or self.source.read(self._CHUNK)
            if not chunk:
                if self.frame.eof:
                    return 0
                raise EOFError("the compressed data is cut off")
            if self.frame.eof:
                self.frame = self.decompressor.decompressobj()
            self.pending = memoryview(self.frame.decompress(chunk))
            self.room -= len(self.pending)
            if self.room < 0:
                raise too_expanded(self.path)
        count = min(len(buffer), len(self.pending))
        buffer[:count], self.pending = self.pending[:count], self.pending[count:]
        return count


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error, zstandard.ZstdError) as error:
        raise DataError(f"{path} cannot be read: {first_line(error)}. Check the file, or copy it again.") from error


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Line ends become \\n. Bytes that don't decode become surrogates, so that the row that holds them can be named."""
    with reading(path), ExitStack() as stack:
        stream: Any = stack.enter_context(path.open("rb"))
        if stream.peek(4).startswith(GZIP):  # It cannot expand much past a thousandfold.
            stream = stack.enter_context(gzip.open(stream))
        elif stream.peek(4).startswith(ZSTD):
            stream = io.BufferedReader(_Zstd(stream, path))
        head = stream.peek(4)[:256]
        encoding = next((name for mark, name in _MARKS if head.startswith(mark)), encoding)
        if b"\0" in head[:4] and not codecs.lookup(encoding).name.startswith(("utf-16", "utf-32")):
            raise DataError(f"{path} is binary, or UTF-16 with no BOM. If it is, add --data.encoding utf-16-le.")
        yield stack.enter_context(io.TextIOWrapper(stream, encoding, errors="surrogateescape"))


def too_long(path: Path, line: int) -> DataError:
    return DataError(f"{path}, line {line}: a row may hold {MAX_ROW_CHARACTERS:,} characters. Split this one up.")


def read_lines(path: Path, encoding: str) -> Iterator[Line]:
    """Lines with their ends. Files that were joined with `cat` have a BOM at the start of later lines too."""
    with open_text(path, encoding) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
            if len(line) - line.endswith("\n") > MAX_ROW_CHARACTERS:
                raise too_long(path, number)
            yield number, line.removeprefix("\ufeff")


def read_utf8_lines(path: Path) -> Iterator[str]:
    """Lines without their ends, for small files that come with no setting for their encoding."""
    for number, line in read_lines(path, "utf-8"):
        if line.encode(errors="replace").decode() != line:
            raise DataError(f"{path}, line {number}: it is not UTF-8. Save the file as UTF-8.")
        yield line.removesuffix("\n")
