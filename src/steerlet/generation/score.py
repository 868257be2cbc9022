"""Scoring texts from Python. `steerlet score` is this and little more."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from steerlet import console
from steerlet.data.documents import Document
from steerlet.models.attribute import Attribute
from steerlet.models.encoder import MIN_SENTENCES, Encoder
from steerlet.models.energy import Energy
from steerlet.models.guides import Guide, load, load_as

_TEXTS_AT_ONCE = 16
# A transition is a jump when it is this many times a typical one.
_JUMP = 2.0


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
    """

    score: float | dict[str, float] | None
    reason: str | None = None
    transitions: list[float] = field(default_factory=list)
    jumps: list[Jump] = field(default_factory=list)


def scoring_guide(guide: Any, **loading: Any) -> Energy | Attribute | Encoder:
    loaded = guide if isinstance(guide, Guide) else load(guide, **loading)
    return loaded if isinstance(loaded, Energy | Attribute) else load_as(loaded, Encoder)


def score(
    guide: str | os.PathLike[str] | Guide,
    texts: str | Iterable[str | Sequence[str]],
    *,
    device: str | None = None,
    trust_remote_code: bool = False,
    progress: bool = True,
) -> list[Score]:
    """Score each text, in order.

    Args:
        guide: A run folder, an export, or what `load` gave.
        texts: One text or many. A text may also be a list of its sentences, which are then not split again.
        device: Where a guide that is given by name runs. By default, a CUDA GPU if there is one.
        trust_remote_code: Let code that comes with its models run.
        progress: Show progress on standard error.
    """
    documents = [
        Document(text) if isinstance(text, str) else Document(" ".join(text), None, {"sentences": list(text)})
        for text in ([texts] if isinstance(texts, str) else texts)
    ]
    scoring = scoring_guide(guide, device=device, trust_remote_code=trust_remote_code)
    return list(scores_of(scoring, documents, len(documents), progress))


def _coherence(encoder: Encoder, documents: list[Document]) -> Iterator[Score]:
    outlines = [encoder.splitter(document).sentences for document in documents]
    for sentences, found in zip(outlines, encoder.jumps(outlines), strict=True):
        if found is None:
            yield Score(
                None, f"coherence needs {MIN_SENTENCES} {encoder.spec.unit}s, and the text has {len(sentences)}"
            )
            continue
        sizes = found.tolist()
        jumps = [Jump(t + 1, size, *sentences[t : t + 2]) for t, size in enumerate(sizes) if size >= _JUMP]
        yield Score(float(found.mean()), None, sizes, sorted(jumps, key=lambda jump: -jump.score))


def scores_of(
    guide: Energy | Attribute | Encoder, documents: Iterable[Document], total: int, show: bool = True
) -> Iterator[Score]:
    remaining = iter(documents)
    with console.progress("Scoring", total, show=show) as advance:
        while batch := list(islice(remaining, _TEXTS_AT_ONCE)):
            if isinstance(guide, Encoder):
                yield from _coherence(guide, batch)
            else:
                values = guide.score_documents(batch)
                yield from (Score(value, "the text is empty" if value is None else None) for value in values)
            advance(len(batch))
