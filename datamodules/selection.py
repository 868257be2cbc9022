"""Which of a source's documents a run takes, under its cap, and in what order."""

from collections.abc import Iterator
from dataclasses import dataclass

from steerlet.data.copies import Copy
from steerlet.data.corpus import Corpus
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.parts import Parts
from steerlet.data.sample import capped, sample
from steerlet.data.settings import Split
from steerlet.datamodules.shares import Cursors, Share

# Where a stream is not read whole, this many of its documents stand for it.
_SOME_DOCUMENTS = 2048


@dataclass(frozen=True)
class Selection:
    """Each split is one that the source gives."""

    corpus: Corpus
    cap: int | None
    is_spread: bool

    def sample(self, split: Split) -> Copy | None:
        """None where the cap leaves nothing out."""
        drawn = self.cap and sample(self.corpus, split, self.cap)
        return drawn if drawn and not drawn.notes["is_whole"] else None

    def parts(self, split: Split) -> Parts:
        drawn = self.sample(split)
        return Parts([drawn], self.corpus.settings) if drawn else self.corpus.parts(split)

    def some(self, split: Split = "train") -> Iterator[Document]:
        """All of them, or for a stream a sample."""
        cap = min(self.cap or _SOME_DOCUMENTS, _SOME_DOCUMENTS) if self.is_spread else self.cap
        return capped(self.corpus, split, cap, SkipCounter())

    def documents(self, split: Split, tally: SkipCounter) -> Iterator[Document]:
        """For a stream they come from all over it, so that the first ones will do."""
        if not self.is_spread:
            yield from capped(self.corpus, split, self.cap, tally)
        elif len(parts := self.parts(split)):
            lanes = Cursors(self.corpus, parts, 0, Share(0, 1))
            yield from filter(None, (lanes.document(lane, row, tally) for lane, _, row in lanes))
