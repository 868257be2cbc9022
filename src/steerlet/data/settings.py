"""How a source is read, and the limits on what is read."""

import codecs
from dataclasses import dataclass
from typing import Literal

from steerlet.errors import UserError

MAX_ROW_CHARACTERS = 10_000_000
MAX_NESTING = 64
MAX_JSON_CHARACTERS = 256_000_000

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")


@dataclass(frozen=True, kw_only=True)
class ReadSettings:
    """How a source is read.

    Args:
        text_column: The column that holds the text.
        label_column: The column that holds the label, where there is one.
        encoding: The encoding of files that have no BOM, such as cp1252.
        text_unit: What one document is in a .txt file. `auto` takes each file in a folder of many small ones, and
            otherwise each line.
        on_bad_row: Refuse a row that cannot be read, or skip and count it.
        subset: The configuration of a Hub dataset that has several.
    """

    text_column: str = "text"
    label_column: str = "label"
    encoding: str = "utf-8"
    text_unit: Literal["auto", "line", "paragraph", "file"] = "auto"
    on_bad_row: Literal["refuse", "skip"] = "refuse"
    subset: str | None = None

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding)
            "".encode(self.encoding)
        except LookupError:
            raise UserError(f"data.encoding is {self.encoding!r}, which is unknown. Try utf-8 or cp1252.") from None


class PromptSettings(ReadSettings):
    """Rows are read as prompts, so they need no response."""
