"""The frozen LM's pooled state for each sentence.

A piece is a few documents' sentences. So the encoder, its ablations, the decoder and the evaluation all find the same
cached features.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steerlet.data.documents import Document, in_runs
from steerlet.data.outline import Outline, Splitter
from steerlet.lm.frozen import FrozenLM
from steerlet.networks.feature_store import FeatureStore, Piece

_DOCUMENTS_IN_A_PIECE = 32


def each_once(compute: Callable[[list[str]], Tensor], sentences: list[str]) -> Tensor:
    """`compute(sentences)`, with a sentence that comes several times computed only once."""
    distinct = list(dict.fromkeys(sentences))
    row_of = {sentence: row for row, sentence in enumerate(distinct)}
    rows = [row_of[sentence] for sentence in sentences]
    return compute(distinct)[rows]


@dataclass(frozen=True)
class Featured:
    """A document whose sentences' features are the rows from `start` on, of a piece of the store."""

    identity: int
    outline: Outline
    store: FeatureStore | None = None
    piece: Piece = ""
    start: int = 0

    def _read(self) -> Tensor:
        assert self.store
        rows = self.start + np.arange(len(self.outline))
        return torch.from_numpy(self.store.gather([(self.piece, rows)])[0])

    @cached_property
    def _remembered(self) -> Tensor:
        return self._read()

    @property
    def features(self) -> Tensor:
        """[sentences, width]. They are held in memory only where the store does not have their whole piece."""
        if self.store and self.store.is_whole(self.piece):
            return self._read()
        return self._remembered


@dataclass(frozen=True)
class SentenceReader:
    """Gives sentences their features. Each goes alone through the LM, which reads its first `max_tokens`."""

    lm: FrozenLM
    splitter: Splitter
    max_tokens: int

    @property
    def key(self) -> list[Any]:
        return [self.lm.key, self.max_tokens]

    def features(self, sentences: list[str]) -> Tensor:
        return self.lm.features(self.lm.tokens.openings(sentences, self.max_tokens), self.max_tokens)

    def new_store(self) -> FeatureStore:
        return FeatureStore(self.key, partial(each_once, self.features))

    def read(self, documents: Iterable[Document], store: FeatureStore | None = None) -> Iterator[Featured]:
        """Each document, split into sentences that are put in the store."""
        if store is None:
            store = self.new_store()
        documents_in_a_piece = 1 if store.in_memory else _DOCUMENTS_IN_A_PIECE
        for run in in_runs(documents, documents_in_a_piece):
            outlines = [self.splitter(document) for document in run]
            sentences = []
            for outline in outlines:
                sentences += outline.sentences
            piece = store.put(sentences)
            start = 0
            for document, outline in zip(run, outlines, strict=True):
                yield Featured(document.identity(), outline, store, piece, start)
                start += len(outline)
