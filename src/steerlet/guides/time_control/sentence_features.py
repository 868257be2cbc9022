"""The frozen LM's pooled state for each sentence, computed once and kept on disk.

The cache is keyed by content, a few documents at a time. So the encoder, its ablations, the decoder and the evaluation
all find the same files, and work that is stopped goes on where it was.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steerlet.data.documents import Document
from steerlet.data.outline import Outline, Splitter
from steerlet.errors import UserError
from steerlet.keys import digest
from steerlet.lm.frozen import FrozenLM
from steerlet.storage import build_once, cache_root

_DOCUMENTS_IN_A_FILE = 32
_FILE = "features.npy"


@lru_cache(maxsize=512)
def _mapped(folder: Path) -> Any:
    try:
        return np.asarray(np.load(folder / _FILE, mmap_mode="r"))
    except (OSError, ValueError) as error:
        raise UserError(f"the cached features in {folder} are gone or damaged. Delete {folder.parent}.") from error


def stored(name: str, rows: Any) -> Any:
    return _mapped(cache_root() / name)[rows]


def store(key: object, sentences: list[str], compute: Callable[[list[str]], Tensor]) -> str:
    """The name under which `stored` finds a row for each sentence. `key` says what `compute` is."""

    def build(folder: Path) -> None:
        places = {sentence: place for place, sentence in enumerate(dict.fromkeys(sentences))}
        np.save(folder / _FILE, compute(list(places)).float().cpu().numpy()[[places[s] for s in sentences]])

    return build_once(f"sentences-{digest([key, sentences])}", build).name


@dataclass(frozen=True)
class Featured:
    """A document whose sentences' features are the rows from `start` on, of the stored `file`."""

    identity: int
    outline: Outline
    file: str
    start: int

    @property
    def features(self) -> Tensor:
        return torch.tensor(stored(self.file, slice(self.start, self.start + len(self.outline))))


@dataclass(frozen=True)
class SentenceReader:
    """A sentence goes alone through the LM, which reads its first `max_tokens`."""

    lm: FrozenLM
    splitter: Splitter
    max_tokens: int

    @property
    def key(self) -> list[Any]:
        return [self.lm.key, str(self.lm.model.dtype), self.max_tokens]

    def features(self, sentences: list[str]) -> Tensor:
        return self.lm.features(self.lm.tokens.encode(sentences), self.max_tokens)

    def read(self, documents: Iterable[Document]) -> Iterator[Featured]:
        remaining = iter(documents)
        while some := list(islice(remaining, _DOCUMENTS_IN_A_FILE)):
            outlines = [self.splitter(document) for document in some]
            file, start = store(self.key, [s for outline in outlines for s in outline.sentences], self.features), 0
            for document, outline in zip(some, outlines, strict=True):
                yield Featured(document.identity(), outline, file, start)
                start += len(outline)
