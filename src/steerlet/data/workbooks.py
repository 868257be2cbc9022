"""Excel workbooks. Each sheet that names the needed columns is a shard."""

import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from steerlet.data.columns import column_key, is_surely_data, needed_columns
from steerlet.data.documents import BadRow
from steerlet.data.headers import HEAD_LINES, Header, choose_header
from steerlet.data.rows import BLANK, Row, Skipped
from steerlet.data.settings import MAX_WORKBOOK_BYTES, ReadSettings
from steerlet.data.shards import TYPICAL_COMPRESSION, FileShard
from steerlet.errors import DataError, SteerletError, first_line
from steerlet.keys import digest

# Where no row names the needed columns, the widest of so many first rows is taken to have been meant as the header.
_LIKELY_HEADER_ROWS = 3


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise DataError(f"{path}: a workbook may hold {MAX_WORKBOOK_BYTES:,} bytes, unpacked. Save it as CSV.")
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            yield book
    except SteerletError:
        raise
    except Exception as error:  # Its zip and XML readers each raise their own kinds.
        raise DataError(
            f"{path} cannot be read as a workbook: {first_line(error)}. Save it again, as .xlsx."
        ) from error


def _cell_text(cell: Any) -> str:
    if cell is None:
        return ""
    if isinstance(cell, datetime):
        return cell.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(cell, bool):
        return str(cell).lower()
    return str(cell)


def _numbered_rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # Programs write wrong ones, and rows past them would be lost.
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        yield number, [_cell_text(cell) for cell in row]


def _find_header(sheet: Any, settings: ReadSettings) -> Header | None:
    """A sheet's header, or None for an empty sheet. It raises BadRow if no row names the needed columns."""
    rows = (Header(number, cells) for number, cells in _numbered_rows(sheet))
    head = list(islice((row for row in rows if row.width), HEAD_LINES))
    header = choose_header(head, settings)
    if header is None and head:
        likeliest = max(head[:_LIKELY_HEADER_ROWS], key=lambda row: row.width)
        needed_columns(likeliest.cells, settings)  # It raises the error that lists this row's columns.
        raise BadRow(f"row {likeliest.number} may be a header or a row of values. Remove the rows above the header")
    return header


@dataclass(frozen=True)
class Sheet:
    """One sheet of a workbook, as a shard."""

    file: FileShard
    title: str
    size: int

    @property
    def name(self) -> str:
        return f"{self.file.name}, sheet {self.title!r}"

    def fingerprint(self, thorough: bool) -> str:
        return digest([self.file.fingerprint(thorough), self.title])

    def rows(self, settings: ReadSettings) -> Iterator[Row]:
        with _opened(self.file.path) as book:
            sheet = book[self.title]
            try:
                header = _find_header(sheet, settings)
            except BadRow as problem:
                raise DataError(f"{self.name}: {problem}.") from None
            if header is None:
                raise DataError(f"{self.name} holds no text.")
            indices = {name: header.cells.index(name) for name in needed_columns(header.cells, settings).values()}
            for number, cells in _numbered_rows(sheet):
                if number != header.number:
                    yield Row(f"row {number}", _content(cells, indices, is_above_header=number < header.number))


def _content(cells: list[str], indices: dict[str, int], is_above_header: bool) -> dict[str, str] | Skipped:
    """A row's cells in the columns that have these indices, or why it is skipped."""
    if not any(cell.strip() for cell in cells):
        return BLANK
    if is_above_header:
        return Skipped("lines above the header skipped")
    content = {}
    for name, index in indices.items():
        content[name] = cells[index] if index < len(cells) else ""  # A row ends at its last filled cell.
    if all(column_key(name) == column_key(cell) for name, cell in content.items()):
        return Skipped("repeats of the header skipped")
    return content


class Sheets(NamedTuple):
    """The sheets of a workbook that are `read`, and the titles of those that are not empty but are `left_out`."""

    read: list[Sheet]
    left_out: list[str]


def sheets_of(path: Path, settings: ReadSettings) -> Sheets:
    """A workbook's visible sheets that name the needed columns. Forms of last resort count only beside no others."""
    headers: dict[str, Header] = {}
    problems: dict[str, object] = {}
    with _opened(path) as book:
        all_titles = [sheet.title for sheet in book.worksheets]
        for sheet in book.worksheets:
            if sheet.sheet_state != "visible":
                problems[sheet.title] = "it is hidden"
                continue
            try:
                header = _find_header(sheet, settings)
            except BadRow as problem:
                problems[sheet.title] = problem
                continue
            if header is not None:
                headers[sheet.title] = header
    if not headers and not problems:
        raise DataError(f"{path} holds no text.")
    if not headers:
        title = next(iter(problems))
        raise DataError(f"{path}, sheet {title!r}: {problems[title]}.")

    titles = [title for title, header in headers.items() if is_surely_data(header.cells, settings)]
    if not titles:
        titles = list(headers)
    unread = (headers.keys() | problems.keys()).difference(titles)
    file = FileShard(path)
    size = TYPICAL_COMPRESSION * file.size // len(titles)
    return Sheets([Sheet(file, title, size) for title in titles], [title for title in all_titles if title in unread])
