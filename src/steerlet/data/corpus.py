"""A source as documents, with a count of all that was skipped or changed on the way."""

import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from steerlet.console import counted, progress
from steerlet.data.documents import BadEncoding, BadRow, Document, SkipCounter
from steerlet.data.files import WORKBOOKS, find_files, is_saved_dataset
from steerlet.data.formats import FORMATS, parse_json_row, stem_and_format
from steerlet.data.forms import to_document
from steerlet.data.hub import hub_splits
from steerlet.data.labels import HIDDEN, label_key, plain_number
from steerlet.data.local import Local
from steerlet.data.memory import memory_splits
from steerlet.data.parts import Parts
from steerlet.data.rows import Row, Skipped
from steerlet.data.settings import MAX_LABELS, MAX_ROW_CHARACTERS, SPLITS, ReadSettings, Split
from steerlet.data.shards import Shard
from steerlet.errors import DataError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_BROKEN = "broken rows skipped"
_NO_PROMPT = "The pairs are read with no prompt. If a column holds one, name it with --data.prompt_column."
# With on_bad_row=skip, a file that starts with this many broken rows has the wrong column or format.
_HOPELESS = 1000
_LARGE_BYTES = 2**27
_HASHING_THREADS = 8
_ROWS_SEARCHED = 2**17


def is_hub_id(source: str) -> bool:
    path = Path(source)
    return (
        bool(_HUB_ID.fullmatch(source))
        and not path.parent.is_dir()
        and stem_and_format(path)[1] not in (*FORMATS, *WORKBOOKS)
    )


class Corpus:
    """`splits` has the shards of each split that the source gives. `notes` says what was decided about its files."""

    def __init__(self, source: Any, settings: ReadSettings) -> None:
        """`source` is a name, a `Shard`, or data in memory."""
        source = os.fspath(source) if isinstance(source, os.PathLike) else source
        self.name = source if isinstance(source, str) else getattr(source, "name", "")
        self.is_on_hub, local = False, Local(settings)
        self.first: Document
        self._problem: tuple[Shard, Row, BadRow]
        if callable(getattr(source, "rows", None)):
            local.splits = {"train": [source]}
        elif not isinstance(source, str):
            self.name, local.splits = memory_splits(source)
        elif source and is_saved_dataset(folder := Path(source).expanduser()):
            local.add_saved(folder)
        elif source and (found := find_files(source)):
            local.add_files(source, found)
        elif is_hub_id(source):
            self.is_on_hub, local.splits = True, hub_splits(source, settings)
        else:
            raise DataError(
                f"{source!r} does not exist. Give a file, a folder, a glob in quotes, or a Hub dataset's id."
            )
        self.settings, self.notes = local.settings, local.notes
        self.splits = {split: local.splits[split] for split in SPLITS if split in local.splits}
        self._parts: dict[Split, Parts] = {}
        self._spellings: dict[str, str] = {}

    @property
    def folder_labels(self) -> list[str]:
        """Those of its files, which their fingerprints leave out."""
        return [label for shards in self.splits.values() for x in shards if (label := getattr(x, "label", None))]

    @property
    def class_names(self) -> list[str]:
        """Where the source stores labels as numbers and names them, as `ClassLabel` does."""
        shard: Any = self.splits["train"][0]
        return shard.class_names(self.settings) if hasattr(shard, "class_names") else []

    @cached_property
    def _trains_on_hidden(self) -> bool:
        parts = self.parts("train")
        rows = (row.content for number in range(len(parts)) for row in parts.rows(parts.spread(("labels",), number)))
        for row in islice(rows, _ROWS_SEARCHED):
            with suppress(BadRow):
                content = parse_json_row(row) if isinstance(row, str) else row
                if isinstance(content, dict) and label_key(to_document(content, self.settings).label or "") == HIDDEN:
                    return True
        return False

    def _labelled(self, document: Document, written: str, tally: SkipCounter) -> Document:
        """A label is spelled as it first came."""
        key = label_key(written)
        if key == HIDDEN and not self._trains_on_hidden:
            tally["labels of -1, which no training row has, read as none"] += 1
            return replace(document, label=None)
        own = plain_number(written)
        label = (
            self._spellings.setdefault(key, own)
            if len(self._spellings) <= MAX_LABELS
            else self._spellings.get(key, own)
        )
        if label != own:
            tally["labels changed to the spelling in which they first came"] += 1
        return document if label == written else replace(document, label=label)

    @property
    def _last_problem(self) -> str:
        shard, row, problem = self._problem
        advice = ""
        # The flag holds for every file of a source, so for the sake of one it would garble the others.
        if isinstance(problem, BadEncoding) and sum(map(len, self.splits.values())) == 1:
            advice = ", or, if all of it is in another encoding, name that, as in --data.encoding cp1252"
        return f"{shard.name}, {row.place}: {problem}{advice}."

    @cached_property
    def is_large(self) -> bool:
        return sum(shard.size for shards in self.splits.values() for shard in shards) > _LARGE_BYTES

    @cached_property
    def fingerprints(self) -> dict[Split, list[str]]:
        found, is_small = {split: list[str]() for split in self.splits}, not self.is_large
        threads = ThreadPoolExecutor(_HASHING_THREADS)
        with progress("Hashing the corpus", sum(map(len, self.splits.values())), show=not is_small) as advance:
            try:
                for split, shards in self.splits.items():
                    for fingerprint in threads.map(lambda shard: shard.fingerprint(is_small), shards):
                        found[split].append(fingerprint)
                        advance(1)
            finally:
                threads.shutdown(cancel_futures=True)
        return found

    @cached_property
    def has_labels(self) -> bool:
        self.check()
        return self.first.label is not None

    def parts(self, split: Split) -> Parts:
        if split not in self._parts:
            self._parts[split] = Parts(self.splits[split], self.settings)
        return self._parts[split]

    def document(self, shard: Shard, row: Row, tally: SkipCounter, keep_empty: bool = False) -> Document | None:
        """The row's document, or None where the row is skipped and counted."""
        content = parse_json_row(row.content) if isinstance(row.content, str) else row.content
        if isinstance(content, Skipped):
            tally[content.why] += 1
            return None
        try:
            if isinstance(content, BadRow):
                raise content
            document = to_document(content, self.settings)
            if len(document.text) > MAX_ROW_CHARACTERS:
                raise BadRow(f"a row may hold {MAX_ROW_CHARACTERS:,} characters. Split this one up")
        except BadRow as problem:
            self._problem = (shard, row, problem)
            if self.settings.on_bad_row == "refuse":
                raise DataError(f"{self._last_problem} (--data.on_bad_row skip skips such rows.)") from None
            tally[_BROKEN] += 1
            return None
        if not keep_empty and not document.text.strip():
            tally["rows with no text skipped"] += 1
            return None
        document = replace(document, place=f"{shard.name}, {row.place}")
        return self._labelled(document, document.label, tally) if document.label else document

    def documents(self, shards: Iterable[Shard], tally: SkipCounter, keep_empty: bool = False) -> Iterator[Document]:
        for shard in shards:
            is_empty = True
            for row in shard.rows(self.settings):
                if document := self.document(shard, row, tally, keep_empty):
                    is_empty = False
                    yield document
            if is_empty:
                tally["files with no documents"] += 1

    def _check_first(self, shard: Shard) -> None:
        """Refuse a first document that lacks a named label column, and note a pair that lacks a prompt."""
        settings = self.settings
        if self.first.label is None and settings.label_column not in ("label", settings.text_column):
            # Other files may lack the column, but not the first. Read as the text, it is named if missing.
            no_exchange: dict[str, Any] = {f"{role}_column": None for role in settings.exchange_columns}
            label_as_text = replace(settings, text_column=settings.label_column, **no_exchange)
            Corpus(shard, label_as_text).check(keep_empty=True)
        if self.first.is_pair and not self.first.has_prompt and _NO_PROMPT not in self.notes:
            self.notes.append(_NO_PROMPT)

    def check(self, keep_empty: bool = False) -> None:
        """Read the `first` document, so that a wrong column or an empty file is told before any model loads."""
        shards, tally = self.splits["train"], SkipCounter()
        for shard in shards:
            for row in shard.rows(self.settings):
                if document := self.document(shard, row, tally, keep_empty):
                    self.first = document
                    self._check_first(shard)
                    return
                if tally[_BROKEN] >= _HOPELESS:
                    raise DataError(f"no row can be read. {self._last_problem}")
        if tally[_BROKEN]:
            raise DataError(f"no row can be read. {self._last_problem}")
        raise DataError(f"{shards[0].name if len(shards) == 1 else self.name} holds no text. Give it at least one row.")


def describe(tally: SkipCounter | dict[str, int]) -> str:
    return "; ".join(counted(count, what) for what, count in sorted(tally.items()) if count)
