"""Examples that are cut once, and kept in the cache as memory-mapped `datasets` tables."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from datasets.arrow_writer import ArrowWriter
from numpy.typing import NDArray

from steerlet.data.documents import SkipCounter
from steerlet.datamodules.order import Block, EpochStart, Example
from steerlet.keys import digest, permutation
from steerlet.storage import build_once

# Raise it when the same settings would give other examples.
_CACHE_VERSION = 5
_EXAMPLES_WRITTEN_AT_ONCE = 1024
#: The key under which a table's maker counts its documents in the tally. It becomes `Table.documents_read`.
DOCUMENTS_READ = "documents read"


@dataclass(frozen=True)
class ExampleTable:
    """The examples that were cut from some documents.

    Attributes:
        examples: A `datasets.Dataset`.
        documents: [examples], the identity of each example's document.
        documents_read: How many documents were read, with those that gave no example.
        tally: What was skipped or changed on the way.
    """

    examples: Any
    documents: NDArray[np.int64]
    documents_read: int
    tally: SkipCounter


def _write(path: Path, features: dict[str, Any], examples: Iterator[Example]) -> None:
    columns = datasets.Features(id=datasets.Value("int64"), document=datasets.Value("int64"), **features)
    with ArrowWriter(features=columns, path=str(path)) as writer:
        while True:
            batch = list(islice(examples, _EXAMPLES_WRITTEN_AT_ONCE))
            if not batch:
                break
            by_column = {}
            for name in columns:
                by_column[name] = [example[name] for example in batch]
            writer.write_batch(by_column)
        writer.finalize()


def cached_table(
    key: object, features: dict[str, Any], examples: Callable[[SkipCounter], Iterator[Example]]
) -> ExampleTable:
    """The table that `key` names. `examples` is called only if no process has built it yet."""

    def build(folder: Path) -> None:
        tally = SkipCounter()
        _write(folder / "examples.arrow", features, examples(tally))
        (folder / "tally.json").write_text(json.dumps(tally))

    folder = build_once(f"examples-{digest([_CACHE_VERSION, key])}", build)
    dataset = datasets.Dataset.from_file(str(folder / "examples.arrow"))
    tally = SkipCounter(json.loads((folder / "tally.json").read_text()))
    documents_read = tally.pop(DOCUMENTS_READ, 0)
    return ExampleTable(dataset, dataset.data.column("document").to_numpy(), documents_read, tally)


@dataclass(frozen=True)
class Indexed:
    """The `Blocks` of an indexed corpus. Each epoch is one: the training `rows` of `examples`, in a keyed order."""

    examples: Any
    rows: NDArray[np.intp]
    seed: int

    def __call__(self, start: EpochStart | None) -> Iterator[Block]:
        first_epoch = start.epoch if start else 0
        for epoch in count(first_epoch):
            order: Any = self.rows[permutation((self.seed, "order", epoch), len(self.rows))]
            yield Block(EpochStart(epoch), self.examples, order)
