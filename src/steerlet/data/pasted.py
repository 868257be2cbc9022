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
_JOINERS = "\u200c\u200d"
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
_HEADING = re.compile(r"[^,;]*[:：]")
_GLOSS = re.compile(r"(?<=\S)(?: [-–—]|:) (?![-\d]).*")
_REMARK = re.compile(r"(?<=\S) \(.*\)$")
# A rule, a fence, a list's bracket or a spreadsheet's empty row. Any other marks are a phrase, as an em dash is.
_LAYOUT = re.compile(r"```.*|[-=*_ ]{3,}|[\[\],; ]{2,}|[\[\]]|")
# Alone on a line, these are more often an empty bullet or a slip than a phrase.
_STRAY_MARKS = ("-", "*", "+", ">", ",", ".")
# Marks that would otherwise be taken for a separator, a heading, quotes or emphasis
_PUNCTUATION = re.compile(r"[;；:：\"“”]|\*\*")
# A quoted phrase may hold a separator, and a number its commas.
_CELL = re.compile(r"""[ \[]*(?:"[^"]*"|“[^”]*”|'[^']*')[ \]]*(?=[,;，；、､]|$)|(?:[^,;，；、､]|(?<=\d),(?=\d{3}))+""")
_WRAPPED = re.compile(r"""\*(.+)\*|_(.+)_|`(.+)`|'(.+)'|‘(.+)’|"(.+)"|«(.+)»""")
_TABLE = re.compile(rf"[{{|]|[:=] ?{NUMBER.pattern}$(?<!\d:\d\d)")
_QUOTES = ' "“”「」『』'


class _Line(NamedTuple):
    """`dropped` was taken for a heading or an explanation, though it may have been meant as a phrase."""

    phrases: list[str]
    dropped: str = ""


def visible(text: str) -> str:
    """Without the invisible characters that come with pasted text. A joiner within Persian or an emoji stays."""
    text = _IDLE_JOINER.sub("", text)
    return " ".join("".join(x for x in text if unicodedata.category(x) != "Cf" or x in _JOINERS).split())


def _bare(cell: str) -> str:
    cell = _REMARK.sub("", cell.strip().strip("[]").strip()).rstrip("。")
    while wrapped := _WRAPPED.fullmatch(cell):
        cell = wrapped[wrapped.lastindex or 0].strip()
    cell = cell.strip(_QUOTES)
    return cell.removesuffix(".") if cell.count(".") < 2 else cell


def _cells(line: str) -> list[str]:
    return list(filter(None, map(_bare, _CELL.findall(line))))


def _without_bullets(line: str) -> str:
    """Tabs part cells as semicolons do, and each cell may have a bullet or be one."""
    cells = list(filter(None, map(visible, line.split("\t"))))
    if len(cells) == 1 and cells[0] in _STRAY_MARKS:
        return cells[0]
    if len(cells) > 1 and cells[0] in "–—":  # Before a tab, even a dash with nothing after it is a bullet.
        del cells[0]
    return ";".join(filter(None, (_BULLET.sub("", f"{cell} ").strip() for cell in cells)))


def _read_line(path: Path, number: int, line: str, is_table: bool) -> _Line:
    """Of a table, only the first cell is a phrase."""
    line = _without_bullets(line)
    quoted = _QUOTED.fullmatch(line)
    if quoted and not _TABLE.search(quoted[3] or ""):
        return _Line([quoted[1] or quoted[2]])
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
    first_word = re.search(r"\w+", lines[0]) if lines else None
    return path.suffix.casefold() in _TABLE_SUFFIXES and first_word is not None and first_word[0].casefold() in _HEADERS


def _tell(path: Path, what: str, lines: dict[int, str]) -> None:
    shown = [f"line {number} ({text[:40]!r})" for number, text in islice(lines.items(), _LINES_SHOWN)]
    more = f" and {len(lines) - len(shown):,} more" if len(lines) > len(shown) else ""
    if lines:
        notice(f"In {path}, {what}: {', '.join(shown)}{more}. A phrase in double quotes is read as it stands.")


def phrases_in(path: Path, lines: list[str]) -> list[str]:
    """It tells of each line that may have been meant otherwise."""
    is_table = _has_header(path, lines)
    read = {}
    for number, text in enumerate(lines, 1):
        if not (is_table and number == 1):
            read[number] = _read_line(path, number, text, is_table)

    dropped = {number: line.dropped for number, line in read.items() if line.dropped}
    _tell(path, "taken for headings, explanations or stray marks", dropped)
    several = {number: lines[number - 1] for number, line in read.items() if len(line.phrases) > 1}
    singles = sum(len(line.phrases) == 1 for line in read.values())
    if singles >= len(several):  # In a list with a phrase on each line, a comma may be part of one.
        _tell(path, "read as several phrases", several)
    return [phrase for line in read.values() for phrase in line.phrases]
