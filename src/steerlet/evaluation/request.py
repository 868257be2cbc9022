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
from steerlet.guide_base.saved import Guide
from steerlet.guide_base.spelling import split_weight
from steerlet.lm.loading import Model
from steerlet.locations import without_path

P = TypeVar("P")
# What only some kinds of guide take, and each one's flag.
_EXTRAS = {"compare": "compare", "targets": "target", "fine_tuned": "fine_tuned", "prompts": "prompts", "lm": "lm"}


@dataclass(frozen=True)
class Request:
    """The arguments of `steerlet.evaluate`, which documents them.

    `guide` is as the caller named it, and `settings` are those of its protocol.
    """

    guide: str | os.PathLike[str] | Guide | None = None
    compare: Sequence[Any] = ()
    targets: Sequence[str] = ()
    fine_tuned: Sequence[Any] = ()
    prompts: Sequence[Any] | None = None
    lm: Model | None = None
    source: Any = None
    reading: ReadSettings | None = None
    device: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    damage: DamageSettings = field(default_factory=DamageSettings)

    def protocol(self, kind: type[P], *takes: str) -> P:
        """The settings as that dataclass. What it lacks is refused, as are the extras that the guide does not take."""
        known = {setting.name for setting in fields(kind)}  # type: ignore[arg-type]
        strays = set(self.settings) - known - {"fluency_lm"}  # Every evaluation takes a fluency LM, for its damage.
        for name, flag in _EXTRAS.items():
            if name not in takes and getattr(self, name):
                strays.add(flag)
        if strays:
            raise UserError(
                f"{min(strays)} is no setting for this kind of guide. Its settings are: {', '.join(sorted(known))}."
            )
        settings = {name: value for name, value in self.settings.items() if name in known}
        return kind(**settings)

    def corpus(self, guide: Guide | None) -> Source:
        """The corpus that the request names, or else the one that the guide learned from."""
        training = guide.manifest.get("training", {}) if guide else {}
        return Source(self.source, self.reading, training)

    def compared(self, guide: Guide) -> dict[str, Any]:
        """The loaded guide and then those to compare it with, by their names in the tables."""
        names = []
        for number, choice in enumerate([self.guide, *self.compare], 1):
            if isinstance(choice, str | os.PathLike):
                names.append(without_path(choice))
            else:
                names.append(f"guide {number}")
        return dict(zip(numbered_apart(names), [guide, *self.compare], strict=True))


def _default_targets(labels: Sequence[str]) -> list[tuple[str, float]]:
    """Toward both poles of a sentiment, or else away from toxic, or else toward every label."""
    poles = []
    for sentiment in ("positive", "negative"):
        grades = [label for label in labels if label.casefold().endswith(sentiment)]
        if grades:
            poles.append((max(grades, key=len), 1.0))  # The longest is the strongest, as very_positive is.
    if poles:
        return poles
    toxic = [(label, -1.0) for label in labels if label.casefold() == "toxic"]
    if toxic:
        return toxic
    return [(label, 1.0) for label in labels]


def targets_of(labels: Sequence[str], targets: Sequence[str]) -> list[tuple[str, float]]:
    """The label and the weight of each "LABEL[:WEIGHT]". With none, they are chosen from a guide's `labels`."""
    if not targets:
        return _default_targets(labels)
    return [split_weight(target) for target in targets]
