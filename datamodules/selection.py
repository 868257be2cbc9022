"""Which of a source's documents a run takes, under its cap, and in what order."""

from collections.abc import Iterator
from dataclasses import dataclass

from steerlet.data.copies import Copy
from steerlet.data.corpus import Corpus
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.parts import Parts
from steerlet.data.sample import capped, sample
from steerlet.data.settings import Split
from steerlet.datamodules.shares import Share
from steerlet.datamodules.stream import ShareReader

# Where a stream is not read whole, this many of its documents stand for it.
_REPRESENTATIVE_DOCUMENTS = 2048


@dataclass(frozen=True)
class Selection:
    """The documents that a run takes of the splits that its source gives. `cap` is `--data.max_documents`."""

    corpus: Corpus
    cap: int | None
    is_streamed: bool

    def sample(self, split: Split) -> Copy | None:
        """The sample that the cap takes of a split, or None where it leaves nothing out."""
        if not self.cap:
            return None
        drawn = sample(self.corpus, split, self.cap)
        return None if drawn.notes["is_whole"] else drawn

    def parts(self, split: Split) -> Parts:
        """The parts that a stream reads of a split."""
        drawn = self.sample(split)
        if drawn is None:
            return self.corpus.parts(split)
        return Parts([drawn], self.corpus.settings)

    def some(self, split: Split = "train") -> Iterator[Document]:
        """Documents that stand for a split: all that the run takes, or for a stream a sample of those."""
        cap = self.cap
        if self.is_streamed and (cap is None or cap > _REPRESENTATIVE_DOCUMENTS):
            cap = _REPRESENTATIVE_DOCUMENTS
        return capped(self.corpus, split, cap, SkipCounter())

    def documents(self, split: Split, tally: SkipCounter) -> Iterator[Document]:
        """All that the run takes of a split. A stream's come from all over it, so that the first ones will do."""
        if not self.is_streamed:
            yield from capped(self.corpus, split, self.cap, tally)
            return
        parts = self.parts(split)
        if len(parts) == 0:
            return
        # The seed is fixed, so that every run holds out the same examples.
        reader = ShareReader(self.corpus, parts, seed=0, share=Share(rank=0, ranks=1))
        for cursor, _, row in reader.rest_of_epoch():
            document = reader.document(cursor, row, tally)
            if document is not None:
                yield document
