"""Data that a program already holds: a list of texts or rows, a `datasets.Dataset`, or a dict of those by split."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from steerlet.data.hub import dataset_classes, dataset_rows
from steerlet.data.layout import split_named
from steerlet.data.rows import Row
from steerlet.data.settings import ReadSettings, Split
from steerlet.data.shards import Shard
from steerlet.errors import DataError

_PART_ROWS = 256


class MemoryShard:
    """A list or a `datasets.Dataset` as a shard. Each of its parts is named by the index of its first row."""

    def __init__(self, items: Any, name: str) -> None:
        self.items = items
        self.name = name
        self.is_dataset = hasattr(items, "_fingerprint")  # `isinstance` would need `datasets` imported.
        if not (self.is_dataset or isinstance(items, Sequence)):
            raise DataError(f"a source must be a name, a list or a datasets.Dataset, and not a {type(items).__name__}.")

    @cached_property
    def size(self) -> int:
        if self.is_dataset:
            return self.items.data.nbytes
        return sum(len(str(item)) for item in self.items)

    @property
    def row_count(self) -> int:
        return len(self.items)

    def class_names(self, settings: ReadSettings) -> list[str]:
        return dataset_classes(self.items, settings) if self.is_dataset else []

    def parts(self, settings: ReadSettings) -> range:
        return range(0, len(self.items), _PART_ROWS)

    def _items_at(self, indices: range, settings: ReadSettings) -> Iterator[Any]:
        if self.is_dataset and indices:
            selected = self.items.select(indices, keep_in_memory=True)
            return (row.content for row in dataset_rows(selected, self.name, settings))
        return (self.items[index] for index in indices)

    def part_rows(self, start: int, settings: ReadSettings, count: int = _PART_ROWS) -> Iterator[Row]:
        indices = range(start, min(start + count, len(self.items)))
        for index, item in zip(indices, self._items_at(indices, settings), strict=True):
            content = dict(item) if isinstance(item, Mapping) else {settings.text_column: item}
            yield Row(f"row {index + 1}", content)

    def rows(self, settings: ReadSettings) -> Iterator[Row]:
        return self.part_rows(0, settings, len(self.items))

    def fingerprint(self, thorough: bool) -> str:
        if self.is_dataset and not thorough:
            return self.items._fingerprint
        content_hash = hashlib.sha256()
        for item in self.items:
            content_hash.update(json.dumps(item, default=str).encode())
        return content_hash.hexdigest()[:16]


class MemorySource(NamedTuple):
    """What messages call some data in memory, and the shard of each of its splits."""

    name: str
    splits: dict[Split, list[Shard]]


def memory_source(source: Any) -> MemorySource:
    """The splits of a dict of data. Any other data is the training split."""
    by_key = source if isinstance(source, Mapping) else {"train": source}
    key_of: dict[Split, Any] = {}
    for key in by_key:
        split = split_named(str(key))
        if split is not None:
            key_of[split] = key
    # A key that names no split, or the same one as another, is missing from `key_of`.
    if "train" not in key_of or len(key_of) < len(by_key):
        raise DataError(f"a dict of data must have train, and may have validation and test. It has {list(by_key)}.")

    splits: dict[Split, list[Shard]] = {}
    for split, key in key_of.items():
        splits[split] = [MemoryShard(by_key[key], f"the {key} rows in memory")]
    return MemorySource(f"{sum(map(len, by_key.values())):,} rows in memory", splits)
