"""A cap on a split's documents: a sample of all of it, which is the same for every seed.

Each row draws a number, and those with the lowest are kept, so a smaller cap gives a part of a larger one's. Of a large
split, only parts from all over it are looked at. Each label that is met keeps a row.
"""

import heapq
import random
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from steerlet.console import progress
from steerlet.data.copies import Copy
from steerlet.data.corpus import Corpus
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.parts import SMALL_BYTES, Parts
from steerlet.data.ranges import without_counting
from steerlet.data.rows import Row
from steerlet.data.settings import MAX_LABELS, Split
from steerlet.keys import integer

# The search ends once it has seen this many rows for each that it keeps, this many parts, and enough rows or text.
_ROWS_SEEN_PER_KEPT = 2
_LEAST_PARTS = 16
_ENOUGH_ROWS = 2**17
_ENOUGH_CHARACTERS = 2**27


class _Draw(NamedTuple):
    """A row's lot. Its `priority` is minus the number that it drew, so that a heap has the worst one first."""

    priority: float
    part: int
    row_index: int


class _Search:
    """The rows that a sample is drawn from. Once they have been gone through, `saw_all` says whether they were all."""

    def __init__(self, parts: Parts, cap: int) -> None:
        self.parts = parts
        self.least_rows = _ROWS_SEEN_PER_KEPT * cap
        self.saw_all = True

    def __iter__(self) -> Iterator[tuple[int, int, Row]]:
        """Each row's part, its index there, and the row."""
        least_parts = min(len(self.parts), _LEAST_PARTS)
        rows = 0
        characters = 0
        for number in range(len(self.parts)):
            has_read_enough = rows >= _ENOUGH_ROWS or characters >= _ENOUGH_CHARACTERS
            if number >= least_parts and rows >= self.least_rows and has_read_enough:
                self.saw_all = False
                return
            part = self.parts.spread(("sample",), number)
            is_large = self.parts.size(part) > SMALL_BYTES
            part_characters = 0
            for row_index, row in enumerate(self.parts.rows(part)):
                yield part, row_index, row
                rows += 1
                part_characters += len(str(row.content))
                # A large part is left once `least_parts` such stretches would be enough.
                has_its_rows = row_index * least_parts >= self.least_rows
                if is_large and has_its_rows and part_characters * least_parts >= _ENOUGH_CHARACTERS:
                    self.saw_all = False
                    break
            characters += part_characters


def _with_every_label(best: list[_Draw], best_of_label: dict[str, _Draw], cap: int) -> list[_Draw]:
    """The best draws, of which the worst give way to a row of each label, unless the labels are too many for that."""
    reserved = set()
    if len(best_of_label) <= min(cap, MAX_LABELS):
        reserved = set(best_of_label.values())
    others = sorted(set(best) - reserved, reverse=True)
    return [*reserved, *others][:cap]


def _chosen(corpus: Corpus, parts: Parts, cap: int, notes: dict[str, Any]) -> list[_Draw]:
    """The draws of the rows that the sample keeps. It fills the `notes` that `sample` describes."""
    best: list[_Draw] = []  # A heap
    best_of_label: dict[str, _Draw] = {}
    tally = SkipCounter()
    documents = 0
    generator = random.Random()
    search = _Search(parts, cap)
    for part, row_index, row in search:
        if row_index == 0:
            generator.seed(integer("sample", part))
        draw = _Draw(-generator.random(), part, row_index)
        is_full = len(best) == cap
        # Parsing is most of the cost, so a row that cannot be kept is parsed only for its label.
        if is_full and draw < best[0] and not corpus.has_labels:
            documents += 1
            continue
        document = corpus.document(parts.shard(part), row, tally)
        if document is None:
            continue
        documents += 1
        if is_full:
            heapq.heappushpop(best, draw)
        else:
            heapq.heappush(best, draw)
        if document.label and len(best_of_label) <= MAX_LABELS:
            best_of_label[document.label] = max(best_of_label.get(document.label, draw), draw)

    notes["tally"] = tally
    notes["is_whole"] = search.saw_all and documents <= cap
    notes["documents"] = documents if search.saw_all else parts.row_count
    return _with_every_label(best, best_of_label, cap)


def sample(corpus: Corpus, split: Split, cap: int) -> Copy:
    """A sample of `cap` documents of a split, in the source's order, from the cache.

    Its `notes` count the split's `documents`, `tally` the rows that were skipped, and say whether it `is_whole`.
    """

    def rows(notes: dict[str, Any]) -> Iterator[Row]:
        parts = corpus.parts(split)
        chosen_in = defaultdict(set)
        for draw in _chosen(corpus, parts, cap, notes):
            chosen_in[draw.part].add(draw.row_index)
        with progress(f"Sampling {split} documents", len(chosen_in)) as advance:
            for part, row_indices in sorted(chosen_in.items()):
                file_name = Path(parts.shard(part).name).name
                up_to_last = islice(parts.rows(part), max(row_indices) + 1)
                for row_index, row in enumerate(up_to_last):
                    if row_index in row_indices:
                        yield Row(f"{without_counting(row.place)} of {file_name}", row.content)
                advance(1)

    reading = [corpus.settings.as_stored(), type(corpus.settings).__name__, corpus.folder_labels]
    return Copy.of(corpus.name, [corpus.fingerprints[split], reading, cap], rows)


def capped(corpus: Corpus, split: Split, cap: int | None, tally: SkipCounter) -> Iterator[Document]:
    """A split's documents, or a sample of `cap` of them."""
    shards = corpus.splits[split]
    if cap:
        drawn = sample(corpus, split, cap)
        if not drawn.notes["is_whole"]:
            tally.update(drawn.notes["tally"])
            shards = [drawn]
    return islice(corpus.documents(shards, tally), cap)
