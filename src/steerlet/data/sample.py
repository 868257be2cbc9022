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
from typing import Any

from steerlet.console import progress
from steerlet.data.copies import Copy
from steerlet.data.corpus import Corpus
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.parts import SMALL_BYTES, Parts
from steerlet.data.rows import Row
from steerlet.data.settings import MAX_LABELS, Split
from steerlet.keys import integer

_ENOUGH_CHARACTERS, _ENOUGH_ROWS, _LEAST_PARTS = 2**27, 2**17, 16

Drawn = tuple[float, int, int]  # Minus the number drawn, the part, and the row in it


def _offered(parts: Parts, cap: int, notes: dict[str, Any]) -> Iterator[tuple[int, int, Row]]:
    """Each row that is looked at, with its part and its place there. `notes` hears whether those were all."""
    rows = characters = 0
    shares = min(len(parts), _LEAST_PARTS)
    notes["saw_all"] = True
    for number in range(len(parts)):
        if number >= shares and rows >= 2 * cap and (rows >= _ENOUGH_ROWS or characters >= _ENOUGH_CHARACTERS):
            notes["saw_all"] = False
            return
        part, before = parts.spread(("sample",), number), characters
        is_large = parts.size(part) > SMALL_BYTES
        for place, row in enumerate(parts.rows(part)):
            yield part, place, row
            content = row.content
            rows, characters = rows + 1, characters + len(content if isinstance(content, str) else str(content))
            if is_large and place * shares >= 2 * cap and (characters - before) * shares >= _ENOUGH_CHARACTERS:
                notes["saw_all"] = False
                break


def _chosen(corpus: Corpus, parts: Parts, cap: int, notes: dict[str, Any]) -> list[Drawn]:
    kept: list[Drawn] = []
    of_label: dict[str, Drawn] = {}
    tally, documents, generator = SkipCounter(), 0, random.Random()
    for part, place, row in _offered(parts, cap, notes):
        if not place:
            generator.seed(integer("sample", part))
        drawn = (-generator.random(), part, place)
        # Parsing is most of the cost, so a row that cannot be kept is parsed only for its label.
        if len(kept) == cap and drawn < kept[0] and not corpus.has_labels:
            documents += 1
        elif document := corpus.document(parts.shard(part), row, tally):
            documents += 1
            (heapq.heappush if len(kept) < cap else heapq.heappushpop)(kept, drawn)
            if document.label and len(of_label) <= MAX_LABELS:
                of_label[document.label] = max(of_label.get(document.label, drawn), drawn)
    notes.update(tally=tally, is_whole=notes["saw_all"] and documents <= cap)
    notes["documents"] = documents if notes["saw_all"] else parts.row_count
    firsts = set(of_label.values()) if len(of_label) <= min(cap, MAX_LABELS) else set()
    return [*firsts, *sorted(set(kept) - firsts, reverse=True)][:cap]


def sample(corpus: Corpus, split: Split, cap: int) -> Copy:
    """In the source's order. Its `notes` count the split's `documents`, and `tally` the rows that were skipped."""

    def rows(notes: dict[str, Any]) -> Iterator[Row]:
        parts, places = corpus.parts(split), defaultdict(set)
        for _, part, place in _chosen(corpus, parts, cap, notes):
            places[part].add(place)
        with progress(f"Sampling {split} documents", len(places)) as advance:
            for part, own in sorted(places.items()):
                file = Path(parts.shard(part).name).name
                for place, row in enumerate(islice(parts.rows(part), max(own) + 1)):
                    if place in own:
                        yield Row(f"{row.place} of {file}", row.content)
                advance(1)

    reading = [corpus.settings.as_stored(), type(corpus.settings).__name__, corpus.folder_labels]
    return Copy.of(corpus.name, [corpus.fingerprints[split], reading, cap], rows)


def capped(corpus: Corpus, split: Split, cap: int | None, tally: SkipCounter) -> Iterator[Document]:
    """The split's documents, or that many of them."""
    shards = corpus.splits[split]
    if cap and not (drawn := sample(corpus, split, cap)).notes["is_whole"]:
        tally.update(drawn.notes["tally"])
        shards = [drawn]
    return islice(corpus.documents(shards, tally), cap)
