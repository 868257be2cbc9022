"""Rows from Parquet, in runs that can be read apart. A tiny file can hold a huge table, so sizes are checked first."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from steerlet.data.columns import needed_columns
from steerlet.data.documents import BadRow
from steerlet.data.rows import Row, classes_in
from steerlet.data.settings import MAX_ROW_CHARACTERS, ReadSettings, most_expanded, too_expanded
from steerlet.errors import DataError, first_line

# Rows are decoded in batches of at most so many, and of about so many bytes.
_MOST_BATCH_ROWS = 256
_BATCH_BYTES = 2**26
# Even a null, which takes no room in the file, takes this much once decoded.
_BYTES_OF_A_VALUE = 8
_MOST_BYTES_OF_A_CHARACTER = 4
_RUN_BYTES = 2**17
# A row group is decoded from its start, so more runs of it would mostly skip.
_MOST_RUNS_OF_A_GROUP = 16


class RowRange(NamedTuple):
    """The rows of one row group, from `start` up to `end`."""

    group: int
    start: int
    end: int


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**18) as file:
            yield file
    except BadRow as problem:
        raise DataError(f"{path}: {problem}.") from None
    except (OSError, pyarrow.ArrowException, UnicodeError) as error:
        raise DataError(f"{path} cannot be read as Parquet: {first_line(error)} Copy it again.") from error


def _groups(file: Any) -> list[Any]:
    return [file.metadata.row_group(number) for number in range(file.num_row_groups)]


def _chunks(group: Any, columns: list[str]) -> list[Any]:
    """The metadata of a row group's chunks in these columns. A nested column has a chunk for each leaf."""
    chunks = []
    for index in range(group.num_columns):
        chunk = group.column(index)
        outermost = chunk.path_in_schema.partition(".")[0]
        if chunk.path_in_schema in columns or outermost in columns:
            chunks.append(chunk)
    return chunks


def _batch_rows(group: Any, columns: list[str]) -> int:
    """How many of a group's rows can safely be decoded at once.

    Each value may repeat the longest entry of its dictionary, which is no longer than that dictionary.
    """
    most_row_bytes = 1.0
    for chunk in _chunks(group, columns):
        if not chunk.has_dictionary_page:
            continue
        compressed_bytes = chunk.data_page_offset - chunk.dictionary_page_offset
        dictionary_bytes = compressed_bytes * chunk.total_uncompressed_size / max(chunk.total_compressed_size, 1)
        most_row_bytes += dictionary_bytes * chunk.num_values / max(group.num_rows, 1)
    rows = int(_BATCH_BYTES // most_row_bytes)
    return max(min(rows, _MOST_BATCH_ROWS), 1)


def _check_size(path: Path, groups: list[Any], columns: list[str]) -> None:
    """Refuse a file whose metadata shows that its rows, or all of it, would be too large."""
    file_bytes = 0
    for group in groups:
        group_bytes = 0
        for chunk in _chunks(group, columns):
            group_bytes += max(chunk.total_uncompressed_size, chunk.num_values * _BYTES_OF_A_VALUE)
        if group_bytes > _MOST_BYTES_OF_A_CHARACTER * MAX_ROW_CHARACTERS * max(group.num_rows, 1):
            raise DataError(f"{path}: a row may hold {MAX_ROW_CHARACTERS:,} characters. Split its rows up.")
        file_bytes += group_bytes
    if file_bytes > most_expanded(path):
        raise too_expanded(path)


def _class_names(file: Any, settings: ReadSettings) -> list[str]:
    schema = file.schema_arrow
    # Looking for the word first spares most files the import of `datasets`.
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return []
    import datasets

    return classes_in(datasets.Features.from_arrow_schema(schema), needed_columns(schema.names, settings))


def parquet_classes(path: Path, settings: ReadSettings) -> list[str]:
    """The names of a file's labels, where `datasets` stored those as a `ClassLabel`."""
    with _opened(path) as file:
        return _class_names(file, settings)


def parquet_runs(path: Path) -> list[RowRange]:
    """A file's rows as runs. Each row group is cut into equal ones."""
    runs = []
    with _opened(path) as file:
        for group_index, group in enumerate(_groups(file)):
            by_size = max(group.total_byte_size // _RUN_BYTES, 1)
            count = min(by_size, _MOST_RUNS_OF_A_GROUP, group.num_rows)
            for index in range(count):
                start = index * group.num_rows // count
                end = (index + 1) * group.num_rows // count
                runs.append(RowRange(group_index, start, end))
    return runs


class _RunReader:
    """Decodes runs of an open file, and refuses it once it has given more bytes than it may."""

    def __init__(self, path: Path, file: Any, columns: list[str]) -> None:
        self.path = path
        self.file = file
        self.columns = columns
        self.groups = _groups(file)
        _check_size(path, self.groups, columns)
        self.bytes_left = most_expanded(path)

    def rows(self, run: RowRange) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each row of a run, with its number in the file, from 1."""
        number = sum(group.num_rows for group in self.groups[: run.group]) + run.start
        batch_rows = _batch_rows(self.groups[run.group], self.columns)
        batch_start = 0
        for batch in self.file.iter_batches(batch_rows, [run.group], self.columns, use_threads=False):
            self.bytes_left -= batch.nbytes
            if self.bytes_left < 0:
                raise too_expanded(self.path)
            within_run = batch[max(run.start - batch_start, 0) : run.end - batch_start]
            for content in within_run.to_pylist():
                number += 1
                yield number, content
            batch_start += len(batch)
            if batch_start >= run.end:
                return


def parquet_rows(path: Path, settings: ReadSettings, only: RowRange | None = None) -> Iterator[Row]:
    """The rows of a file, or `only` of one run, with the needed columns alone."""
    with _opened(path) as file:
        columns = needed_columns(file.schema_arrow.names, settings)
        reader = _RunReader(path, file, list(columns.values()))
        class_names = _class_names(file, settings)
        label_names = {-1: None, **dict(enumerate(class_names))}  # `datasets` writes -1 for "no label".
        runs = [RowRange(index, 0, group.num_rows) for index, group in enumerate(reader.groups)]
        if only is not None:
            runs = [only]
        for run in runs:
            for number, content in reader.rows(run):
                if class_names:
                    label = content[columns["label"]]
                    content[columns["label"]] = label_names.get(label, label)
                yield Row(f"row {number}", content)
