"""CSV and TSV as people save them. Every cell stays the text that was written."""

import csv
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from steerlet import spacing
from steerlet.console import counted
from steerlet.data.documents import BadRow
from steerlet.data.forms import column_key, needed_columns
from steerlet.data.lines import Line, read_lines, too_long
from steerlet.data.rows import BLANK, Row, Skipped
from steerlet.data.settings import MAX_ROW_CHARACTERS, ReadSettings
from steerlet.errors import DataError

_SEPARATORS = ",\t;|"
# In a file of one column, commas and the like are text. No UTF-8 holds this character.
_NO_SEPARATOR = "\ud800"
HEAD_LINES = 50


@dataclass(frozen=True)
class _Layout:
    separator: str
    header: list[str]
    header_line: int  # 0 where the file has none
    padded: bool = False  # Spaces stand around the separators.


def _split(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return [line]


def _names_columns(cells: list[str], settings: ReadSettings) -> bool:
    try:
        return bool(needed_columns(cells, settings))
    except BadRow:
        return False


def _is_label_then_text(lines: list[str]) -> bool:
    """The layout that the PPLM authors' trainer reads. A first row that might be a header does not pass."""
    rows = [line.rstrip("\n").split("\t") for line in lines]
    pairs = [row for row in rows if len(row) == 2]
    if len(rows[0]) != 2 or 2 * len(pairs) <= len(rows) or any(len(label.split()) > 3 for label, _ in pairs):
        return False
    label, text = rows[0]
    return len(spacing.words(text)) >= 3 or column_key(label) in {column_key(other) for other, _ in pairs[1:]}


def _find_layout(path: Path, head: list[Line], settings: ReadSettings) -> _Layout:
    filled = [(number, line) for number, line in head if line.strip(_SEPARATORS + " \n")]
    found = [
        _Layout(separator, cells, number, padded=f"{separator} " in line or f" {separator}" in line)
        for number, line in filled
        for separator in _SEPARATORS
        if _names_columns(cells := _split(line, separator), settings)
    ]
    if found:
        # A title may be the very word "Text". Then the line that names more of the columns is the header.
        layout = max(found, key=lambda layout: len(needed_columns(layout.header, settings)))
        return layout if len(layout.header) > 1 else replace(layout, separator=_NO_SEPARATOR, padded=False)
    if _is_label_then_text([line for _, line in filled]):
        return _Layout("\t", [settings.label_column, settings.text_column], 0)
    number, line = filled[0]
    try:
        widest = max((_split(line, separator) for separator in _SEPARATORS), key=len)
        needed_columns(widest, settings)
    except BadRow as problem:
        raise DataError(f"{path}, line {number}: {problem}, or add a header.") from None
    raise AssertionError("a line that names the columns would have been found")


class _Records:
    """Splits lines into cells. A quoted cell may span lines; a row that fails gives back all but its first line."""

    def __init__(self, path: Path, lines: Iterator[Line], layout: _Layout) -> None:
        self.path, self.lines, self.layout = path, lines, layout
        self.returned: deque[Line] = deque()
        self.named = max(i for i, name in enumerate(layout.header, 1) if name.strip())

    def _next(self) -> Line | None:
        return self.returned.popleft() if self.returned else next(self.lines, None)

    def _plain(self, line: str) -> list[str]:
        return line.removesuffix("\n").split(self.layout.separator)

    def _fits(self, cells: list[str]) -> bool:
        return self.named <= len(cells) <= len(self.layout.header) and not "".join(cells[self.named :]).strip()

    def _quoted(self, first: Line) -> list[str] | BadRow:
        taken = [first]

        def feed() -> Iterator[str]:
            size = len(first[1])
            yield first[1]
            while size <= MAX_ROW_CHARACTERS and (line := self._next()):
                taken.append(line)
                size += len(line[1])
                yield line[1]
            if size > MAX_ROW_CHARACTERS and not is_tsv:
                raise too_long(self.path, first[0])

        is_tsv, padded = self.layout.separator == "\t", self.layout.padded
        is_one_column = self.layout.separator == _NO_SEPARATOR
        result: list[str] | BadRow
        try:
            result = next(
                csv.reader(feed(), delimiter=self.layout.separator, strict=not padded, skipinitialspace=padded)
            )
            is_good = self._fits(result) or not "".join(result).strip()
        except csv.Error:
            result = BadRow('a quote is not closed, or stands alone in a quoted cell. Write it as "" there')
            is_good = False
        # Many programs write TSV with no quoting at all. Lines that are whole rows by themselves are read that way.
        whole = [self._fits(self._plain(line)) for _, line in taken if line.strip()]
        if (is_one_column and not is_good) or (
            is_tsv and whole[0] and (not is_good or (len(whole) > 1 and all(whole)))
        ):
            result, is_good = self._plain(first[1]), False
        if not is_good:
            self.returned.extendleft(reversed(taken[1:]))
        return result

    def __iter__(self) -> Iterator[tuple[int, list[str] | BadRow]]:
        while line := self._next():
            cells = self._quoted(line) if '"' in line[1] else self._plain(line[1])
            if isinstance(cells, list) and "".join(cells).strip() and not self._fits(cells):
                cells = BadRow(
                    f"it has {counted(len(cells), 'cells')} where the header names {self.named}. "
                    f"A cell that holds {self.layout.separator!r} needs double quotes around it"
                )
            yield line[0], cells


def delimited_rows(path: Path, settings: ReadSettings) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    lines = read_lines(path, settings.encoding)
    head = list(islice(lines, HEAD_LINES))
    if not any(line.strip(_SEPARATORS + " \n") for _, line in head):
        head += islice((line for line in lines if line[1].strip(_SEPARATORS + " \n")), 1)
        if not head or not head[-1][1].strip(_SEPARATORS + " \n"):
            return
    layout = _find_layout(path, head, settings)
    columns = {name: layout.header.index(name) for name in needed_columns(layout.header, settings).values()}
    header = [column_key(name) for name in layout.header]
    for number, line in head:
        if number < layout.header_line:
            yield Row(f"line {number}", Skipped("lines above the header skipped") if line.strip() else BLANK)
    body = chain((line for line in head if line[0] > layout.header_line), lines)
    for number, cells in _Records(path, body, layout):
        place = f"line {number}"
        if isinstance(cells, BadRow):
            yield Row(place, cells)
        elif not "".join(cells).strip():
            yield Row(place, BLANK)
        elif len(cells[0]) < 100 and column_key(cells[0]) == header[0] and list(map(column_key, cells)) == header:
            yield Row(place, Skipped("repeats of the header skipped"))
        else:
            yield Row(place, {name: cells[i].strip() if layout.padded else cells[i] for name, i in columns.items()})
