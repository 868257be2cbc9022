"""What Time Control's two DataModules share: documents as outlines, with their sentences' cached features."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from steerlet.data.documents import Document, Tally
from steerlet.data.outline import Splitter
from steerlet.datamodules.base import CorpusDataModule
from steerlet.errors import UserError
from steerlet.guides.time_control.sentence_features import Featured, SentenceReader

_DOCUMENTS_FOR_STATISTICS = 2048


class SentenceDataModule(CorpusDataModule):
    splitter: Splitter
    reader: SentenceReader | None = None

    def __init__(self, **kwargs: Any) -> None:
        if kwargs.pop("streaming", None):
            raise UserError("sentences are not streamed, as their features are cached. Use --data.max_documents.")
        super().__init__(streaming=False, **kwargs)

    def first_documents(self) -> Iterator[Document]:
        return islice(self.corpus.documents(self.corpus.splits["train"], Tally()), self.max_documents)

    def featured(self, documents: Any) -> Iterator[Featured]:
        if self.reader:
            return self.reader.read(documents)
        return (Featured(document.identity(), self.splitter(document), "", 0) for document in documents)

    @cached_property
    def training_documents(self) -> list[Featured]:
        """Those that a plan's statistics are taken from. No held-out document is among them."""
        own = (found for found in self.featured(self.first_documents()) if self.used_split(found.identity) == "train")
        return list(islice(own, _DOCUMENTS_FOR_STATISTICS))
