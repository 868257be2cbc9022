"""Which of a table's first lines is its header. People put titles and notes above it."""

from typing import NamedTuple

from steerlet.data.columns import match_form
from steerlet.data.documents import BadRow
from steerlet.data.settings import ReadSettings

#: How many of a table's first lines are searched for its header
HEAD_LINES = 50


class Header(NamedTuple):
    """A line that may be a table's header: its number, its cells, and in a text file the separator that split it."""

    number: int
    cells: list[str]
    separator: str = ""

    @property
    def width(self) -> int:
        """How many of its cells are filled."""
        return sum(1 for cell in self.cells if cell.strip())


def choose_header(candidates: list[Header], settings: ReadSettings) -> Header | None:
    """The first candidate that names the most of the needed columns, or None if none names them.

    A title may be the very word "Text", which is why the first to name any is not enough. And a row of values may
    read "positive, negative", so a form of last resort counts only where no more than titles stand above it.
    """
    columns_named: list[tuple[Header, int]] = []
    last_resorts = []
    for candidate in candidates:
        try:
            form, columns = match_form(candidate.cells, settings)
        except BadRow:
            continue
        if form.is_last_resort:
            last_resorts.append(candidate)
        else:
            columns_named.append((candidate, len(columns)))
    if columns_named:
        return max(columns_named, key=lambda pair: pair[1])[0]
    if not last_resorts:
        return None

    first = last_resorts[0]
    above = [other for other in candidates if other.number < first.number and other.separator == first.separator]
    if any(other.width > 1 for other in above):
        return None
    return first
