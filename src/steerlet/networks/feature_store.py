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
from torch import Tensor

from steerlet.console import progress
from steerlet.errors import UserError
from steerlet.keys import digest
from steerlet.storage import build_once, cache_root

_FEATURES, _TEXTS = "features.arrow", "texts.json"
# A mapping holds no open file. Linux allows a process 65,530 of them.
_MOST_MAPPED = 2**14


def _damaged(folder: Path) -> UserError:
    return UserError(f"the cached features in {folder} are gone or damaged. Delete {folder.parent}.")


@lru_cache(_MOST_MAPPED)
def _mapped(folder: Path) -> Any:
    import pyarrow  # Generating needs none of its memory.

    try:
        with pyarrow.memory_map(str(folder / _FEATURES)) as file:
            column = pyarrow.ipc.open_file(file).get_batch(0).column(0)
    except (OSError, pyarrow.ArrowException) as error:
        raise _damaged(folder) from error
    return column.values.to_numpy().reshape(len(column), -1)


@dataclass(frozen=True)
class Held:
    """A piece of a stream. Its features live as long as its examples do."""

    texts: list[Any]
    compute: Callable[[list[Any]], Any]

    @cached_property
    def features(self) -> Any:
        return self.compute(self.texts)


Piece = str | Held


class FeatureStore:
    """`key` says what `compute` is, and a text is any JSON value that it takes.

    Attributes:
        worth_building: Those pieces. None is all.
        in_memory: Whether new pieces are `Held`, and leave nothing in the cache.
    """

    def __init__(self, key: object, compute: Callable[[list[Any]], Tensor]) -> None:
        self.key, self._compute = digest(key), compute
        self.worth_building: Container[str] | None = None
        self.in_memory = False
        self._folders: dict[str, Path] = {}

    def compute(self, texts: list[Any]) -> Any:
        return self._compute(texts).float().cpu().numpy()

    def put(self, texts: list[Any]) -> Piece:
        if self.in_memory:
            return Held(texts, self.compute)
        return build_once(f"texts-{digest(texts)}", lambda folder: (folder / _TEXTS).write_text(json.dumps(texts))).name

    def _texts(self, piece: str) -> list[Any]:
        try:
            return json.loads((cache_root() / piece / _TEXTS).read_bytes())
        except (OSError, ValueError) as error:
            raise _damaged(cache_root() / piece) from error

    def _write(self, piece: str, folder: Path) -> None:
        import pyarrow

        found = self.compute(self._texts(piece))
        batch = pyarrow.record_batch(
            {"features": pyarrow.FixedSizeListArray.from_arrays(found.ravel(), found.shape[1])}
        )
        with pyarrow.ipc.new_file(str(folder / _FEATURES), batch.schema) as writer:
            writer.write_batch(batch)

    def _built(self, piece: str, waits: bool = True) -> Path:
        if piece not in self._folders:
            name = f"features-{digest([self.key, piece])}"
            self._folders[piece] = build_once(name, partial(self._write, piece), waits)
        return self._folders[piece]

    def build(self, pieces: Sequence[str], rank: int = 0, ranks: int = 1) -> None:
        """Each process takes the pieces that no other has, so all that share a cache end together."""
        first = rank * len(pieces) // ranks
        with progress("Computing features", len(pieces)) as advance:
            for piece in (*pieces[first:], *pieces[:first]):
                with suppress(Timeout):
                    self._built(piece, waits=False)
                advance(1)
        for piece in pieces:
            self._built(piece)

    def is_whole(self, piece: Piece) -> bool:
        return isinstance(piece, Held) or self.worth_building is None or piece in self.worth_building

    def gather(self, wanted: Iterable[tuple[Piece, Any]]) -> list[Any]:
        """For each piece, the features of those of its rows."""
        found, texts, later = [], list[Any](), []
        for piece, rows in wanted:
            if isinstance(piece, Held):
                found.append(piece.features[rows])
            elif self.is_whole(piece):
                found.append(_mapped(self._built(piece))[rows])
            else:
                later.append((len(found), len(texts) + np.arange(len(rows))))
                texts += map(self._texts(piece).__getitem__, rows)
                found.append(None)
        computed: Any = self.compute(texts) if texts else None
        for place, rows in later:
            found[place] = computed[rows]
        return found
