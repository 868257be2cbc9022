"""Ranges of bytes of a plain file that has a row on each line. A line belongs to the range in which it starts."""

import codecs
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from steerlet.data.lines import COMPRESSIONS, is_too_long, reading, too_long
from steerlet.data.settings import MAX_ROW_CHARACTERS

RANGE_BYTES = 2**16
# UTF-8 takes up to 4 bytes for a character. With two characters more, a line that is too long shows as such.
_MOST_LINE_BYTES = 4 * (MAX_ROW_CHARACTERS + 2)
_BYTES_COUNTED_AT_ONCE = 2**22


@dataclass(frozen=True)
class LineAfter:
    """The `number`th line from a byte on. The lines before it are counted only for a message."""

    path: Path
    byte: int
    number: int

    def __int__(self) -> int:
        """The line's number in the whole file."""
        lines_before = 0
        with self.path.open("rb") as file:
            for start in range(0, self.byte, _BYTES_COUNTED_AT_ONCE):
                chunk = file.read(min(_BYTES_COUNTED_AT_ONCE, self.byte - start))
                lines_before += chunk.count(b"\n")
        return lines_before + self.number

    def __str__(self) -> str:
        return f"line {int(self)}"


def without_counting(place: object) -> str:
    """A row's place as a text, for which no more of its file is read."""
    if isinstance(place, LineAfter):
        return f"line {place.number} after byte {place.byte:,}"
    return str(place)


def has_ranges(path: Path, encoding: str) -> bool:
    """Whether a file's lines can be found by the byte \\n: it is UTF-8, not compressed, and no lone \\r ends them."""
    with reading(path), path.open("rb") as file:
        head = file.read(RANGE_BYTES)
    is_named_utf8 = codecs.lookup(encoding).name.startswith("utf-8")
    looks_like_utf8 = json.detect_encoding(head).startswith("utf-8")
    is_compressed = path.suffix.lower() in COMPRESSIONS
    has_lone_returns = b"\r" in head and b"\n" not in head
    return is_named_utf8 and looks_like_utf8 and not is_compressed and not has_lone_returns


def range_lines(path: Path, range_index: int) -> Iterator[tuple[LineAfter, str]]:
    """The lines that start in one range of a file, each with its place."""
    range_start = range_index * RANGE_BYTES
    with reading(path), path.open("rb") as file:
        if range_start > 0:
            # Pass over the rest of the line that holds the byte before. It may run through the whole range.
            file.seek(range_start - 1)
            file.readline(RANGE_BYTES + 1)
        first_byte = file.tell()
        content = file.read(range_start + RANGE_BYTES - first_byte)
        if content and not content.endswith(b"\n"):
            content += file.readline(_MOST_LINE_BYTES)
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", errors="surrogateescape")
    for number, line in enumerate(lines, 1):
        place = LineAfter(path, first_byte, number)
        if is_too_long(line):
            raise too_long(path, int(place))
        yield place, line.removeprefix("\ufeff")
