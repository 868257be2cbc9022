"""CSV and TSV as people save them. Every cell stays the text that was written."""

import csv
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from steerlet import spacing
from steerlet.console import counted
from steerlet.data.columns import column_key, needed_columns
from steerlet.data.documents import BadRow
from steerlet.data.headers import HEAD_LINES, Header, choose_header
from steerlet.data.lines import Line, read_lines, too_long
from steerlet.data.rows import BLANK, Row, Skipped
from steerlet.data.settings import MAX_ROW_CHARACTERS, ReadSettings
from steerlet.errors import DataError

_SEPARATORS = ",\t;|"
# In a file of one column, commas and the like are text. No UTF-8 holds this character.
_NO_SEPARATOR = "\ud800"
# In a TSV with no header, a label has at most so many words, and a first text of so many is no column's name.
_MOST_LABEL_WORDS = 3
_LEAST_TEXT_WORDS = 3
# A longer cell is no column's name, and is not worth comparing with one.
_LONGEST_NAME = 100


@dataclass(frozen=True)
class _Layout:
    """How a file's lines are split into cells, and what the cells are called."""

    separator: str
    header: list[str]
    header_line: int  # 0 where the file has none
    is_padded: bool = False  # Spaces stand around the separators.


def _is_filled(line: str) -> bool:
    """Whether a line holds more than separators, which is what a spreadsheet writes for an empty row."""
    return bool(line.strip(_SEPARATORS + " \n"))


def _are_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()


def _split(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return [line]


def _is_label_then_text(lines: list[str]) -> bool:
    """Whether lines have the layout that the PPLM authors' trainer reads. The first must not look like a header."""
    rows = [line.rstrip("\n").split("\t") for line in lines]
    pairs = [row for row in rows if len(row) == 2]
    are_mostly_pairs = 2 * len(pairs) > len(rows)
    if len(rows[0]) != 2 or not are_mostly_pairs:
        return False
    labels = [label for label, _ in pairs]
    if any(len(label.split()) > _MOST_LABEL_WORDS for label in labels):
        return False
    first_label, first_text = rows[0]
    label_recurs = column_key(first_label) in map(column_key, labels[1:])
    return label_recurs or len(spacing.words(first_text)) >= _LEAST_TEXT_WORDS


def _find_layout(path: Path, head: list[Line], settings: ReadSettings) -> _Layout:
    """The layout that a file's first lines show."""
    filled = {number: line for number, line in head if _is_filled(line)}
    candidates = []
    for number, line in filled.items():
        for separator in _SEPARATORS:
            candidates.append(Header(number, _split(line, separator), separator))

    header = choose_header(candidates, settings)
    if header is not None:
        if len(header.cells) == 1:
            return _Layout(_NO_SEPARATOR, header.cells, header.number)
        line = filled[header.number]
        is_padded = f"{header.separator} " in line or f" {header.separator}" in line
        return _Layout(header.separator, header.cells, header.number, is_padded)
    if not settings.exchange_columns and _is_label_then_text(list(filled.values())):
        return _Layout("\t", [settings.label_column, settings.text_column], 0)

    widest_first_line = max(candidates[: len(_SEPARATORS)], key=lambda candidate: len(candidate.cells))
    try:
        needed_columns(widest_first_line.cells, settings)
    except BadRow as problem:
        raise DataError(f"{path}, line {widest_first_line.number}: {problem}, or add a header.") from None
    raise AssertionError("a first line that names the columns would have been chosen")


class _Records:
    """Splits lines into cells. A quoted cell may span lines; a row that fails gives back all but its first line."""

    def __init__(self, path: Path, lines: Iterator[Line], layout: _Layout) -> None:
        self.path = path
        self.lines = lines
        self.layout = layout
        self.is_tsv = layout.separator == "\t"
        self.given_back: deque[Line] = deque()
        # Spreadsheets write empty columns after the last one that has a name.
        self.named_columns = max(number for number, name in enumerate(layout.header, 1) if name.strip())

    def _next_line(self) -> Line | None:
        if self.given_back:
            return self.given_back.popleft()
        return next(self.lines, None)

    def _unquoted(self, line: str) -> list[str]:
        """A line's cells, with any quotes in it taken for text."""
        return line.removesuffix("\n").split(self.layout.separator)

    def _fits(self, cells: list[str]) -> bool:
        """Whether there is a cell for each named column, and nothing beyond them."""
        return self.named_columns <= len(cells) <= len(self.layout.header) and _are_blank(cells[self.named_columns :])

    def _lines_from(self, taken: list[Line]) -> Iterator[str]:
        """The one line in `taken`, and as many more as the reader asks for, which are added to `taken`."""
        first_number, first_text = taken[0]
        yield first_text
        characters = len(first_text)
        while characters <= MAX_ROW_CHARACTERS:
            line = self._next_line()
            if line is None:
                return
            taken.append(line)
            _, text = line
            characters += len(text)
            yield text
        if not self.is_tsv:
            raise too_long(self.path, first_number)

    def _quotes_are_text(self, taken: list[Line], parses: bool) -> bool:
        """Whether the quotes in a row's lines are text. Many programs write TSV, or one column, with no quoting."""
        if self.layout.separator == _NO_SEPARATOR:
            return not parses
        if not self.is_tsv:
            return False
        are_whole_rows = [self._fits(self._unquoted(text)) for _, text in taken if text.strip()]
        if not parses:
            return are_whole_rows[0]
        return len(are_whole_rows) > 1 and all(are_whole_rows)

    def _quoted(self, first: Line) -> list[str] | BadRow:
        """The cells of the row that starts with a line that holds a quote."""
        taken = [first]
        is_padded = self.layout.is_padded
        reader = csv.reader(
            self._lines_from(taken), delimiter=self.layout.separator, strict=not is_padded, skipinitialspace=is_padded
        )
        cells: list[str] | BadRow
        try:
            cells = next(reader)
            parses = self._fits(cells) or _are_blank(cells)
        except csv.Error:
            cells = BadRow('a quote is not closed, or stands alone in a quoted cell. Write it as "" there')
            parses = False

        if self._quotes_are_text(taken, parses):
            _, first_text = first
            cells = self._unquoted(first_text)
        elif parses:
            return cells
        self.given_back.extendleft(reversed(taken[1:]))
        return cells

    def __iter__(self) -> Iterator[tuple[int, list[str] | BadRow]]:
        """The number of each row's first line, and its cells or what is wrong with them."""
        for number, text in iter(self._next_line, None):
            cells = self._quoted((number, text)) if '"' in text else self._unquoted(text)
            if isinstance(cells, list) and not _are_blank(cells) and not self._fits(cells):
                cells = BadRow(
                    f"it has {counted(len(cells), 'cells')} where the header names {self.named_columns}. "
                    f"A cell that holds {self.layout.separator!r} needs double quotes around it"
                )
            yield number, cells


def _read_head(lines: Iterator[Line]) -> list[Line]:
    """The first lines, with at least one that is filled. It is empty if the whole file is blank."""
    head = list(islice(lines, HEAD_LINES))
    if any(_is_filled(text) for _, text in head):
        return head
    for number, text in lines:
        if _is_filled(text):
            return [*head, (number, text)]
    return []


def _repeats_header(cells: list[str], header_keys: list[str]) -> bool:
    """Whether a row is the header again, as in files that were joined. The first cell rules most rows out quickly."""
    if len(cells[0]) >= _LONGEST_NAME or column_key(cells[0]) != header_keys[0]:
        return False
    return list(map(column_key, cells)) == header_keys


def delimited_rows(path: Path, settings: ReadSettings) -> Iterator[Row]:
    """The rows of a CSV or TSV file, with the needed columns alone."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    lines = read_lines(path, settings.encoding)
    head = _read_head(lines)
    if not head:
        return
    layout = _find_layout(path, head, settings)
    indices = {name: layout.header.index(name) for name in needed_columns(layout.header, settings).values()}
    header_keys = [column_key(name) for name in layout.header]

    below_header = []
    for number, text in head:
        if number > layout.header_line:
            below_header.append((number, text))
        elif number < layout.header_line:
            skipped = Skipped("lines above the header skipped") if text.strip() else BLANK
            yield Row(f"line {number}", skipped)

    for number, cells in _Records(path, chain(below_header, lines), layout):
        place = f"line {number}"
        if isinstance(cells, BadRow):
            yield Row(place, cells)
        elif _are_blank(cells):
            yield Row(place, BLANK)
        elif _repeats_header(cells, header_keys):
            yield Row(place, Skipped("repeats of the header skipped"))
        elif layout.is_padded:
            yield Row(place, {name: cells[index].strip() for name, index in indices.items()})
        else:
            yield Row(place, {name: cells[index] for name, index in indices.items()})
