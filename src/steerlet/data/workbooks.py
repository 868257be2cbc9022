"""Excel workbooks. Each sheet that names the needed columns is a shard."""

import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

from steerlet.data.delimited import HEAD_LINES
from steerlet.data.documents import BadRow
from steerlet.data.forms import column_key, needed_columns
from steerlet.data.rows import BLANK, Row, Skipped
from steerlet.data.settings import MAX_WORKBOOK_BYTES, ReadSettings
from steerlet.data.shards import FileShard
from steerlet.errors import DataError, SteerletError, first_line
from steerlet.keys import digest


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


def _text(cell: Any) -> str:
    if isinstance(cell, datetime):
        return cell.isoformat(" ").removesuffix(" 00:00:00")
    return "" if cell is None else str(cell).lower() if isinstance(cell, bool) else str(cell)


def _cells(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # Programs write wrong ones, and rows past them would be lost.
    return enumerate((list(map(_text, row)) for row in sheet.iter_rows(values_only=True)), 1)


def _header(sheet: Any, settings: ReadSettings) -> tuple[int, list[str]] | BadRow | None:
    """The first row that names the most of the needed columns, or why the widest does not. An empty sheet has none."""
    head, found = list(islice((row for row in _cells(sheet) if any(map(str.strip, row[1]))), HEAD_LINES)), []
    problem = None
    for number, cells in sorted(head[:3], key=lambda row: -sum(map(bool, row[1]))) + head[3:]:
        try:
            found.append((-len(needed_columns(cells, settings)), number, cells))
        except BadRow as error:
            problem = problem or error
    return min(found)[1:] if found else problem


@dataclass(frozen=True)
class Sheet:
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
            if not isinstance(found := _header(book[self.title], settings), tuple):
                raise DataError(f"{self.name}: {found}.")
            start, header = found
            columns = {name: header.index(name) for name in needed_columns(header, settings).values()}
            for number, cells in _cells(book[self.title]):
                content: Any = {name: "".join(cells[index : index + 1]) for name, index in columns.items()}
                if not any(map(str.strip, cells)):
                    content = BLANK
                elif number < start:
                    content = Skipped("lines above the header skipped")
                elif all(column_key(name) == column_key(cell) for name, cell in content.items()):
                    content = Skipped("repeats of the header skipped")
                if number != start:
                    yield Row(f"row {number}", content)


def sheets_of(path: Path, settings: ReadSettings) -> tuple[list[Sheet], list[str]]:
    """Those to read, and the titles of the others that are not empty. Hidden ones are among the others."""
    with _opened(path) as book:
        headers = {
            x.title: _header(x, settings) if x.sheet_state == "visible" else "it is hidden" for x in book.worksheets
        }
    titles = [title for title, header in headers.items() if isinstance(header, tuple)]
    others = [title for title, header in headers.items() if header and title not in titles]
    if not titles:
        raise DataError(f"{path}, sheet {others[0]!r}: {headers[others[0]]}." if others else f"{path} holds no text.")
    return [Sheet(file := FileShard(path), title, 3 * file.size // len(titles)) for title in titles], others
