"""Which of a folder's files are its data, by their kinds.

A folder holds either a few files of many rows, with perhaps some notes on them, or many notes, with perhaps a stray
table. Whichever are the many decide, so that no one file displaces the rest.
"""

import statistics
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from pathlib import Path

from steerlet.data.columns import is_surely_data
from steerlet.data.files import WORKBOOKS
from steerlet.data.formats import BARE, FORMATS, MARKDOWN, parsed_content, stem_and_format
from steerlet.data.settings import ReadSettings
from steerlet.data.shards import FileShard
from steerlet.errors import DataError

_TABLES = FORMATS.keys() - {".txt", MARKDOWN, BARE}
_NOT_DATA = {"readme", "license", "licence", "source", "dataset_info", "dataset_infos", "dataset_dict"}
# From so many files on, a folder is taken for someone's notes.
_MANY_FILES = 10
# A larger .txt file is more often a list of documents than one.
_LONGEST_ARTICLE_BYTES = 32_000
_ROWS_TRIED = 100
_NAMES_SHOWN = 3


def _of_kinds(files: list[Path], *kinds: str) -> list[Path]:
    return [file for file in files if stem_and_format(file).format in kinds]


def _first_filled(*choices: list[Path]) -> list[Path]:
    """The first of the lists that is not empty, if any is."""
    return next((files for files in choices if files), [])


def _has_text_column(table: Path, settings: ReadSettings) -> bool:
    """Whether one of a table's first rows surely has the columns of a document."""
    with suppress(DataError):  # As for a header that names no such column
        for row in islice(FileShard(table).rows(settings), _ROWS_TRIED):
            content = parsed_content(row)
            if isinstance(content, dict) and is_surely_data(content, settings):
                return True
    return False


def data_files(files: list[Path], settings: ReadSettings) -> list[Path]:
    """Those of the files that are to be read."""
    candidates = [file for file in files if stem_and_format(file).stem not in _NOT_DATA]
    tables = _of_kinds(candidates, *_TABLES)
    plain = _of_kinds(candidates, ".txt")
    markdown = _of_kinds(candidates, MARKDOWN)
    # Beside other data, a workbook or a bare archive is most often a copy of it.
    last_resorts = _of_kinds(files, *WORKBOOKS, BARE)

    note_count = len(plain) + len(markdown)
    if note_count >= _MANY_FILES and note_count > len(tables) + len(last_resorts):
        tables = [table for table in tables if _has_text_column(table, settings)]
    other_data = _first_filled(tables + plain, last_resorts)
    is_mostly_markdown = len(markdown) >= _MANY_FILES and len(markdown) > len(other_data)
    if is_mostly_markdown and tables and not settings.markdown:
        raise DataError(
            f"there are {len(markdown):,} Markdown files beside {listed(tables)}, and either may be the data. Name one "
            f"kind with a glob in quotes, as in 'FOLDER/**/*{markdown[0].suffix}', or add --data.markdown true."
        )
    if settings.markdown or is_mostly_markdown:
        return _first_filled(sorted(tables + plain + markdown), last_resorts)
    return _first_filled(sorted(tables + plain), last_resorts, markdown)


def is_folder_of_articles(files: list[Path]) -> bool:
    """Whether .txt files lie among many notes and are small, and so are documents rather than lists of documents."""
    sizes = [file.stat().st_size for file in _of_kinds(files, ".txt")]
    if not sizes or len(_of_kinds(files, ".txt", MARKDOWN)) < _MANY_FILES:
        return False
    return statistics.median(sizes) < _LONGEST_ARTICLE_BYTES


def are_notes(files: list[Path], settings: ReadSettings) -> bool:
    """Whether most of the files are someone's documents, whose names are titles."""
    notes = _of_kinds(files, MARKDOWN)
    if settings.text_unit == "file" or is_folder_of_articles(files):
        notes += _of_kinds(files, ".txt")
    return 2 * len(notes) > len(files)


def listed(things: list[Path] | list[str]) -> str:
    """The first few names, for a message."""
    names = []
    for thing in things[:_NAMES_SHOWN]:
        names.append(thing.name if isinstance(thing, Path) else thing)
    text = ", ".join(names)
    if len(things) > len(names):
        text += f" and {len(things) - len(names):,} more"
    return text


def listed_by_kind(files: list[Path]) -> str:
    """Files by their kinds, the commonest first, as in "2 .rtf files (a.rtf, b.rtf); 1 .eml file (c.eml)"."""
    by_kind = defaultdict(list)
    for file in files:
        by_kind[stem_and_format(file).format].append(file)
    phrases = []
    for kind in sorted(by_kind, key=lambda kind: len(by_kind[kind]), reverse=True):
        of_kind = by_kind[kind]
        noun = "file" if len(of_kind) == 1 else "files"
        what = f"{kind} {noun}" if kind else f"{noun} with no extension"
        phrases.append(f"{len(of_kind):,} {what} ({listed(of_kind)})")
    return "; ".join(phrases)
