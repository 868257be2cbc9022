"""Ranges of bytes of a plain file that has a row on each line. A line belongs to the range in which it starts."""

import codecs
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from steerlet.data.lines import COMPRESSIONS, reading, too_long
from steerlet.data.settings import MAX_ROW_CHARACTERS

RANGE_BYTES = 2**16
_MOST_LINE_BYTES = 4 * MAX_ROW_CHARACTERS + 8


@dataclass(frozen=True)
class LineAfter:
    """The `number`th line from a byte on. The lines before it are counted only for a message."""

    path: Path
    byte: int
    number: int

    def __int__(self) -> int:
        with self.path.open("rb") as file:
            sizes = (min(2**22, self.byte - start) for start in range(0, self.byte, 2**22))
            return sum(file.read(size).count(b"\n") for size in sizes) + self.number

    def __str__(self) -> str:
        return f"line {int(self)}"


def has_ranges(path: Path, encoding: str) -> bool:
    """Whether its lines can be found by the byte \\n: it is UTF-8, not compressed, and no lone \\r ends them."""
    with reading(path), path.open("rb") as file:
        head = file.read(RANGE_BYTES)
    is_utf8 = all(name.startswith("utf-8") for name in (codecs.lookup(encoding).name, json.detect_encoding(head)))
    return is_utf8 and path.suffix.lower() not in COMPRESSIONS and (b"\n" in head or b"\r" not in head)


def range_lines(path: Path, number: int) -> Iterator[tuple[LineAfter, str]]:
    end = (number + 1) * RANGE_BYTES
    with reading(path), path.open("rb") as file:
        if number:
            file.seek(number * RANGE_BYTES - 1)
            file.readline(RANGE_BYTES + 1)
        start = file.tell()
        own = file.read(end - start)
        own += file.readline(_MOST_LINE_BYTES) if own and not own.endswith(b"\n") else b""
    for count, line in enumerate(io.TextIOWrapper(io.BytesIO(own), "utf-8", errors="surrogateescape"), 1):
        if len(line) - line.endswith("\n") > MAX_ROW_CHARACTERS:
            raise too_long(path, int(LineAfter(path, start, count)))
        yield LineAfter(path, start, count), line.removeprefix("\ufeff")
