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
from steerlet.datamodules.order import Block, Example, Place
from steerlet.keys import digest, permutation
from steerlet.storage import build_once

# Raise it when the same settings would give other examples.
_CACHE_VERSION = 4
#: The key in the tally of `examples` that becomes `read`.
DOCUMENTS_READ = "documents read"


@dataclass(frozen=True)
class Table:
    """`documents` holds the identity of each example's document. `read` counts those that gave none too."""

    examples: Any
    documents: NDArray[np.int64]
    read: int
    tally: SkipCounter


def cached_table(key: object, features: dict[str, Any], examples: Callable[[SkipCounter], Iterator[Example]]) -> Table:
    """The table that `key` names. `examples` is called only if no process has built it yet."""

    def build(folder: Path) -> None:
        tally = SkipCounter()
        columns = datasets.Features(id=datasets.Value("int64"), document=datasets.Value("int64"), **features)
        with ArrowWriter(features=columns, path=str(folder / "examples.arrow")) as writer:
            remaining = examples(tally)
            while batch := list(islice(remaining, 1024)):
                writer.write_batch({name: [example[name] for example in batch] for name in columns})
            writer.finalize()
        (folder / "tally.json").write_text(json.dumps(tally))

    folder = build_once(f"examples-{digest([_CACHE_VERSION, key])}", build)
    table = datasets.Dataset.from_file(str(folder / "examples.arrow"))
    tally = SkipCounter(json.loads((folder / "tally.json").read_text()))
    return Table(table, table.data.column("document").to_numpy(), tally.pop(DOCUMENTS_READ, 0), tally)


@dataclass(frozen=True)
class Indexed:
    """Each epoch is one block: all the training examples, in a keyed order."""

    examples: Any
    rows: NDArray[np.intp]
    seed: int

    def __call__(self, resumed: Place | None) -> Iterator[Block]:
        for epoch in count(resumed.epoch if resumed else 0):
            order: Any = self.rows[permutation((self.seed, "order", epoch), len(self.rows))]
            yield Block(Place(epoch), self.examples, order)
