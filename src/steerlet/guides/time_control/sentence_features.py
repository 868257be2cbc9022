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
    places = {sentence: place for place, sentence in enumerate(dict.fromkeys(sentences))}
    return compute(list(places))[[places[sentence] for sentence in sentences]]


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
        return torch.from_numpy(self.store.gather([(self.piece, self.start + np.arange(len(self.outline)))])[0])

    _kept = cached_property(_read)

    @property
    def features(self) -> Tensor:
        return self._read() if self.store and self.store.is_whole(self.piece) else self._kept


@dataclass(frozen=True)
class SentenceReader:
    """A sentence goes alone through the LM, which reads its first `max_tokens`."""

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
        store = store or self.new_store()
        for some in in_runs(documents, 1 if store.in_memory else _DOCUMENTS_IN_A_PIECE):
            outlines, start = [self.splitter(document) for document in some], 0
            piece = store.put([sentence for outline in outlines for sentence in outline.sentences])
            for document, outline in zip(some, outlines, strict=True):
                yield Featured(document.identity(), outline, store, piece, start)
                start += len(outline)
