"""Scoring texts from Python. `steerlet score` is this and little more."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from steerlet import console
from steerlet.models.guides import Guide, load

_TEXTS_AT_ONCE = 16


@dataclass(frozen=True)
class Score:
    """One text's score, or None and the reason why it has none.

    An energy's is −E, so higher is more real. An attribute's is each label's probability.
    """

    score: float | dict[str, float] | None
    reason: str | None = None


def score(
    guide: str | os.PathLike[str] | Guide,
    texts: str | Iterable[str],
    *,
    device: str | None = None,
    trust_remote_code: bool = False,
    progress: bool = True,
) -> list[Score]:
    """Score each text, in order.

    Args:
        guide: A run folder, an export, or what `load` gave.
        texts: One text or many.
        device: Where a guide that is given by name runs. By default, a CUDA GPU if there is one.
        trust_remote_code: Let code that comes with its models run.
        progress: Show progress on standard error.
    """
    if not isinstance(guide, Guide):
        guide = load(guide, device=device, trust_remote_code=trust_remote_code)
    texts = [texts] if isinstance(texts, str) else list(texts)
    return list(scores_of(guide, texts, len(texts), progress))


def scores_of(guide: Guide, texts: Iterable[str], total: int, show: bool = True) -> Iterator[Score]:
    remaining = iter(texts)
    with console.progress("Scoring", total, show=show) as advance:
        while batch := list(islice(remaining, _TEXTS_AT_ONCE)):
            for value in guide.score_texts([text if text.strip() else "" for text in batch]):
                yield Score(value, "the text is empty" if value is None else None)
            advance(len(batch))
