"""Data that a program already holds: a list of texts or rows, a `datasets.Dataset`, or a dict of those by split."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from steerlet.data.hub import SPLIT_NAMES, HubShard
from steerlet.data.rows import Row
from steerlet.data.settings import ReadSettings, Split
from steerlet.data.shards import Shard
from steerlet.errors import DataError


class MemoryShard:
    def __init__(self, rows: Any, name: str) -> None:
        self.given, self.name, self.is_dataset = rows, name, hasattr(rows, "_fingerprint")
        if not (self.is_dataset or isinstance(rows, Sequence)):
            raise DataError(f"a source must be a name, a list or a datasets.Dataset, and not a {type(rows).__name__}.")

    @cached_property
    def size(self) -> int:
        return self.given.data.nbytes if self.is_dataset else sum(len(str(row)) for row in self.given)

    def rows(self, settings: ReadSettings) -> Iterator[Row]:
        if self.is_dataset:
            yield from HubShard(self.name, "", self.given).rows(settings)
            return
        for number, row in enumerate(self.given, 1):
            yield Row(f"row {number}", dict(row) if isinstance(row, Mapping) else {settings.text_column: row})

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
    if "train" not in given or not given.keys() <= SPLIT_NAMES.keys():
        raise DataError(f"a dict of data must have train, and may have validation and test. It has {list(given)}.")
    splits: Any = {SPLIT_NAMES[key]: [MemoryShard(rows, f"the {key} rows in memory")] for key, rows in given.items()}
    return f"{sum(map(len, given.values())):,} rows in memory", splits
