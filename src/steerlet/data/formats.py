"""Rows from each kind of file.

`datasets`' own loaders turn NA into None, 007 into 7.0 and dates into datetimes, and cannot name a bad line. So local
files are parsed by the standard library and pyarrow, and `datasets` holds what is made of them.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from steerlet.data.columns import is_surely_data
from steerlet.data.delimited import delimited_rows
from steerlet.data.documents import BadRow
from steerlet.data.lines import COMPRESSIONS, is_undecoded, open_text, read_lines, too_long
from steerlet.data.parquet import parquet_rows
from steerlet.data.rows import BLANK, Row
from steerlet.data.settings import MAX_JSON_CHARACTERS, MAX_JSON_VALUES, MAX_NESTING, MAX_ROW_CHARACTERS, ReadSettings
from steerlet.errors import DataError

_ARRAY_OF_ROWS = re.compile(r"\s*\[(?!.*\]\s*\n\s*[\[{])")  # Not a first line that is a list, with rows after it
#: The format of a compressed file with no other extension.
BARE = ".gz"
MARKDOWN = ".md"
_TOO_DEEP = f"it is nested more than {MAX_NESTING} deep. Flatten it"
_MOST_DIGITS = 100


class _Fraction(float):
    """A number to a chat template. As a text or a label, it stays as it was written."""

    def __init__(self, written: str) -> None:
        self.written = written

    def __str__(self) -> str:
        return self.written


def _integer(written: str) -> int | str:
    return int(written) if len(written) <= _MOST_DIGITS and written != "-0" else written


_JSON = json.JSONDecoder(parse_int=_integer, parse_float=_Fraction, parse_constant=lambda _: None, strict=False)


def _as_row(value: Any) -> dict[str, Any] | BadRow:
    if not isinstance(value, dict):
        return BadRow('it is not an object. Write each row like {"text": "..."}')
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return value
    return BadRow(_TOO_DEEP)


def parse_json_row(text: str) -> dict[str, Any] | BadRow:
    try:
        return _as_row(_JSON.decode(text))
    except json.JSONDecodeError as error:
        return BadRow(f"it is not whole JSON ({error.msg.removesuffix(' at')}, column {error.colno}). Fix the line")
    except RecursionError:
        return BadRow(_TOO_DEEP)


def line_row(place: object, line: str, settings: ReadSettings, is_json: bool) -> Row:
    if not line or line.isspace():
        return Row(place, BLANK)
    return Row(place, line if is_json else {settings.text_column: line.strip()})


def is_json_array(path: Path, settings: ReadSettings) -> bool:
    """Whether a file that is named as JSONL is one list of rows."""
    with open_text(path, settings.encoding) as stream:
        return bool(_ARRAY_OF_ROWS.match(stream.read(4096)))


def _jsonl_rows(path: Path, settings: ReadSettings) -> Iterator[Row]:
    if is_json_array(path, settings):
        return _json_rows(path, settings)
    return (line_row(f"line {number}", line, settings, True) for number, line in read_lines(path, settings.encoding))


def _is_conversation(value: Any, settings: ReadSettings) -> bool:
    """Whether a JSON file's value is the messages of one conversation, and not a list of rows."""
    if not (isinstance(value, list) and value):
        return False
    for item in value:
        is_message = isinstance(item, dict) and "role" in item and "content" in item
        if not is_message or is_surely_data(item, settings):
            return False
    return True


def _json_rows(path: Path, settings: ReadSettings) -> Iterator[Row]:
    """A list of rows, an object that holds one such list, a single row, or JSONL under another name."""
    with open_text(path, settings.encoding) as stream:
        first = stream.readline(MAX_ROW_CHARACTERS)
        is_jsonl = isinstance(parse_json_row(first), dict) and bool(stream.read(4096).strip())
    if is_jsonl:
        yield from _jsonl_rows(path, settings)
        return
    with open_text(path, settings.encoding) as stream:
        text = stream.read(MAX_JSON_CHARACTERS + 1)
    if len(text) > MAX_JSON_CHARACTERS or sum(map(text.count, "[{,")) > MAX_JSON_VALUES:
        raise DataError(
            f"{path}: a JSON file may hold {MAX_JSON_CHARACTERS:,} characters, of which {MAX_JSON_VALUES:,} may be "
            "brackets and commas. Use JSONL, a row a line."
        )
    try:
        value = _JSON.decode(text) if text.strip() else []
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno}: it is not whole JSON ({error.msg}). Fix the file.") from None
    except RecursionError:
        raise DataError(f"{path}: {_TOO_DEEP}.") from None
    if _is_conversation(value, settings):
        value = [{"messages": value}]
    elif isinstance(value, dict):
        lists = [child for child in value.values() if isinstance(child, list)]
        value = lists[0] if len(lists) == 1 and not is_surely_data(value, settings) else [value]
    for number, row in enumerate(value if isinstance(value, list) else [value], 1):
        yield Row(f"row {number}", {settings.text_column: row} if isinstance(row, str) else _as_row(row))


def _text_rows(path: Path, settings: ReadSettings) -> Iterator[Row]:
    lines = read_lines(path, settings.encoding)
    if settings.text_unit in ("auto", "line"):
        yield from (line_row(f"line {number}", line, settings, False) for number, line in lines)
        return
    for is_gap, run in groupby(lines, key=lambda line: settings.text_unit == "paragraph" and not line[1].strip()):
        start, size, parts = 0, 0, []
        for number, line in run:
            start, size = start or number, size + len(line)
            if size > MAX_ROW_CHARACTERS:
                raise too_long(path, start)
            parts.append(line)
        if not is_gap:
            # A message about a bad byte names that byte's line, and not the document's first.
            place = next((number for number, line in enumerate(parts, start) if is_undecoded(line)), start)
            yield Row(f"line {place}", {settings.text_column: "".join(parts).strip()})


def _markdown_rows(path: Path, settings: ReadSettings) -> Iterator[Row]:
    """By default the file is one document."""
    return _text_rows(path, replace(settings, text_unit="file") if settings.text_unit == "auto" else settings)


def _bare_rows(path: Path, settings: ReadSettings) -> Iterator[Row]:
    """Of a compressed file whose name does not say what it holds: JSONL, or else text."""
    first = next((line for _, line in read_lines(path, settings.encoding) if line.strip()), "")
    return (_jsonl_rows if first.lstrip().startswith("{") else _text_rows)(path, settings)


FORMATS: dict[str, Callable[[Path, ReadSettings], Iterator[Row]]] = {
    ".jsonl": _jsonl_rows,
    ".ndjson": _jsonl_rows,
    ".json": _json_rows,
    ".csv": delimited_rows,
    ".tsv": delimited_rows,
    ".parquet": parquet_rows,
    ".txt": _text_rows,
    MARKDOWN: _markdown_rows,
    BARE: _bare_rows,
}


def stem_and_format(path: Path) -> tuple[str, str]:
    """`Train.JSONL.gz` gives ("train", ".jsonl")."""
    name = Path(path.name.lower())
    if name.suffix in COMPRESSIONS:
        name = Path(name.stem)
        if not name.suffix[1:2].isalpha():  # As in news.gz, or news.2024.gz
            return name.name, BARE
    return name.stem, MARKDOWN if name.suffix == ".markdown" else name.suffix
