"""Data that a program already holds: a list of texts or rows, a `datasets.Dataset`, or a dict of those by split."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from steerlet.data.hub import dataset_classes, dataset_rows
from steerlet.data.layout import split_named
from steerlet.data.rows import Row
from steerlet.data.settings import ReadSettings, Split
from steerlet.data.shards import Shard
from steerlet.errors import DataError

_PART_ROWS = 256


class MemoryShard:
    def __init__(self, rows: Any, name: str) -> None:
        self.given, self.name, self.is_dataset = rows, name, hasattr(rows, "_fingerprint")
        if not (self.is_dataset or isinstance(rows, Sequence)):
            raise DataError(f"a source must be a name, a list or a datasets.Dataset, and not a {type(rows).__name__}.")

    @cached_property
    def size(self) -> int:
        return self.given.data.nbytes if self.is_dataset else sum(len(str(row)) for row in self.given)

    @property
    def row_count(self) -> int:
        return len(self.given)

    def class_names(self, settings: ReadSettings) -> list[str]:
        return dataset_classes(self.given, settings) if self.is_dataset else []

    def parts(self, settings: ReadSettings) -> range:
        return range(0, len(self.given), _PART_ROWS)

    def part_rows(self, start: int, settings: ReadSettings, count: int = _PART_ROWS) -> Iterator[Row]:
        numbers = range(start, min(start + count, len(self.given)))
        if self.is_dataset and numbers:
            rows: Any = (
                row.content
                for row in dataset_rows(self.given.select(numbers, keep_in_memory=True), self.name, settings)
            )
        else:
            rows = (self.given[number] for number in numbers)
        for number, row in zip(numbers, rows, strict=True):
            yield Row(f"row {number + 1}", dict(row) if isinstance(row, Mapping) else {settings.text_column: row})

    def rows(self, settings: ReadSettings) -> Iterator[Row]:
        return self.part_rows(0, settings, len(self.given))

    def fingerprint(self, thorough: bool) -> str:
        if self.is_dataset and not thorough:
            return self.given._fingerprint
        found = hashlib.sha256()
        for row in self.given:
            found.update(json.dumps(row, default=str).encode())
        return found.hexdigest()[:16]


def memory_splits(source: Any) -> tuple[str, dict[Split, list[Shard]]]:
    """What messages call it, and its shards."""
    given = source if isinstance(source, Mapping) else {"train": source}
    named = [split_named(str(key)) for key in given]
    if "train" not in named or None in named or len(set(named)) < len(named):
        raise DataError(f"a dict of data must have train, and may have validation and test. It has {list(given)}.")
    splits: Any = {split_named(key): [MemoryShard(rows, f"the {key} rows in memory")] for key, rows in given.items()}
    return f"{sum(map(len, given.values())):,} rows in memory", splits
