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


class Source:
    def __init__(self, source: Any, reading: ReadSettings | None, training: dict[str, Any]) -> None:
        then = training.get("reading", {})
        is_as_then = source is None or not isinstance(source, str | os.PathLike) or str(source) == training.get("data")
        if is_as_then and reading in (None, ReadSettings()):
            reading = ReadSettings(**then.get("settings", {}))
        name: Any = training.get("data", "") if source is None else source
        built_in: dict[str, Any] = {shard.name: shard for shard in (LanguageReference(), Reviews())}
        reading = reading or ReadSettings()
        try:
            self.corpus = Corpus(built_in.get(name, name) if isinstance(name, str) else name, reading)
        except DataError as error:
            raise error if source is not None else DataError(f"{error} Name the corpus with --data.source.") from None
        for note in self.corpus.notes:
            notice(note)
        self.name, self.max_documents = self.corpus.name, then.get("max_documents")
        self.split = HashSplit.of(self.corpus.splits)
        # Wherever the source makes the same splits by hash as the run's did, no training document may be held out.
        recorded = HashSplit(**then["split"]) if "split" in then else self.split
        if recorded.makes("validation") == self.split.makes("validation") and (is_as_then or recorded.makes("test")):
            self.split = HashSplit(recorded.low, recorded.high if self.split.makes("test") else self.split.high)

    def given(self, split: Split) -> Iterator[Document]:
        return capped(self.corpus, split if split in self.corpus.splits else "train", self.max_documents, SkipCounter())

    def holds(self, split: Split, identity: int) -> bool:
        return (split != "train" and split in self.corpus.splits) or self.split(identity) == split

    def documents(self, split: Split) -> Iterator[Document]:
        return (document for document in self.given(split) if self.holds(split, document.identity()))

    def lacks(self, split: Split, what: str) -> DataError:
        return DataError(f"the {split} split of {self.name} has no {what}. Give another --data.source or --split.")
