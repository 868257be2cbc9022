"""What a guide makes of whole texts that it did not write."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from steerlet import console
from steerlet.data.documents import Document
from steerlet.errors import UserError
from steerlet.generation.contract import Weighted, has, name_of

_TEXTS_AT_ONCE = 16


@dataclass(frozen=True)
class Jump:
    """A transition into the sentence whose place, counted from 0, is `sentence`. A typical one has a score of 1."""

    sentence: int
    score: float
    before: str
    after: str


@dataclass(frozen=True)
class Score:
    """One text's score, or None and the reason why it has none.

    An energy's is −E, so higher is more real. An attribute's is each label's probability. An encoder's is coherence,
    which is lower when smoother: the mean of `transitions`, of which the large ones are `jumps`, largest first.
    A voice's is 1 for the writer's typical text and 0 for the LM's, and `against` has the words that lower it most.
    """

    score: float | dict[str, float] | None
    reason: str | None = None
    transitions: list[float] = field(default_factory=list)
    jumps: list[Jump] = field(default_factory=list)
    against: list[tuple[str, float]] = field(default_factory=list)


EMPTY = Score(None, "the text is empty")


def scores_of(guide: Any, documents: Iterable[Document], total: int, show: bool = True) -> Iterator[Score]:
    """Each document's score, by the guide's `score_documents`, or else by its `score`, with no prompt."""
    if not has(guide, "score_documents", "score"):
        raise UserError(f"the guide {name_of(guide)} does not score texts. `generate` can use it.")
    remaining = iter(documents)
    with console.progress("Scoring", total, show=show) as advance:
        while True:
            batch = list(islice(remaining, _TEXTS_AT_ONCE))
            if not batch:
                return
            if has(guide, "score_documents"):
                yield from guide.score_documents(batch)
            else:
                texts = [document.text for document in batch]
                for value in Weighted(guide).text_scores("", texts):
                    yield Score(value)
            advance(len(batch))
