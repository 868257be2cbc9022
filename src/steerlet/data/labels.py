"""Which spellings are one label, and whether a corpus's labels are classes at all."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal

from steerlet.data.documents import Document
from steerlet.data.settings import MAX_LABELS, Split
from steerlet.errors import DataError, UserError

#: What `datasets` writes for a row whose label is hidden.
HIDDEN = "-1"
_NUMBER = re.compile(r"[-+]?(\d{1,30}|\d{0,30}[.,]\d{1,30})(e[-+]?\d{1,3})?", re.IGNORECASE)
_FRACTION = re.compile(r"[-+]?\d{1,30}\.\d{1,30}")
# More distinct numbers than this are no scale of grades.
_MOST_GRADES = 20
_SPELLINGS_SHOWN = 6
_SCORES_SHOWN = 3


def plain_number(label: str) -> str:
    """A label without a fraction's trailing zeros: 1.0, as a column with a gap in it is saved, is 1. 007 stays."""
    if not _FRACTION.fullmatch(label):
        return label
    number = Decimal(label).normalize() + 0  # Adding 0 turns -0 into 0.
    return f"{number:f}"


def label_key(label: str) -> str:
    """A key that is equal for labels that differ only by case, spaces, a final stop, or a number's or accent's form."""
    letters = unicodedata.normalize("NFC", "".join(label.split()).casefold())
    key = letters.rstrip(".。")
    if not key:  # The label is nothing but stops.
        key = label.strip()
    return plain_number(key)


def named(label: str, class_names: list[str] | None) -> str:
    """The class name of a label that is a number, where it has one and is no name itself. Any other label stays."""
    names = {str(number): name for number, name in enumerate(class_names or ())}
    if label in names.values():
        return label
    return names.get(label_key(label), label)


class LabelCounts:
    """How many documents have each label, and in which spellings."""

    def __init__(self, documents: Iterable[Document] = ()) -> None:
        self.counts = Counter[str]()
        self.spellings: dict[str, Counter[str]] = defaultdict(Counter)
        for document in documents:
            self.add(document)

    def add(self, document: Document) -> None:
        """Count a document's label. New labels are taken until there is one more than a head may have."""
        label = document.label
        if label and (label in self.counts or len(self.counts) <= MAX_LABELS):
            self.counts[label] += 1
            self.spellings[label][document.spelling or label] += 1

    @property
    def are_scores(self) -> bool:
        """Whether the labels look like a continuous measure, and not like classes or grades."""
        if not all(map(_NUMBER.fullmatch, self.counts)):
            return False
        are_many = len(self.counts) > _MOST_GRADES
        seldom_repeat = 2 * len(self.counts) > self.counts.total()
        are_integers = all(label.lstrip("+-").isdigit() for label in self.counts)
        if are_integers:
            return are_many and seldom_repeat
        return are_many or seldom_repeat


def merged_spellings(splits: Iterable[LabelCounts]) -> Iterator[str]:
    """A message for each label that was written in several ways."""
    in_all_splits: dict[str, Counter[str]] = defaultdict(Counter)
    for split in splits:
        for label, spellings in split.spellings.items():
            in_all_splits[label] += spellings
    for label, spellings in in_all_splits.items():
        if len(spellings) > 1:
            shown = [f"{spelling!r} ({count:,})" for spelling, count in spellings.most_common(_SPELLINGS_SHOWN)]
            yield f"The labels {' and '.join(shown)} are read as one, {label!r}."


def classes(name: str, splits: Mapping[Split, LabelCounts]) -> dict[str, int]:
    """The training split's labels and their counts, in order, if a head can learn them."""
    counts = dict(sorted(splits["train"].counts.items()))
    if splits["train"].are_scores:
        shown = ", ".join(list(counts)[:_SCORES_SHOWN])
        raise DataError(
            f"the labels of {name} look like scores ({shown}, …), and this guide learns classes. "
            "Round them to a few grades, or give pairs of prompt, chosen and rejected. A function or a model that "
            "scores texts can guide as it is: --guide package.module:function, or --model.reward of --config value."
        )
    if any(len(split.counts) > MAX_LABELS for split in splits.values()):
        raise DataError(f"{name} has over {MAX_LABELS:,} labels. Check --data.label_column.")
    if len(counts) < 2:
        present = f"only {next(iter(counts))!r}" if counts else "none"
        raise DataError(
            f"this guide needs two labels or more, and the training rows of {name} have {present}. "
            "Check --data.label_column."
        )
    for split, of_split in splits.items():
        unknown = sorted(of_split.counts.keys() - counts.keys())
        if unknown:
            raise DataError(
                f"the {split} rows of {name} have the label {unknown[0]!r}, which no training row has. "
                f"Fix its spelling, or move such rows. The training labels are: {', '.join(counts)}."
            )
    return counts


def label_index(label: str, labels: list[str], numbered: list[str] | None, owner: str) -> int:
    """The index of a label among a guide's `labels`, however it is spelled. `numbered` names labels' numbers."""
    attempts: list[tuple[str, Callable[[str], str]]] = [  # From the strictest match to the loosest
        (label, str.casefold),
        (label, label_key),
        (named(label, numbered), label_key),
    ]
    for wanted, key_of in attempts:
        keys = [key_of(known) for known in labels]
        if key_of(wanted) in keys:
            return keys.index(key_of(wanted))
    raise UserError(f"this {owner} has no label {label!r}. Its labels are: {', '.join(labels)}.")
