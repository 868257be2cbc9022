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

Line = tuple[int, str]

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd")
_SURROGATE = re.compile("[\ud800-\udfff]")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # Each decompressor has kinds of its own.
        raise DataError(f"{path} cannot be read: {first_line(error)}. Check the file, or copy it again.") from error


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Line ends become \\n. Bytes that don't decode become surrogates, so that the row that holds them can be named."""
    with reading(path), path.open("rb") as file:
        stream = io.BufferedReader(compr[COMPRESSIONS.get(path.suffix.lower())](file, mode="rb"))
        if (head := stream.peek(4)[:4]).startswith(_COMPRESSED):
            raise DataError(f"{path} is compressed, and its name does not say so. Add .gz or .zst to the name.")
        found = json.detect_encoding(head)  # By a BOM, or by where the zero bytes are
        with io.TextIOWrapper(stream, encoding if found == "utf-8" else found, errors="surrogateescape") as text:
            yield text


def is_undecoded(text: str) -> bool:
    """Whether it holds bytes that `open_text` could not decode, or half of a pair of JSON's escapes."""
    return not text.isascii() and bool(_SURROGATE.search(text))


def too_long(path: Path, line: int) -> DataError:
    return DataError(f"{path}, line {line}: a row may hold {MAX_ROW_CHARACTERS:,} characters. Split this one up.")


def read_lines(path: Path, encoding: str) -> Iterator[Line]:
    """Lines with their ends. Files that were joined with `cat` have a BOM at the start of later lines too."""
    with open_text(path, encoding) as stream:
        room = most_expanded(path)
        for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
            if len(line) - line.endswith("\n") > MAX_ROW_CHARACTERS:
                raise too_long(path, number)
            if (room := room - len(line)) < 0:
                raise too_expanded(path)
            yield number, line.removeprefix("\ufeff")


def read_utf8_lines(path: Path) -> Iterator[str]:
    """Lines without their ends, for small files that come with no setting for their encoding."""
    for number, line in read_lines(path, "utf-8"):
        if is_undecoded(line):
            raise DataError(f"{path}, line {number}: it is not UTF-8. Save the file as UTF-8.")
        yield line.removesuffix("\n")
