"""How heads and word lists are named in a call."""

from pathlib import Path
from typing import Any

from steerlet.data.words import WordList, plain_words, read_words
from steerlet.errors import UserError
from steerlet.guide_base.saved import load_as
from steerlet.guide_base.spelling import checked_weight, split_weight, with_weight
from steerlet.guides.pplm.goals import Target
from steerlet.guides.pplm.head import Attribute
from steerlet.storage import is_export


def target_of(choice: Any, **loading: Any) -> Target:
    """From "DIR:LABEL[:WEIGHT]", or (head, label) or (head, label, weight)."""
    parts: tuple[Any, ...] = choice if isinstance(choice, tuple) else ()
    if isinstance(choice, Attribute) and choice.spec.pairs:
        parts = (choice, "")
    elif isinstance(choice, Attribute):
        raise UserError(
            f"give a head with its label, as (head, LABEL). The labels are: {', '.join(choice.spec.labels)}."
        )
    if not parts:
        text = str(choice)
        rest, weight = split_weight(text)
        if ":" not in rest or Path(rest).exists():  # In DIR:1, the number is the label.
            rest, weight = text, 1.0
        name, colon, label = rest.rpartition(":")
        parts = (name, label, weight) if colon and not Path(rest).exists() else (rest, "")
    if parts[1] and is_export(parts[1]) and not is_export(parts[0]):
        raise UserError(f"the head's folder comes first, and then its label: {parts[1]}:{parts[0]}")
    if not parts[1] and isinstance(parts[0], str) and "/" not in parts[0] and not Path(parts[0]).exists():
        raise UserError(f"{parts[0]} does not exist. Give a head's folder and its label, as in runs/mood:positive.")
    attribute = load_as(parts[0], Attribute, **loading)
    rest, weight = split_weight(f"DIR:{parts[1]}")
    if attribute.spec.pairs and rest in ("DIR", "DIR:"):  # It needs no label, so a number there is its weight.
        return Target(attribute, attribute.index("chosen"), checked_weight(weight))
    if not parts[1]:
        raise UserError(f"name a label, as in {parts[0]}:LABEL. The labels are: {', '.join(attribute.spec.labels)}.")
    return Target(attribute, attribute.index(str(parts[1])), checked_weight(parts[2] if len(parts) > 2 else 1.0))


def weighted_list(choice: Any) -> tuple[WordList, float]:
    """From "FILE_OR_TOPIC[:WEIGHT]", or (list, weight)."""
    given, weight = with_weight(choice)
    given = plain_words(given) if isinstance(given, list) else given
    return given if isinstance(given, WordList) else read_words(str(given)), weight
