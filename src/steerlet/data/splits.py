"""Splits that the source does not give are taken from its training documents, by a hash of their content.

The hash is of the whole document and is taken before any window is cut, so neither a document nor an exact duplicate
of it can lie on both sides.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from steerlet.data.settings import Split
from steerlet.errors import UserError

_IDENTITIES = 2**63


@dataclass(frozen=True)
class HashSplit:
    """Identities below `low` are validation, and those above `high` are test."""

    low: int
    high: int

    @classmethod
    def of(cls, given: Collection[Split], validation_share: float = 0.05, test_share: float = 0.05) -> Self:
        if not (0 < validation_share < 1 and 0 <= test_share < 1 - validation_share):
            raise UserError(
                f"data.validation_share is {validation_share} and data.test_share is {test_share}. "
                "The first must be above 0, the second 0 or more, and their sum below 1."
            )
        low = 0 if "validation" in given else int(validation_share * _IDENTITIES)
        return cls(low, _IDENTITIES - 1 - (0 if "test" in given else int(test_share * _IDENTITIES)))

    def makes(self, split: Split) -> bool:
        return self.low > 0 if split == "validation" else self.high < _IDENTITIES - 1

    def widened(self, identities: list[int]) -> Self:
        """The same, but that chance leaves no split of a small corpus empty. `identities` are sorted and distinct."""
        count = len(identities)
        validation = min(max(sum(i < self.low for i in identities), 1), max(count - 2, 1)) if self.low else 0
        test = max(sum(i > self.high for i in identities), 1) if self.makes("test") else 0
        test = min(test, count - validation - 1)
        return type(self)(identities[validation] if validation else 0, identities[count - test - 1])

    def __call__(self, identity: int) -> Split:
        return "validation" if identity < self.low else "test" if identity > self.high else "train"
