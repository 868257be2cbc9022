"""A frozen LM's features of texts, which are computed when a run needs them and no sooner.

Texts are put away in pieces. A piece's features are always computed together, so they round the same whichever rank
does it and whenever, and they are cached as Arrow under the piece's content and the LM's fingerprint. The dtype is no
part of that name, so a CPU can prepare them for a GPU. A piece that a run hardly reads is not worth building: those few
rows are computed as they are asked for.
"""

import json
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import Timeout
from numpy.typing import NDArray
from torch import Tensor

from steerlet.console import progress
from steerlet.errors import UserError
from steerlet.keys import digest
from steerlet.storage import build_once, cache_root

_FEATURES = "features.arrow"
_TEXTS = "texts.json"
# A mapping holds no open file. Linux allows a process 65,530 of them.
_MOST_MAPPED = 2**14


def _damaged(folder: Path) -> UserError:
    return UserError(f"the cached features in {folder} are gone or damaged. Delete {folder.parent}.")


@lru_cache(_MOST_MAPPED)
def _mapped(folder: Path) -> NDArray[np.float32]:
    """A piece's features, [texts, width], mapped from their file."""
    import pyarrow  # Generating needs none of its memory.

    try:
        with pyarrow.memory_map(str(folder / _FEATURES)) as file:
            column = pyarrow.ipc.open_file(file).get_batch(0).column(0)
    except (OSError, pyarrow.ArrowException) as error:
        raise _damaged(folder) from error
    return column.values.to_numpy().reshape(len(column), -1)


@dataclass(frozen=True)
class InMemoryPiece:
    """A piece of a stream. Its features live as long as its examples do."""

    texts: list[Any]
    compute: Callable[[list[Any]], Any]

    @cached_property
    def features(self) -> Any:
        return self.compute(self.texts)


#: The name of a piece's folder in the cache, or a piece in memory
Piece = str | InMemoryPiece


class FeatureStore:
    """The cached results of one function from texts to features. A text is any JSON value that the function takes.

    Args:
        key: A JSON value that changes when the function does.
        compute: The function, which gives [texts, width].

    Attributes:
        worth_building: The pieces whose features are computed whole and cached. None is all.
        in_memory: Whether new pieces are `InMemoryPiece`, and leave nothing in the cache.
    """

    def __init__(self, key: object, compute: Callable[[list[Any]], Tensor]) -> None:
        self.key = digest(key)
        self._compute = compute
        self.worth_building: Container[str] | None = None
        self.in_memory = False
        self._folders: dict[str, Path] = {}

    def compute(self, texts: list[Any]) -> Any:
        return self._compute(texts).float().cpu().numpy()

    def put(self, texts: list[Any]) -> Piece:
        """Store texts as a piece, by which their features can be asked for later."""
        if self.in_memory:
            return InMemoryPiece(texts, self.compute)

        def write_texts(folder: Path) -> None:
            (folder / _TEXTS).write_text(json.dumps(texts))

        return build_once(f"texts-{digest(texts)}", write_texts).name

    def _texts(self, piece: str) -> list[Any]:
        try:
            return json.loads((cache_root() / piece / _TEXTS).read_bytes())
        except (OSError, ValueError) as error:
            raise _damaged(cache_root() / piece) from error

    def _write_features(self, piece: str, folder: Path) -> None:
        import pyarrow

        features = self.compute(self._texts(piece))  # [texts, width]
        column = pyarrow.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1])
        batch = pyarrow.record_batch({"features": column})
        with pyarrow.ipc.new_file(str(folder / _FEATURES), batch.schema) as writer:
            writer.write_batch(batch)

    def _built(self, piece: str, waits: bool = True) -> Path:
        """The folder of a piece's features. Without `waits`, it raises Timeout while another process computes them."""
        if piece not in self._folders:
            name = f"features-{digest([self.key, piece])}"
            self._folders[piece] = build_once(name, partial(self._write_features, piece), waits)
        return self._folders[piece]

    def build(self, pieces: Sequence[str], rank: int = 0, ranks: int = 1) -> None:
        """Compute the pieces' features. Each process takes those that no other has, so all end together."""
        first = rank * len(pieces) // ranks
        with progress("Computing features", len(pieces)) as advance:
            for piece in (*pieces[first:], *pieces[:first]):
                with suppress(Timeout):
                    self._built(piece, waits=False)
                advance(1)
        for piece in pieces:  # Wait for the other processes that share this cache.
            self._built(piece)

    def is_whole(self, piece: Piece) -> bool:
        """Whether the features of all of a piece's texts are computed together."""
        return isinstance(piece, InMemoryPiece) or self.worth_building is None or piece in self.worth_building

    def gather(self, wanted: Iterable[tuple[Piece, Any]]) -> list[Any]:
        """For each piece and some of its row numbers, the features of those rows, [rows, width]."""
        features: list[Any] = []
        # Rows of pieces that are not worth building are computed at the end, in one batch.
        loose_texts: list[Any] = []
        loose_rows = {}  # By the place in `features`: its rows of that batch
        for place, (piece, rows) in enumerate(wanted):
            if isinstance(piece, InMemoryPiece):
                features.append(piece.features[rows])
            elif self.is_whole(piece):
                features.append(_mapped(self._built(piece))[rows])
            else:
                texts = self._texts(piece)
                loose_rows[place] = len(loose_texts) + np.arange(len(rows))
                loose_texts.extend(texts[row] for row in rows)
                features.append(None)

        if loose_texts:
            computed = self.compute(loose_texts)
            for place, rows in loose_rows.items():
                features[place] = computed[rows]
        return features
