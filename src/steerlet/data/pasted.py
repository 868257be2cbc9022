"""The phrases of a list as people type or paste one: with bullets, numbers, quotes, commas, headings and comments."""

import re
import unicodedata
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from steerlet.console import notice
from steerlet.errors import DataError

NUMBER = re.compile(r"-?\d*\.?\d+")
_LINES_SHOWN = 10
_LINE_CHARACTERS_SHOWN = 40
_JOINERS = "\u200c\u200d"
# A joiner that lacks a character beyond Latin on either side does nothing.
_IDLE_JOINER = re.compile(rf"(?<![^\x00-\u024f])[{_JOINERS}]|[{_JOINERS}](?![^\x00-\u024f])")
_TABLE_SUFFIXES = (".csv", ".tsv")
_HEADERS = ("word", "words", "phrase", "phrases", "term", "terms")
# A dash with no phrase after it is itself the phrase.
_BULLET = re.compile(
    r"^(?:[-*+>] |[–—] (?!$|#\s|\()|[•◦▪‣·●・] ?|-(?=[^\W\d])|\(?\d{1,6}(?:[.)](?: |(?=[^\W\d]))|[、．]| - )"
    r"|\[[ xX]\] |\(?(?:[a-z]|[ivx]+)[.)] |\(?[A-Z]\) )+"
)
# A quoted phrase stands as it is, and only a comment or an explanation may follow it.
_QUOTED = re.compile(r'(?:"([^"]+)"|“([^”]+)”)((?: [-–—] |: | ?#| //| \().*)?')
# A line of one word after # is a hashtag.
_COMMENT = re.compile(r"(?:^(?!#\w+$)|[ ;])(?:#|//).*|(?<=\w\w)# .*")
# A line that ends with a colon
_HEADING = re.compile(r"[^,;]*[:：]")
# An explanation after a spaced dash or a colon
_GLOSS = re.compile(r"(?<=\S)(?: [-–—]|:) (?![-\d]).*")
# A remark in brackets at the end
_REMARK = re.compile(r"(?<=\S) \(.*\)$")
# A rule, a fence, a list's bracket or a spreadsheet's empty row. Any other marks are a phrase, as an em dash is.
_LAYOUT = re.compile(r"```.*|[-=*_ ]{3,}|[\[\],; ]{2,}|[\[\]]|")
# Alone on a line, these are more often an empty bullet or a slip than a phrase.
_STRAY_MARKS = ("-", "*", "+", ">", ",", ".")
# Marks that would otherwise be taken for a separator, a heading, quotes or emphasis
_PUNCTUATION = re.compile(r"[;；:：\"“”]|\*\*")
# A quoted phrase may hold a separator, and a number its commas.
_CELL = re.compile(r"""[ \[]*(?:"[^"]*"|“[^”]*”|'[^']*')[ \]]*(?=[,;，；、､]|$)|(?:[^,;，；、､]|(?<=\d),(?=\d{3}))+""")
# Emphasis or quotes around a whole cell, with a group for each kind
_WRAPPED = re.compile(r"""\*(.+)\*|_(.+)_|`(.+)`|'(.+)'|‘(.+)’|"(.+)"|«(.+)»""")
# Signs of a table, or of a weight after a phrase. A time such as 9:30 is none.
_TABLE = re.compile(rf"[{{|]|[:=] ?{NUMBER.pattern}$(?<!\d:\d\d)")
_QUOTES = ' "“”「」『』'


class _Line(NamedTuple):
    """A line's `phrases`, and what was `dropped` as a heading or an explanation, though it may be a phrase."""

    phrases: list[str]
    dropped: str = ""


def visible(text: str) -> str:
    """A text without the invisible characters that come with pasting. A joiner within Persian or an emoji stays."""
    characters = []
    for character in _IDLE_JOINER.sub("", text):
        is_invisible = unicodedata.category(character) == "Cf"
        if not is_invisible or character in _JOINERS:
            characters.append(character)
    return " ".join("".join(characters).split())


def _unwrapped(cell: str) -> str:
    """A cell without the emphasis or quotes around it, however many layers of them there are."""
    wrapped = _WRAPPED.fullmatch(cell)
    while wrapped:
        cell = wrapped[wrapped.lastindex or 0].strip()  # The one group that matched
        wrapped = _WRAPPED.fullmatch(cell)
    return cell


def _bare(cell: str) -> str:
    """A cell's phrase, without brackets, a remark, emphasis, quotes or a final stop."""
    cell = cell.strip().strip("[]").strip()
    cell = _REMARK.sub("", cell).rstrip("。")
    cell = _unwrapped(cell).strip(_QUOTES)
    if cell.count(".") > 1:  # As in "e.g.", whose last stop belongs to it
        return cell
    return cell.removesuffix(".")


def _cells(line: str) -> list[str]:
    """The phrases that commas and semicolons part."""
    phrases = [_bare(cell) for cell in _CELL.findall(line)]
    return [phrase for phrase in phrases if phrase]


def _without_bullets(line: str) -> str:
    """A line without bullets and numbers. Tabs become semicolons, and each cell between them may have a bullet."""
    cells = [visible(cell) for cell in line.split("\t")]
    cells = [cell for cell in cells if cell]
    if len(cells) == 1 and cells[0] in _STRAY_MARKS:
        return cells[0]
    if len(cells) > 1 and cells[0] in "–—":  # Before a tab, even a dash with nothing after it is a bullet.
        del cells[0]
    # With a space after it, a cell that is nothing but a bullet matches too.
    cells = [_BULLET.sub("", f"{cell} ").strip() for cell in cells]
    return ";".join(cell for cell in cells if cell)


def _read_line(path: Path, number: int, line: str, is_table: bool) -> _Line:
    """The phrases on one line. In a table, only the first cell is one."""
    line = _without_bullets(line)
    quoted = _QUOTED.fullmatch(line)
    if quoted:
        in_straight_quotes, in_curly_quotes, after = quoted.groups(default="")
        if not _TABLE.search(after):
            return _Line([in_straight_quotes or in_curly_quotes])
    line = _COMMENT.sub("", line).strip()
    if _LAYOUT.fullmatch(line) or (path.suffix.casefold() in _TABLE_SUFFIXES and line in (",", ";")):
        return _Line([])
    if line in _STRAY_MARKS:
        return _Line([], line)
    if _PUNCTUATION.fullmatch(line):
        return _Line([line])
    if _HEADING.fullmatch(line):
        return _Line([], line)

    cells = _cells(line)
    if _TABLE.search(line) or (len(cells) > 1 and any(map(NUMBER.fullmatch, cells))):
        raise DataError(f"{path}, line {number}: this is a table, or has weights. Give the words alone.")
    if is_table:
        return _Line(cells[:1])
    gloss = _GLOSS.search(line)
    if gloss:
        return _Line(_cells(line[: gloss.start()]), gloss[0].strip())
    remark = _REMARK.search(line)
    return _Line(cells, remark[0].strip() if remark else "")


def _has_header(path: Path, lines: list[str]) -> bool:
    """Whether a list is a CSV or TSV file whose first line starts with a name such as `word`."""
    if not lines or path.suffix.casefold() not in _TABLE_SUFFIXES:
        return False
    first_word = re.search(r"\w+", lines[0])
    return first_word is not None and first_word[0].casefold() in _HEADERS


def _tell(path: Path, what: str, lines: dict[int, str]) -> None:
    """Give a notice of the first few of these lines, if there are any."""
    if not lines:
        return
    first_lines = islice(lines.items(), _LINES_SHOWN)
    shown = [f"line {number} ({text[:_LINE_CHARACTERS_SHOWN]!r})" for number, text in first_lines]
    more = f" and {len(lines) - len(shown):,} more" if len(lines) > len(shown) else ""
    notice(f"In {path}, {what}: {', '.join(shown)}{more}. A phrase in double quotes is read as it stands.")


def phrases_in(path: Path, lines: list[str]) -> list[str]:
    """The phrases in a list's lines. A notice names each line that may have been meant otherwise."""
    is_table = _has_header(path, lines)
    phrases = []
    dropped = {}
    with_several = {}
    lines_with_one = 0
    for number, text in enumerate(lines, 1):
        if is_table and number == 1:
            continue
        line = _read_line(path, number, text, is_table)
        phrases += line.phrases
        if line.dropped:
            dropped[number] = line.dropped
        if len(line.phrases) > 1:
            with_several[number] = text
        elif line.phrases:
            lines_with_one += 1

    _tell(path, "taken for headings, explanations or stray marks", dropped)
    if lines_with_one >= len(with_several):  # In a list with a phrase on each line, a comma may be part of one.
        _tell(path, "read as several phrases", with_several)
    return phrases
