"""What Time Control's two DataModules share: documents as outlines, with their sentences' features."""

import heapq
from collections.abc import Iterable, Iterator
from functools import cached_property

from steerlet.data.documents import Document
from steerlet.data.outline import Splitter
from steerlet.datamodules.featured import FeaturedDataModule
from steerlet.guides.time_control.sentence_features import Featured, SentenceReader

# How many documents a plan's statistics are taken from
_DOCUMENTS_FOR_STATISTICS = 2048
_UNCACHED_DOCUMENTS = 256  # In a stream or a brief run, where every rank computes them and holds them in memory
_TRIAL_DOCUMENTS = 2


class SentenceDataModule(FeaturedDataModule):
    """A corpus that is split into sentences. With a `reader`, each sentence has features."""

    splitter: Splitter
    reader: SentenceReader | None = None

    def read_by(self, reader: SentenceReader | None) -> None:
        """Take the features from this reader, or have none. The same reader again keeps its store."""
        if reader != self.reader:
            self.reader = reader
            self.store = reader.new_store() if reader else None

    def featured(self, documents: Iterable[Document]) -> Iterator[Featured]:
        """Each document as an outline, with the place of its features in the store."""
        if self.reader:
            return self.reader.read(documents, self.store)
        return (Featured(document.identity(), self.splitter(document)) for document in documents)

    @cached_property
    def training_documents(self) -> list[Featured]:
        """The documents that a plan's statistics are taken from. No held-out document is among them."""
        if self.is_trial:
            count = _TRIAL_DOCUMENTS
        elif self.streaming or self.is_brief:
            count = _UNCACHED_DOCUMENTS
        else:
            count = _DOCUMENTS_FOR_STATISTICS
        documents = self.featured(self.selection.some())
        training = (document for document in documents if self.used_split(document.identity) == "train")
        # The lowest hashes are a random sample, and the same one on every rank.
        return heapq.nsmallest(count, training, key=lambda document: document.identity)
