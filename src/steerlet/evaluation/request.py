"""What `evaluate` was asked for. A guide's `evaluate` takes it, and gives a `Report`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from steerlet.data.settings import ReadSettings
from steerlet.errors import UserError
from steerlet.evaluation.names import numbered_apart
from steerlet.evaluation.settings import DamageSettings
from steerlet.evaluation.source import Source
from steerlet.guide_base.spelling import split_weight
from steerlet.locations import without_path

P = TypeVar("P")
# What only some kinds of guide take, and each one's flag.
_EXTRAS = {"compare": "compare", "targets": "target", "fine_tuned": "fine_tuned", "prompts": "prompts", "lm": "lm"}


@dataclass(frozen=True)
class Request:
    """`guide` is as it was given, and `settings` are for its protocol. `steerlet.evaluate` documents the rest."""

    guide: Any = None
    compare: Sequence[Any] = ()
    targets: Sequence[str] = ()
    fine_tuned: Sequence[Any] = ()
    prompts: Sequence[Any] | None = None
    lm: Any = None
    source: Any = None
    reading: ReadSettings | None = None
    device: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    damage: DamageSettings = field(default_factory=DamageSettings)

    def protocol(self, kind: type[P], *takes: str) -> P:
        """The settings as that dataclass. What it lacks is refused, as are the extras that the guide does not take."""
        known = {one.name for one in fields(kind)}  # type: ignore[arg-type]
        unused = [flag for name, flag in _EXTRAS.items() if name not in takes and getattr(self, name)]
        if strays := [*(self.settings.keys() - known - {"fluency_lm"}), *unused]:
            raise UserError(
                f"{min(strays)} is no setting for this kind of guide. Its settings are: {', '.join(sorted(known))}."
            )
        # Every evaluation takes a fluency LM, for its damage.
        return kind(**{name: value for name, value in self.settings.items() if name in known})

    def corpus(self, guide: Any) -> Source:
        return Source(self.source, self.reading, guide.manifest.get("training", {}) if guide else {})

    def compared(self, guide: Any) -> dict[str, Any]:
        """The loaded guide and then those to compare it with, by their names in the tables."""
        names = []
        for number, given in enumerate([self.guide, *self.compare], 1):
            names.append(without_path(given) if isinstance(given, str | os.PathLike) else f"guide {number}")
        return dict(zip(numbered_apart(names), [guide, *self.compare], strict=True))


def targets_of(labels: Sequence[str], given: Sequence[str]) -> list[tuple[str, float]]:
    """Each "LABEL[:WEIGHT]". By default both poles of a sentiment, away from toxic, or else every label."""
    graded = ([label for label in labels if label.casefold().endswith(end)] for end in ("positive", "negative"))
    poles = [(max(grades, key=len), 1.0) for grades in graded if grades]
    toxic = [(label, -1.0) for label in labels if label.casefold() == "toxic"]
    return list(map(split_weight, given)) or poles or toxic or [(label, 1.0) for label in labels]
