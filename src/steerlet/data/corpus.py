"""A source as documents, with a count of all that was skipped or changed on the way."""

import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from steerlet.console import counted, progress
from steerlet.data.documents import BadEncoding, BadRow, Document, Place, SkipCounter
from steerlet.data.files import WORKBOOKS
from steerlet.data.formats import FORMATS, parsed_content, stem_and_format
from steerlet.data.forms import to_document
from steerlet.data.hub import hub_splits
from steerlet.data.labels import HIDDEN, label_key, plain_number
from steerlet.data.local import read_local
from steerlet.data.memory import memory_source
from steerlet.data.parts import Parts
from steerlet.data.rows import Row, Skipped
from steerlet.data.settings import MAX_LABELS, MAX_ROW_CHARACTERS, SPLITS, ReadSettings, Split
from steerlet.data.shards import FileShard, Shard
from steerlet.errors import DataError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_BROKEN = "broken rows skipped"
_NO_PROMPT = "The pairs are read with no prompt. If a column holds one, name it with --data.prompt_column."
# With on_bad_row=skip, a file that starts with this many broken rows has the wrong column or format.
_HOPELESS = 1000
# A larger corpus is streamed by default, and its files' hashes are kept in the cache.
_LARGE_BYTES = 2**27
_HASHING_THREADS = 8
# How many training rows are searched for the label -1
_ROWS_SEARCHED = 2**17


def is_hub_id(source: str) -> bool:
    """Whether a source looks like OWNER/DATASET, and not like a file that is missing."""
    path = Path(source)
    looks_like_a_file = stem_and_format(path).format in (*FORMATS, *WORKBOOKS)
    return bool(_HUB_ID.fullmatch(source)) and not path.parent.is_dir() and not looks_like_a_file


class _BrokenRow(NamedTuple):
    shard: Shard
    row: Row
    problem: BadRow


class Corpus:
    """A source of any kind, as shards whose rows become documents.

    Attributes:
        name: What messages call it.
        splits: The shards of each split that the source gives.
        settings: How it is read, with what `auto` came to.
        notes: What was decided about its files, for the user to be told.
        first: Its first training document, once `check` has been called.
    """

    first: Document

    def __init__(self, source: Any, settings: ReadSettings) -> None:
        """`source` is a name, a `Shard`, or data in memory."""
        if isinstance(source, os.PathLike):
            source = os.fspath(source)
        self.settings = settings
        self.notes: list[str] = []
        self.is_on_hub = False
        if isinstance(source, str):
            self.name = source
            splits = self._splits_named(source)
        elif callable(getattr(source, "rows", None)):
            self.name = getattr(source, "name", "")
            splits = {"train": [source]}
        else:
            self.name, splits = memory_source(source)
        self.splits = {split: splits[split] for split in SPLITS if split in splits}
        self._parts: dict[Split, Parts] = {}
        self._first_spellings: dict[str, str] = {}  # Of labels, by their keys
        self._last_broken: _BrokenRow | None = None

    def _splits_named(self, source: str) -> dict[Split, list[Shard]]:
        """The shards of what a name stands for, on disk or else on the Hub."""
        local = read_local(source, self.settings)
        if local is not None:
            self.settings = local.settings
            self.notes = local.notes
            return local.splits
        if not is_hub_id(source):
            raise DataError(
                f"{source!r} does not exist. Give a file, a folder, a glob in quotes, or a Hub dataset's id."
            )
        self.is_on_hub = True
        return hub_splits(source, self.settings)

    @property
    def _shards(self) -> list[Shard]:
        return list(chain.from_iterable(self.splits.values()))

    @property
    def folder_labels(self) -> list[str]:
        """The labels that its files get from their folders' names or their own, which their fingerprints leave out."""
        return [shard.label for shard in self._shards if isinstance(shard, FileShard) and shard.label]

    @property
    def class_names(self) -> list[str]:
        """The names of its labels, where the source stores them as numbers and names those, as `ClassLabel` does."""
        shard = self.splits["train"][0]
        return shard.class_names(self.settings) if hasattr(shard, "class_names") else []

    def _training_rows_from_all_over(self) -> Iterator[Row]:
        parts = self.parts("train")
        for number in range(len(parts)):
            yield from parts.rows(parts.spread(("labels",), number))

    @cached_property
    def _trains_on_hidden(self) -> bool:
        """Whether a training row has the label -1. Then it is a class, and not the mark of a hidden label."""
        for row in islice(self._training_rows_from_all_over(), _ROWS_SEARCHED):
            content = parsed_content(row)
            if not isinstance(content, dict):
                continue
            try:
                label = to_document(content, self.settings).label
            except BadRow:
                continue
            if label_key(label or "") == HIDDEN:
                return True
        return False

    def _usual_label(self, written: str, tally: SkipCounter) -> str | None:
        """A label in the spelling in which it first came, or None if it marks a hidden one."""
        key = label_key(written)
        if key == HIDDEN and not self._trains_on_hidden:
            tally["labels of -1, which no training row has, read as none"] += 1
            return None
        spelling = plain_number(written)
        if len(self._first_spellings) <= MAX_LABELS:  # A column of unique values must not fill the memory.
            self._first_spellings.setdefault(key, spelling)
        label = self._first_spellings.get(key, spelling)
        if label != spelling:
            tally["labels changed to the spelling in which they first came"] += 1
        return label

    @property
    def _last_problem(self) -> str:
        """The message for the last broken row that was met."""
        assert self._last_broken
        shard, row, problem = self._last_broken
        advice = ""
        # The flag holds for every file of a source, so for the sake of one it would garble the others.
        if isinstance(problem, BadEncoding) and len(self._shards) == 1:
            advice = ", or, if all of it is in another encoding, name that, as in --data.encoding cp1252"
        return f"{shard.name}, {row.place}: {problem}{advice}."

    @cached_property
    def is_large(self) -> bool:
        return sum(shard.size for shard in self._shards) > _LARGE_BYTES

    @cached_property
    def fingerprints(self) -> dict[Split, list[str]]:
        """The fingerprint of each shard, by split."""
        fingerprints: dict[Split, list[str]] = {split: [] for split in self.splits}
        is_thorough = not self.is_large
        threads = ThreadPoolExecutor(_HASHING_THREADS)
        with progress("Hashing the corpus", len(self._shards), show=self.is_large) as advance:
            try:
                for split, shards in self.splits.items():
                    for fingerprint in threads.map(lambda shard: shard.fingerprint(is_thorough), shards):
                        fingerprints[split].append(fingerprint)
                        advance(1)
            finally:
                threads.shutdown(cancel_futures=True)  # So that Ctrl-C does not wait for every file
        return fingerprints

    @cached_property
    def has_labels(self) -> bool:
        """Whether its first document has a label."""
        self.check()
        return self.first.label is not None

    def parts(self, split: Split) -> Parts:
        """A split as parts that can each be read alone."""
        if split not in self._parts:
            self._parts[split] = Parts(self.splits[split], self.settings)
        return self._parts[split]

    def document(self, shard: Shard, row: Row, tally: SkipCounter, keep_empty: bool = False) -> Document | None:
        """The row's document, or None where the row is skipped and counted."""
        content = parsed_content(row)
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
            self._last_broken = _BrokenRow(shard, row, problem)
            if self.settings.on_bad_row == "refuse":
                raise DataError(f"{self._last_problem} (--data.on_bad_row skip skips such rows.)") from None
            tally[_BROKEN] += 1
            return None
        if not keep_empty and not document.text.strip():
            tally["rows with no text skipped"] += 1
            return None
        label = self._usual_label(document.label, tally) if document.label else None
        return replace(document, label=label, place=Place(shard.name, row.place))

    def documents(self, shards: Iterable[Shard], tally: SkipCounter, keep_empty: bool = False) -> Iterator[Document]:
        """The documents of some of its shards, in order."""
        for shard in shards:
            is_empty = True
            for row in shard.rows(self.settings):
                document = self.document(shard, row, tally, keep_empty)
                if document is not None:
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
        shards = self.splits["train"]
        tally = SkipCounter()
        for shard in shards:
            for row in shard.rows(self.settings):
                document = self.document(shard, row, tally, keep_empty)
                if document is not None:
                    self.first = document
                    self._check_first(shard)
                    return
                if tally[_BROKEN] >= _HOPELESS:
                    raise DataError(f"no row can be read. {self._last_problem}")
        if tally[_BROKEN]:
            raise DataError(f"no row can be read. {self._last_problem}")
        name = shards[0].name if len(shards) == 1 else self.name
        raise DataError(f"{name} holds no text. Give it at least one row.")


def describe(tally: SkipCounter | dict[str, int]) -> str:
    """A tally as one line, such as "3 blank rows skipped; 1 broken row skipped"."""
    return "; ".join(counted(count, what) for what, count in sorted(tally.items()) if count)
