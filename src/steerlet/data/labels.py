"""Which spellings are one label, and whether a corpus's labels are classes at all."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal

from steerlet.data.documents import Document
from steerlet.data.settings import MAX_LABELS, Split
from steerlet.errors import DataError, UserError

#: What `datasets` writes for a row whose label is hidden.
HIDDEN = "-1"
_NUMBER = re.compile(r"[-+]?(\d{1,30}|\d{0,30}[.,]\d{1,30})(e[-+]?\d{1,3})?", re.IGNORECASE)
_FRACTION = re.compile(r"[-+]?\d{1,30}\.\d{1,30}")
_MOST_GRADES = 20


def plain_number(label: str) -> str:
    """1.0 is 1, as a column with a gap in it comes to be saved. 007 stays."""
    return f"{Decimal(label).normalize() + 0:f}" if _FRACTION.fullmatch(label) else label


def label_key(label: str) -> str:
    """Equal for labels that differ only by case, spaces, a final stop, or how a number or an accent is written."""
    letters = unicodedata.normalize("NFC", "".join(label.split()).casefold())
    return plain_number(letters.rstrip(".。") or label.strip())


def named(label: str, class_names: list[str] | None) -> str:
    """A number's name, where it has one and is no name itself."""
    names = {str(number): name for number, name in enumerate(class_names or ())}
    return label if label in names.values() else names.get(label_key(label), label)


class LabelCounts:
    def __init__(self, documents: Iterable[Document] = ()) -> None:
        self.counts = Counter[str]()
        self._spellings: dict[str, Counter[str]] = defaultdict(Counter)
        for document in documents:
            self.add(document)

    def add(self, document: Document) -> None:
        """It stops taking new labels just past the limit."""
        if document.label and (document.label in self.counts or len(self.counts) <= MAX_LABELS):
            self.counts[document.label] += 1
            self._spellings[document.label][document.spelling or document.label] += 1

    @property
    def are_scores(self) -> bool:
        if not all(map(_NUMBER.fullmatch, self.counts)):
            return False
        are_many, are_rare = len(self.counts) > _MOST_GRADES, 2 * len(self.counts) > self.counts.total()
        return (are_many and are_rare) or (
            (are_many or are_rare) and not all(x.lstrip("+-").isdigit() for x in self.counts)
        )


def merged_spellings(splits: Iterable[LabelCounts]) -> Iterator[str]:
    """A message for each label that was written in several ways."""
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for label, spellings in (pair for split in splits for pair in split._spellings.items()):
        found[label] += spellings
    for label, spellings in found.items():
        if len(spellings) > 1:
            told = " and ".join(f"{one!r} ({count:,})" for one, count in spellings.most_common(6))
            yield f"The labels {told} are read as one, {label!r}."


def classes(name: str, splits: Mapping[Split, LabelCounts]) -> dict[str, int]:
    """The training split's labels and their counts, in order, if a head can learn them."""
    counts = dict(sorted(splits["train"].counts.items()))
    if splits["train"].are_scores:
        raise DataError(
            f"the labels of {name} look like scores ({', '.join(list(counts)[:3])}, …), and this guide learns classes. "
            "Round them to a few grades, or give pairs of prompt, chosen and rejected. A function or a model that "
            "scores texts can guide as it is: --guide package.module:function, or --model.reward of --config value."
        )
    if any(len(split.counts) > MAX_LABELS for split in splits.values()):
        raise DataError(f"{name} has over {MAX_LABELS:,} labels. Check --data.label_column.")
    if len(counts) < 2:
        raise DataError(
            f"this guide needs two labels or more, and the training rows of {name} have "
            f"{f'only {next(iter(counts))!r}' if counts else 'none'}. Check --data.label_column."
        )
    for split, own in splits.items():
        if unknown := sorted(own.counts.keys() - counts.keys()):
            raise DataError(
                f"the {split} rows of {name} have the label {unknown[0]!r}, which no training row has. "
                f"Fix its spelling, or move such rows. The training labels are: {', '.join(counts)}."
            )
    return counts


def label_index(label: str, labels: list[str], numbered: list[str] | None, owner: str) -> int:
    """Its place among a guide's labels, however it is spelled."""
    for wanted, key in ((label, str.casefold), (label, label_key), (named(label, numbered), label_key)):
        if key(wanted) in (names := list(map(key, labels))):
            return names.index(key(wanted))
    raise UserError(f"this {owner} has no label {label!r}. Its labels are: {', '.join(labels)}.")
