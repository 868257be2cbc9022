"""Splits that the source does not give are taken from its training documents, by a hash of their content.

The hash is of the whole document and is taken before any window is cut, so neither a document nor an exact duplicate
of it can lie on both sides.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from steerlet.data.settings import Split
from steerlet.errors import UserError

#: `Document.identity` lies in [0, IDENTITIES).
IDENTITIES = 2**63
HELD_OUT_SPLITS: tuple[Split, ...] = ("validation", "test")


@dataclass(frozen=True)
class HashSplit:
    """Splits documents by their identities: those below `low` are validation, and those above `high` are test."""

    low: int
    high: int

    @classmethod
    def of(cls, source_splits: Collection[Split], validation_share: float = 0.05, test_share: float = 0.05) -> Self:
        """The one that makes the held-out splits which are not among `source_splits`."""
        if not (0 < validation_share < 1 and 0 <= test_share < 1 - validation_share):
            raise UserError(
                f"data.validation_share is {validation_share} and data.test_share is {test_share}. "
                "The first must be above 0, the second 0 or more, and their sum below 1."
            )
        low = 0
        if "validation" not in source_splits:
            low = int(validation_share * IDENTITIES)
        high = IDENTITIES - 1
        if "test" not in source_splits:
            high -= int(test_share * IDENTITIES)
        return cls(low, high)

    def makes(self, split: Split) -> bool:
        """Whether any identity falls in this held-out split."""
        if split == "validation":
            return self.low > 0
        return self.high < IDENTITIES - 1

    def widened(self, identities: list[int]) -> Self:
        """The same split, with its bounds moved where chance left a side of a small corpus empty.

        `identities` are the corpus's, sorted and distinct. With too few of them, it is the test split that goes short.
        """
        total = len(identities)
        low = 0
        validation_count = 0
        if self.makes("validation"):
            by_chance = bisect_left(identities, self.low)
            # Two are left for training and test, but validation always gets one.
            validation_count = max(min(by_chance, total - 2), 1)
            low = identities[validation_count]
        test_count = 0
        if self.makes("test"):
            by_chance = total - bisect_right(identities, self.high)
            test_count = max(by_chance, 1)
        test_count = min(test_count, total - validation_count - 1)  # One is left for training.
        return type(self)(low, high=identities[total - test_count - 1])

    def __call__(self, identity: int) -> Split:
        if identity < self.low:
            return "validation"
        if identity > self.high:
            return "test"
        return "train"
