"""What Time Control's two DataModules share: documents as outlines, with their sentences' features."""

import heapq
from collections.abc import Iterable, Iterator
from functools import cached_property

from steerlet.data.documents import Document
from steerlet.data.outline import Splitter
from steerlet.datamodules.featured import FeaturedDataModule
from steerlet.guides.time_control.sentence_features import Featured, SentenceReader

# Those of a stream or a brief run are computed by every rank, and held in memory.
_DOCUMENTS_FOR_STATISTICS, _UNCACHED_DOCUMENTS, _TRIAL_DOCUMENTS = 2048, 256, 2


class SentenceDataModule(FeaturedDataModule):
    splitter: Splitter
    reader: SentenceReader | None = None

    def read_by(self, reader: SentenceReader | None) -> None:
        if reader != self.reader:
            self.reader, self.store = reader, reader.new_store() if reader else None

    def featured(self, documents: Iterable[Document]) -> Iterator[Featured]:
        if self.reader:
            return self.reader.read(documents, self.store)
        return (Featured(document.identity(), self.splitter(document)) for document in documents)

    @cached_property
    def training_documents(self) -> list[Featured]:
        """Those that a plan's statistics are taken from. No held-out document is among them."""
        own = (found for found in self.featured(self.selection.some()) if self.used_split(found.identity) == "train")
        most = _UNCACHED_DOCUMENTS if self.streaming or self.is_brief else _DOCUMENTS_FOR_STATISTICS
        return heapq.nsmallest(_TRIAL_DOCUMENTS if self.is_trial else most, own, key=lambda one: one.identity)
