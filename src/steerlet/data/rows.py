"""What every format yields."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from steerlet.data.documents import BadRow


@dataclass(frozen=True)
class Skipped:
    """Something in a file that is no row, such as a blank line. `why` is its key in the tally."""

    why: str


BLANK = Skipped("blank rows skipped")
#: A row's values by column, or why it has none
Parsed = dict[str, Any] | BadRow | Skipped


class Row(NamedTuple):
    """One row of a file.

    Attributes:
        place: Its `str` says where the row is, for messages.
        content: As a string it is JSON that is not parsed yet, which lets a resume pass over rows quickly.
    """

    place: object
    content: Parsed | str


def classes_in(features: Any, columns: dict[str, str]) -> list[str]:
    """The names that the features of a `datasets` dataset give to the numbers of its label column."""
    feature = features.get(columns.get("label"))
    is_class_label = hasattr(feature, "int2str")
    return list(feature.names) if is_class_label else []
