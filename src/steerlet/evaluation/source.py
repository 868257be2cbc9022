"""The corpus of an evaluation. By default it is the one that the guide learned from, read and split as it was then."""

import os
from collections.abc import Iterator
from typing import Any

from steerlet.console import notice
from steerlet.data.corpus import Corpus
from steerlet.data.default import LanguageReference, Reviews
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.sample import capped
from steerlet.data.settings import ReadSettings, Split
from steerlet.data.splits import HashSplit
from steerlet.errors import DataError


def _is_training_corpus(source: Any, training: dict[str, Any]) -> bool:
    """Whether the source is taken for the one that the guide learned from. One with no name to compare is."""
    if not isinstance(source, str | os.PathLike):
        return True
    return str(source) == training.get("data")


def _opened(source: Any, reading: ReadSettings) -> Corpus:
    """A source's corpus. A run records a built-in one by its name."""
    built_in: dict[str, Any] = {shard.name: shard for shard in (LanguageReference(), Reviews())}
    if isinstance(source, str) and source in built_in:
        return Corpus(built_in[source], reading)
    return Corpus(source, reading)


def _hash_split(corpus: Corpus, recorded: HashSplit | None, is_training_corpus: bool) -> HashSplit:
    """How to make the splits that a corpus lacks.

    Wherever it makes the same splits by hash as the run did, it takes the bounds that the run `recorded`, so that no
    training document is held out.
    """
    default = HashSplit.of(corpus.splits)
    if recorded is None or recorded.makes("validation") != default.makes("validation"):
        return default
    if not is_training_corpus and not recorded.makes("test"):
        return default
    if default.makes("test"):
        return recorded
    return HashSplit(recorded.low, default.high)


class Source:
    """An evaluation's corpus, with its splits."""

    def __init__(self, source: Any, reading: ReadSettings | None, training: dict[str, Any]) -> None:
        """`training` is what the guide's manifest records of its run. With no `source`, that names the corpus."""
        recorded = training.get("reading", {})
        is_training_corpus = _is_training_corpus(source, training)
        if reading is None:
            reading = ReadSettings()
        if is_training_corpus and reading == ReadSettings():
            reading = ReadSettings(**recorded.get("settings", {}))
        if source is not None:
            self.corpus = _opened(source, reading)
        else:
            try:
                self.corpus = _opened(training.get("data", ""), reading)
            except DataError as error:
                raise DataError(f"{error} Name the corpus with --data.source.") from None
        for note in self.corpus.notes:
            notice(note)
        self.name = self.corpus.name
        self.max_documents = recorded.get("max_documents")
        recorded_split = HashSplit(**recorded["split"]) if "split" in recorded else None
        self.split = _hash_split(self.corpus, recorded_split, is_training_corpus)

    def given(self, split: Split) -> Iterator[Document]:
        """The documents among which a split's lie: the corpus's own split of that name, or else its training split."""
        stored_split = split if split in self.corpus.splits else "train"
        return capped(self.corpus, stored_split, self.max_documents, SkipCounter())

    def holds(self, split: Split, identity: int) -> bool:
        """Whether one of the documents of `given(split)` belongs to that split."""
        if split != "train" and split in self.corpus.splits:
            return True
        return self.split(identity) == split

    def documents(self, split: Split) -> Iterator[Document]:
        return (document for document in self.given(split) if self.holds(split, document.identity()))

    def lacks(self, split: Split, what: str) -> DataError:
        """The error for a split that has none of what an experiment needs."""
        return DataError(f"the {split} split of {self.name} has no {what}. Give another --data.source or --split.")
