"""A source as documents, with a count of all that was skipped or changed on the way."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from steerlet.console import counted
from steerlet.data.documents import BadRow, Document, Tally
from steerlet.data.files import find_files, is_folder_of_articles, sort_into_splits
from steerlet.data.formats import FORMATS, parse_json_row, stem_and_format
from steerlet.data.forms import to_document
from steerlet.data.hub import hub_splits
from steerlet.data.memory import memory_splits
from steerlet.data.parts import Parts
from steerlet.data.rows import Row, Skipped
from steerlet.data.settings import DATA_VERSION, MAX_ROW_CHARACTERS, SPLITS, ReadSettings, Split
from steerlet.data.shards import FileShard, Shard
from steerlet.errors import DataError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_BROKEN = "broken rows skipped"
# With on_bad_row=skip, a file that starts with this many broken rows has the wrong column or format.
_HOPELESS = 1000
_LARGE_BYTES = 2**27


def is_hub_id(source: str) -> bool:
    path = Path(source)
    return bool(_HUB_ID.fullmatch(source)) and not path.parent.is_dir() and stem_and_format(path)[1] not in FORMATS


def _listed(files: list[Path]) -> str:
    return ", ".join(file.name for file in files[:3]) + (f" and {len(files) - 3:,} more" if len(files) > 3 else "")


class Corpus:
    """`splits` has the shards of each split that the source gives. `notes` says what was decided about its files."""

    def __init__(self, source: Any, settings: ReadSettings, version: int = DATA_VERSION) -> None:
        """`source` is a name, a `Shard`, or data in memory."""
        source = os.fspath(source) if isinstance(source, os.PathLike) else source
        self.settings, self.version = settings, version
        self._parts: dict[Split, Parts] = {}
        self.name = source if isinstance(source, str) else getattr(source, "name", "")
        self.notes: list[str] = []
        self.is_on_hub = False
        self._spellings: dict[str, str] = {}
        self._problem: tuple[Shard, Row, BadRow]
        self.splits: dict[Split, list[Shard]]
        self.first: Document
        if callable(getattr(source, "rows", None)):
            self.splits = {"train": [source]}
        elif not isinstance(source, str):
            self.name, self.splits = memory_splits(source)
        elif source and (found := find_files(source)):
            self.splits = self._local_splits(*found)
        elif is_hub_id(source):
            self.is_on_hub = True
            self.splits = hub_splits(source, settings)
        else:
            raise DataError(
                f"{source!r} does not exist. Give a file, a folder, a glob in quotes, or a Hub dataset's id."
            )

    def _local_splits(self, files: list[Path], passed_over: list[Path]) -> dict[Split, list[Shard]]:
        splits, left_out = sort_into_splits(files)
        if passed_over:
            self.notes.append(f"Not data, and not read: {_listed(passed_over)}.")
        if left_out:
            self.notes.append(f"Named for no split, and not read: {_listed(left_out)}.")
        if self.settings.text_unit == "auto" and is_folder_of_articles(files):
            self.settings = replace(self.settings, text_unit="file")
            self.notes.append("Each .txt file is read as one document. For one a line, add --data.text_unit line.")
        return {split: [FileShard(file) for file in splits[split]] for split in SPLITS if split in splits}

    @property
    def _last_problem(self) -> str:
        shard, row, problem = self._problem
        return f"{shard.name}, {row.place}: {problem}."

    @cached_property
    def is_large(self) -> bool:
        return sum(shard.size for shards in self.splits.values() for shard in shards) > _LARGE_BYTES

    @cached_property
    def fingerprints(self) -> dict[Split, list[str]]:
        return {split: [x.fingerprint(thorough=not self.is_large) for x in own] for split, own in self.splits.items()}

    @cached_property
    def has_labels(self) -> bool:
        self.check()
        return self.first.label is not None

    def parts(self, split: Split) -> Parts:
        if split not in self._parts:
            self._parts[split] = Parts(self.splits[split], self.settings)
        return self._parts[split]

    def document(self, shard: Shard, row: Row, tally: Tally, keep_empty: bool = False) -> Document | None:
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
        if document.label:
            label = self._spellings.setdefault(document.label.casefold(), document.label)
            if label != document.label:
                tally["labels changed to the case in which they first came"] += 1
                return replace(document, label=label)
        return document

    def documents(self, shards: Iterable[Shard], tally: Tally, keep_empty: bool = False) -> Iterator[Document]:
        for shard in shards:
            is_empty = True
            for row in shard.rows(self.settings):
                if document := self.document(shard, row, tally, keep_empty):
                    is_empty = False
                    yield document
            if is_empty:
                tally["files with no documents"] += 1

    def check(self, keep_empty: bool = False) -> None:
        """Read the `first` document, so that a wrong column or an empty file is told before any model loads."""
        shards, tally = self.splits["train"], Tally()
        for shard in shards:
            for row in shard.rows(self.settings):
                if document := self.document(shard, row, tally, keep_empty):
                    self.first = document
                    return
                if tally[_BROKEN] >= _HOPELESS:
                    raise DataError(f"no row can be read. {self._last_problem}")
        if tally[_BROKEN]:
            raise DataError(f"no row can be read. {self._last_problem}")
        raise DataError(f"{shards[0].name if len(shards) == 1 else self.name} holds no text. Give it at least one row.")


def describe(tally: Tally | dict[str, int]) -> str:
    return "; ".join(counted(count, what) for what, count in sorted(tally.items()) if count)
