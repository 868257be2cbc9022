"""How heads and word lists are named in a call."""

from pathlib import Path
from typing import Any, NamedTuple

from steerlet.data.words import WordList, plain_words, read_words
from steerlet.errors import UserError
from steerlet.guide_base.saved import load_as
from steerlet.guide_base.spelling import checked_weight, split_weight, with_weight
from steerlet.guides.pplm.goals import Target
from steerlet.guides.pplm.head import Attribute
from steerlet.storage import is_export


class _HeadChoice(NamedTuple):
    """A choice's parts, before the head is loaded. The `label` is empty where none was named."""

    head: Attribute | str
    label: str = ""
    weight: float = 1.0


def _parsed(text: str) -> _HeadChoice:
    """The parts of "DIR:LABEL[:WEIGHT]". A folder's own name may hold colons."""
    unweighted, weight = split_weight(text)
    if ":" not in unweighted or Path(unweighted).exists():  # In DIR:1, the number is the label.
        unweighted = text
        weight = 1.0
    folder, colon, label = unweighted.rpartition(":")
    if not colon or Path(unweighted).exists():
        return _HeadChoice(unweighted)
    return _HeadChoice(folder, label, weight)


def _head_choice(choice: Any) -> _HeadChoice:
    if isinstance(choice, Attribute):
        if choice.spec.pairs:
            return _HeadChoice(choice)
        raise UserError(
            f"give a head with its label, as (head, LABEL). The labels are: {', '.join(choice.spec.labels)}."
        )
    if isinstance(choice, tuple) and choice:
        return _HeadChoice(*choice[:3])
    return _parsed(str(choice))


def target_of(choice: Any, **loading: Any) -> Target:
    """The class of a head that "DIR:LABEL[:WEIGHT]", (head, label) or (head, label, weight) names."""
    head, label, weight = _head_choice(choice)
    if label and is_export(label) and not is_export(head):
        raise UserError(f"the head's folder comes first, and then its label: {label}:{head}")
    if not label and isinstance(head, str) and "/" not in head and not Path(head).exists():
        raise UserError(f"{head} does not exist. Give a head's folder and its label, as in runs/mood:positive.")
    attribute = load_as(head, Attribute, **loading)
    if attribute.spec.pairs:
        # Such a head needs no label, so a number in the label's place is its weight.
        remainder, weight_in_label = split_weight(f"DIR:{label}")
        if remainder in ("DIR", "DIR:"):
            return Target(attribute, attribute.index("chosen"), checked_weight(weight_in_label))
    if not label:
        raise UserError(f"name a label, as in {head}:LABEL. The labels are: {', '.join(attribute.spec.labels)}.")
    return Target(attribute, attribute.index(str(label)), checked_weight(weight))


def weighted_list(choice: Any) -> tuple[WordList, float]:
    """The word list and the weight that "FILE_OR_TOPIC[:WEIGHT]" or (list, weight) names."""
    words, weight = with_weight(choice)
    if isinstance(words, list):
        words = plain_words(words)
    if not isinstance(words, WordList):
        words = read_words(str(words))
    return words, weight
