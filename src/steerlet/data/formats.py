"""Rows from each kind of file.

`datasets`' own loaders turn NA into None, 007 into 7.0 and dates into datetimes, and cannot name a bad line. So local
files are parsed by the standard library and pyarrow, and `datasets` holds what is made of them.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from steerlet.data.columns import is_surely_data
from steerlet.data.delimited import delimited_rows
from steerlet.data.documents import BadRow
from steerlet.data.lines import COMPRESSIONS, Line, is_undecoded, open_text, read_lines, too_long
from steerlet.data.parquet import parquet_rows
from steerlet.data.rows import BLANK, Parsed, Row
from steerlet.data.settings import MAX_JSON_CHARACTERS, MAX_JSON_VALUES, MAX_NESTING, MAX_ROW_CHARACTERS, ReadSettings
from steerlet.errors import DataError

_ARRAY_OF_ROWS = re.compile(r"\s*\[(?!.*\]\s*\n\s*[\[{])")  # Not a first line that is a list, with rows after it
#: The format of a compressed file with no other extension.
BARE = ".gz"
MARKDOWN = ".md"
_TOO_DEEP = f"it is nested more than {MAX_NESTING} deep. Flatten it"
# A longer number stays a text, since making an int of it takes quadratic time.
_MOST_DIGITS = 100
# How much of a file is looked at to tell a list of rows from JSONL
_PEEKED_CHARACTERS = 4096


class _Fraction(float):
    """A fraction from JSON. It is a number to a chat template, but as a text or a label it stays as it was written."""

    def __init__(self, written: str) -> None:
        self.written = written

    def __str__(self) -> str:
        return self.written


def _integer(written: str) -> int | str:
    """An integer from JSON, or its text where an int would not spell it the same."""
    if len(written) > _MOST_DIGITS or written == "-0":
        return written
    return int(written)


# NaN and Infinity are missing values, and a string may hold a raw tab or line break.
_JSON = json.JSONDecoder(parse_int=_integer, parse_float=_Fraction, parse_constant=lambda _: None, strict=False)


def _as_row(value: Any) -> dict[str, Any] | BadRow:
    """A JSON value as a row, if it is an object that is not nested too deep."""
    if not isinstance(value, dict):
        return BadRow('it is not an object. Write each row like {"text": "..."}')
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        deeper = []
        for container in level:
            children = container.values() if isinstance(container, dict) else container
            deeper += [child for child in children if isinstance(child, dict | list)]
        if not deeper:
            return value
        level = deeper
    return BadRow(_TOO_DEEP)


def parse_json_row(text: str) -> dict[str, Any] | BadRow:
    """A line of JSONL as a row, or what is wrong with it."""
    try:
        return _as_row(_JSON.decode(text))
    except json.JSONDecodeError as error:
        return BadRow(f"it is not whole JSON ({error.msg.removesuffix(' at')}, column {error.colno}). Fix the line")
    except RecursionError:
        return BadRow(_TOO_DEEP)


def parsed_content(row: Row) -> Parsed:
    """A row's content, parsed if it was still JSON."""
    if isinstance(row.content, str):
        return parse_json_row(row.content)
    return row.content


def line_row(place: object, line: str, settings: ReadSettings, is_json: bool) -> Row:
    """A line of a JSONL or text file as a row."""
    if not line or line.isspace():
        return Row(place, BLANK)
    if is_json:
        return Row(place, line)
    return Row(place, {settings.text_column: line.strip()})


def _line_rows(path: Path, settings: ReadSettings, is_json: bool) -> Iterator[Row]:
    for number, line in read_lines(path, settings.encoding):
        yield line_row(f"line {number}", line, settings, is_json)


def is_json_array(path: Path, settings: ReadSettings) -> bool:
    """Whether a file that is named as JSONL is one list of rows."""
    with open_text(path, settings.encoding) as stream:
        return bool(_ARRAY_OF_ROWS.match(stream.read(_PEEKED_CHARACTERS)))


def _is_jsonl(path: Path, settings: ReadSettings) -> bool:
    """Whether a file that is named as JSON has a whole row on its first line, and more after it."""
    with open_text(path, settings.encoding) as stream:
        first_line = stream.readline(MAX_ROW_CHARACTERS)
        return isinstance(parse_json_row(first_line), dict) and bool(stream.read(_PEEKED_CHARACTERS).strip())


def _jsonl_rows(path: Path, settings: ReadSettings) -> Iterator[Row]:
    if is_json_array(path, settings):
        return _json_rows(path, settings)
    return _line_rows(path, settings, is_json=True)


def _read_json(path: Path, settings: ReadSettings) -> Any:
    """The value of a whole JSON file. That of an empty file is an empty list."""
    with open_text(path, settings.encoding) as stream:
        text = stream.read(MAX_JSON_CHARACTERS + 1)
    most_values = sum(text.count(mark) for mark in "[{,")
    if len(text) > MAX_JSON_CHARACTERS or most_values > MAX_JSON_VALUES:
        raise DataError(
            f"{path}: a JSON file may hold {MAX_JSON_CHARACTERS:,} characters, of which {MAX_JSON_VALUES:,} may be "
            "brackets and commas. Use JSONL, a row a line."
        )
    if not text.strip():
        return []
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno}: it is not whole JSON ({error.msg}). Fix the file.") from None
    except RecursionError:
        raise DataError(f"{path}: {_TOO_DEEP}.") from None


def _is_conversation(value: Any, settings: ReadSettings) -> bool:
    """Whether a JSON file's value is the messages of one conversation, and not a list of rows."""
    if not (isinstance(value, list) and value):
        return False
    for item in value:
        is_message = isinstance(item, dict) and "role" in item and "content" in item
        if not is_message or is_surely_data(item, settings):
            return False
    return True


def _items_of(value: Any, settings: ReadSettings) -> list[Any]:
    """The rows in a JSON file's value: a list of them, an object that holds one such list, or a single row."""
    if _is_conversation(value, settings):
        return [{"messages": value}]
    if isinstance(value, list):
        return value
    if isinstance(value, dict) and not is_surely_data(value, settings):
        lists = [child for child in value.values() if isinstance(child, list)]
        if len(lists) == 1:
            return lists[0]
    return [value]


def _json_rows(path: Path, settings: ReadSettings) -> Iterator[Row]:
    if _is_jsonl(path, settings):
        yield from _jsonl_rows(path, settings)
        return
    for number, item in enumerate(_items_of(_read_json(path, settings), settings), 1):
        content = {settings.text_column: item} if isinstance(item, str) else _as_row(item)
        yield Row(f"row {number}", content)


def _joined_row(path: Path, lines: Iterable[Line], settings: ReadSettings) -> Row:
    """Consecutive lines as one row."""
    texts: list[str] = []
    first_number = 0
    characters = 0
    for number, text in lines:
        if not texts:
            first_number = number
        characters += len(text)
        if characters > MAX_ROW_CHARACTERS:
            raise too_long(path, first_number)
        texts.append(text)
    # A message about a bad byte names that byte's line, and not the document's first.
    undecoded = (number for number, text in enumerate(texts, first_number) if is_undecoded(text))
    place = f"line {next(undecoded, first_number)}"
    return Row(place, {settings.text_column: "".join(texts).strip()})


def _text_rows(path: Path, settings: ReadSettings) -> Iterator[Row]:
    """The rows of a text file: its lines, its paragraphs or all of it."""
    if settings.text_unit in ("auto", "line"):
        yield from _line_rows(path, settings, is_json=False)
        return

    def is_between_documents(line: Line) -> bool:
        _, text = line
        return settings.text_unit == "paragraph" and not text.strip()

    for is_gap, lines in groupby(read_lines(path, settings.encoding), key=is_between_documents):
        if not is_gap:
            yield _joined_row(path, lines, settings)


def _markdown_rows(path: Path, settings: ReadSettings) -> Iterator[Row]:
    """The rows of a Markdown file, which by default is one document."""
    if settings.text_unit == "auto":
        settings = replace(settings, text_unit="file")
    return _text_rows(path, settings)


def _bare_rows(path: Path, settings: ReadSettings) -> Iterator[Row]:
    """The rows of a compressed file whose name does not say what it holds: JSONL, or else text."""
    filled_lines = (line for _, line in read_lines(path, settings.encoding) if line.strip())
    if next(filled_lines, "").lstrip().startswith("{"):
        return _jsonl_rows(path, settings)
    return _text_rows(path, settings)


#: The reader of each format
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


class FileName(NamedTuple):
    """A file's name in lower case, as its `stem` and its `format`, which is an extension with its dot."""

    stem: str
    format: str


def stem_and_format(path: Path) -> FileName:
    """A file's name without any compression: `Train.JSONL.gz` gives ("train", ".jsonl")."""
    name = Path(path.name.lower())
    if name.suffix in COMPRESSIONS:
        name = Path(name.stem)
        if not name.suffix[1:2].isalpha():  # As in news.gz, or news.2024.gz
            return FileName(name.name, BARE)
    if name.suffix == ".markdown":
        return FileName(name.stem, MARKDOWN)
    return FileName(name.stem, name.suffix)
