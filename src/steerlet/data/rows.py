"""What every format yields."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from steerlet.data.documents import BadRow


@dataclass(frozen=True)
class Skipped:
    """Something in a file that is no row, such as a blank line. `why` is its key in the tally."""

    why: str


BLANK = Skipped("blank rows skipped")


class Row(NamedTuple):
    """`content` as a string is JSON that is not parsed yet, which lets a resume pass over rows quickly."""

    place: object  # Its text is for messages.
    content: dict[str, Any] | str | BadRow | Skipped


def classes_in(features: Any, columns: dict[str, str]) -> list[str]:
    """The names that the features of a `datasets` dataset give to the numbers of its label column."""
    feature = features.get(columns.get("label"))
    return list(feature.names) if hasattr(feature, "int2str") else []
