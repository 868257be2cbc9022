"""How heads and word lists are named in a call."""

from pathlib import Path
from typing import Any

from steerlet.data.words import WordList, plain_words, read_words
from steerlet.errors import UserError
from steerlet.guide_base.saved import load_as
from steerlet.guide_base.spelling import spelling_of, with_weight
from steerlet.guides.pplm.goals import Target
from steerlet.guides.pplm.head import Attribute
from steerlet.storage import is_export


def target_of(choice: Any, **loading: Any) -> Target:
    """The class of a head that "DIR:LABEL[:WEIGHT]", (head, label) or (head, label, weight) names."""
    spelling = spelling_of(choice)
    head = spelling.guide
    if spelling.parts and is_export(spelling.parts[0]) and not is_export(head):
        raise UserError(f"the head's folder comes first, and then its label: {spelling.parts[0]}:{head}")
    if not spelling.parts and isinstance(head, str) and "/" not in head and not Path(head).exists():
        raise UserError(f"{head} does not exist. Give a head's folder and its label, as in runs/mood:positive.")
    attribute = load_as(head, Attribute, **loading)

    # A head that learned from pairs is a reward, and needs no label.
    label, weight = spelling.label_and_weight(needs_label=not attribute.spec.pairs)
    if label is None and attribute.spec.pairs:
        label = "chosen"
    if label is None:
        labels = ", ".join(attribute.spec.labels)
        if isinstance(head, Attribute):
            raise UserError(f"give a head with its label, as (head, LABEL). The labels are: {labels}.")
        raise UserError(f"name a label, as in {head}:LABEL. The labels are: {labels}.")
    return Target(attribute, attribute.index(label), weight)


def weighted_list(choice: Any) -> tuple[WordList, float]:
    """The word list and the weight that "FILE_OR_TOPIC[:WEIGHT]" or (list, weight) names."""
    words, weight = with_weight(choice)
    if isinstance(words, list):
        words = plain_words(words)
    if not isinstance(words, WordList):
        words = read_words(str(words))
    return words, weight
