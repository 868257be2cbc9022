"""Rows from Parquet, in runs that can be read apart. A tiny file can hold a huge table, so sizes are checked first."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from steerlet.data.columns import needed_columns
from steerlet.data.documents import BadRow
from steerlet.data.rows import Row, classes_in
from steerlet.data.settings import MAX_ROW_CHARACTERS, ReadSettings, most_expanded, too_expanded
from steerlet.errors import DataError, first_line

#: A row group, and the rows of it from one up to another
Run = tuple[int, int, int]

_BATCH_BYTES, _MOST_BATCH_ROWS, _BYTES_OF_A_VALUE = 2**26, 256, 8
# A row group is decoded from its start, so more runs of it would mostly skip.
_RUN_BYTES, _MOST_RUNS_OF_A_GROUP = 2**17, 16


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
    every = map(group.column, range(group.num_columns))
    return [x for x in every if x.path_in_schema in columns or x.path_in_schema.partition(".")[0] in columns]


def _batch_rows(group: Any, columns: list[str]) -> int:
    """Each row may repeat the longest value of a dictionary, which is no longer than that dictionary."""
    widest = 1.0
    for chunk in _chunks(group, columns):
        packed = chunk.data_page_offset - chunk.dictionary_page_offset if chunk.has_dictionary_page else 0
        dictionary = packed * chunk.total_uncompressed_size / max(chunk.total_compressed_size, 1)
        widest += dictionary * chunk.num_values / max(group.num_rows, 1)
    return int(max(min(_BATCH_BYTES // widest, _MOST_BATCH_ROWS), 1))


def _check_size(path: Path, file: Any, columns: list[str]) -> None:
    total = 0
    for group in _groups(file):
        size = sum(max(x.total_uncompressed_size, x.num_values * _BYTES_OF_A_VALUE) for x in _chunks(group, columns))
        total += size
        if size > 4 * MAX_ROW_CHARACTERS * max(group.num_rows, 1):
            raise DataError(f"{path}: a row may hold {MAX_ROW_CHARACTERS:,} characters. Split its rows up.")
    if total > most_expanded(path):
        raise too_expanded(path)


def _class_names(file: Any, settings: ReadSettings) -> list[str]:
    schema = file.schema_arrow
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return []
    import datasets

    return classes_in(datasets.Features.from_arrow_schema(schema), needed_columns(schema.names, settings))


def parquet_classes(path: Path, settings: ReadSettings) -> list[str]:
    with _opened(path) as file:
        return _class_names(file, settings)


def parquet_runs(path: Path) -> list[Run]:
    runs = []
    with _opened(path) as file:
        for number, group in enumerate(_groups(file)):
            count = min(max(group.total_byte_size // _RUN_BYTES, 1), _MOST_RUNS_OF_A_GROUP, group.num_rows)
            runs += [(number, i * group.num_rows // count, (i + 1) * group.num_rows // count) for i in range(count)]
    return runs


def parquet_rows(path: Path, settings: ReadSettings, run: Run | None = None) -> Iterator[Row]:
    with _opened(path) as file:
        columns, groups = list(needed_columns(file.schema_arrow.names, settings).values()), _groups(file)
        _check_size(path, file, columns)
        room, names = most_expanded(path), _class_names(file, settings)
        named = {-1: None, **dict(enumerate(names))}
        for number, start, end in [run] if run else ((i, 0, group.num_rows) for i, group in enumerate(groups)):
            before, place = sum(group.num_rows for group in groups[:number]), 0
            for batch in file.iter_batches(_batch_rows(groups[number], columns), [number], columns, use_threads=False):
                if (room := room - batch.nbytes) < 0:
                    raise too_expanded(path)
                skipped = max(start - place, 0)
                for row, content in enumerate(batch[skipped : end - place].to_pylist(), before + place + skipped + 1):
                    if names:  # The label's column is the last.
                        content[columns[-1]] = named.get(content[columns[-1]], content[columns[-1]])
                    yield Row(f"row {row}", content)
                if (place := place + len(batch)) >= end:
                    break
