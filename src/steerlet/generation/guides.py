"""From the ways in which a caller may name guides, to loaded guides and the LM that they serve."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from steerlet.console import notice
from steerlet.data.words import WordList, read_words
from steerlet.errors import UserError
from steerlet.generation.resampling import Scorer
from steerlet.generation.steering.goals import Bag, Bags, Target, Targets
from steerlet.lm.frozen import FrozenLM, load_lm
from steerlet.lm.settings import DEFAULT_LM
from steerlet.models.attribute import Attribute
from steerlet.models.energy import Energy
from steerlet.models.guides import load

Name = str | os.PathLike[str]
# "DIR:LABEL[:WEIGHT]", or (guide, label) or (guide, label, weight)
AttributeChoice = str | tuple[Name | Attribute, str] | tuple[Name | Attribute, str, float]
# "FILE_OR_TOPIC[:WEIGHT]", or (list, weight)
WordsChoice = Name | WordList | tuple[Name | WordList, float]

G = TypeVar("G", Energy, Attribute)


@dataclass(frozen=True)
class Guides:
    lm: FrozenLM
    energy: Energy | None
    bags: Bags
    targets: Targets

    @property
    def steers(self) -> bool:
        return bool(self.bags.members or self.targets.members)

    @property
    def scorers(self) -> list[Scorer]:
        goals: list[Scorer] = [group for group in (self.targets, self.bags) if group.members]
        return [self.energy, *goals] if self.energy else goals


def split_weight(text: str) -> tuple[str, float]:
    """`name:2` is ("name", 2.0), and `name` is ("name", 1.0)."""
    name, colon, last = text.rpartition(":")
    try:
        return (name, float(last)) if colon else (text, 1.0)
    except ValueError:
        return text, 1.0


def _checked(weight: float) -> float:
    if not math.isfinite(weight):
        raise UserError(f"a guide's weight is {weight}, but must be a number: above 0 for toward, below 0 for away.")
    return weight


def _loaded(given: Any, kind: type[G], loading: dict[str, Any]) -> G:
    guide = given if isinstance(given, Energy | Attribute) else load(given, **loading)
    if not isinstance(guide, kind):
        raise UserError(f"{given} is an {guide.kind}, not an {kind.kind}. Give it with --{guide.kind}.")
    return guide


def _target(choice: AttributeChoice, loading: dict[str, Any]) -> Target:
    parts: tuple[Any, ...] = choice if isinstance(choice, tuple) else ()
    if not parts:
        text = str(choice)
        rest, weight = split_weight(text)
        if ":" not in rest or Path(rest).exists():  # In DIR:1, the number is the label.
            rest, weight = text, 1.0
        name, colon, label = rest.rpartition(":")
        parts = (name, label, weight) if colon and not Path(rest).exists() else (rest, "")
    attribute = _loaded(parts[0], Attribute, loading)
    if not parts[1]:
        raise UserError(f"name a label, as in {parts[0]}:LABEL. The labels are: {', '.join(attribute.spec.labels)}.")
    return Target(attribute, attribute.index(str(parts[1])), _checked(parts[2] if len(parts) > 2 else 1.0))


def weighted_list(choice: WordsChoice) -> tuple[WordList, float]:
    is_text = isinstance(choice, str) and not Path(choice).is_file()
    given, weight = choice if isinstance(choice, tuple) else split_weight(str(choice)) if is_text else (choice, 1.0)
    return given if isinstance(given, WordList) else read_words(str(given)), _checked(weight)


def _listed(choices: Any) -> list[Any]:
    return [] if choices is None else choices if isinstance(choices, list) else [choices]


def gather(lm: Name | FrozenLM | None, energy: Any, attribute: Any, words: Any, **loading: Any) -> Guides:
    """What is quick to check comes first, and the LM last."""
    lists = [weighted_list(choice) for choice in _listed(words)]
    targets = [_target(choice, loading) for choice in _listed(attribute)]
    energy = None if energy is None else _loaded(energy, Energy, loading)
    if lm is None:
        lm = targets[0].attribute.lm if targets else (energy.lm or energy.spec.lm) if energy else DEFAULT_LM
    if not isinstance(lm, FrozenLM):
        lm = load_lm(lm, **loading)
    for target in targets:
        target.attribute.serve(lm)
    if energy and energy.spec.fingerprint != lm.fingerprint:
        notice(
            f"This energy was trained against {energy.spec.lm}, and {lm.name} is another model. "
            "It scores the text all the same; one trained against this LM would do better."
        )
    bags = [Bag.of(listed, weight, lm) for listed, weight in lists if weight]
    return Guides(lm, energy, Bags(bags), Targets([target for target in targets if target.weight]))
