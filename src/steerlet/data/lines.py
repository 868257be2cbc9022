"""From a file, compressed or not, to numbered lines of text."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from fsspec.compression import compr

from steerlet.data.settings import MAX_ROW_CHARACTERS, most_expanded, too_expanded
from steerlet.errors import DataError, first_line

#: A line's number, from 1, and its text
Line = tuple[int, str]

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_COMPRESSED_STARTS = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd")  # The magic numbers of gzip and zstd
_HEAD_BYTES = 4  # Enough for those, and for any BOM
_SURROGATE = re.compile("[\ud800-\udfff]")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """A context that turns any failure to read a file into a DataError which names it."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # Each decompressor has kinds of its own.
        raise DataError(f"{path} cannot be read: {first_line(error)}. Check the file, or copy it again.") from error


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """A file as text, with its line ends as \\n.

    Bytes that don't decode become surrogates, so that the row that holds them can be named.
    """
    with reading(path), path.open("rb") as file:
        decompressor = compr[COMPRESSIONS.get(path.suffix.lower())]  # That of None passes the file through.
        stream = io.BufferedReader(decompressor(file, mode="rb"))
        head = stream.peek(_HEAD_BYTES)[:_HEAD_BYTES]
        if head.startswith(_COMPRESSED_STARTS):
            raise DataError(f"{path} is compressed, and its name does not say so. Add .gz or .zst to the name.")
        detected = json.detect_encoding(head)  # By a BOM, or by where the zero bytes are. Failing those, it says utf-8.
        if detected != "utf-8":
            encoding = detected
        with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
            yield text


def is_undecoded(text: str) -> bool:
    """Whether a text holds bytes that `open_text` could not decode, or half of a pair of JSON's escapes."""
    return not text.isascii() and bool(_SURROGATE.search(text))


def is_too_long(line: str) -> bool:
    """Whether a line, without its end, holds more than a row may."""
    # The first test spares ordinary lines the copy.
    return len(line) > MAX_ROW_CHARACTERS and len(line.removesuffix("\n")) > MAX_ROW_CHARACTERS


def too_long(path: Path, line: int) -> DataError:
    """The error for a row that starts on this line and holds more than a row may."""
    return DataError(f"{path}, line {line}: a row may hold {MAX_ROW_CHARACTERS:,} characters. Split this one up.")


def read_lines(path: Path, encoding: str) -> Iterator[Line]:
    """A file's numbered lines, with their ends."""
    with open_text(path, encoding) as stream:
        characters_left = most_expanded(path)
        # The limit keeps a file with no line end from being read whole.
        lines = iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 2), "")
        for number, line in enumerate(lines, 1):
            if is_too_long(line):
                raise too_long(path, number)
            characters_left -= len(line)
            if characters_left < 0:
                raise too_expanded(path)
            # Files that were joined with `cat` have a BOM at the start of later lines too.
            yield number, line.removeprefix("\ufeff")


def read_utf8_lines(path: Path) -> Iterator[str]:
    """Lines without their ends, for small files that come with no setting for their encoding."""
    for number, line in read_lines(path, "utf-8"):
        if is_undecoded(line):
            raise DataError(f"{path}, line {number}: it is not UTF-8. Save the file as UTF-8.")
        yield line.removesuffix("\n")
