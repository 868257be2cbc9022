"""How a source is read, and the limits on what is read."""

import codecs
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from steerlet.errors import DataError, UserError

MAX_ROW_CHARACTERS = 10_000_000
MAX_NESTING = 64
MAX_JSON_CHARACTERS, MAX_JSON_VALUES = 256_000_000, 20_000_000
MAX_WORKBOOK_BYTES = 1_000_000_000
MAX_LABELS = 1000
# A compressed file may grow to this many times its size, or else to this many bytes.
MAX_EXPANSION, ALWAYS_EXPANDED_BYTES = 5000, 128_000_000

TextUnit = Literal["auto", "line", "paragraph", "file"]
Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")


def most_expanded(path: Path) -> int:
    return max(MAX_EXPANSION * path.stat().st_size, ALWAYS_EXPANDED_BYTES)


def too_expanded(path: Path) -> DataError:
    return DataError(
        f"{path} expands to over {MAX_EXPANSION:,} times its size, as no real text does. If it is what you meant, "
        "save it as plain JSONL."
    )


@dataclass(frozen=True, kw_only=True)
class ReadSettings:
    """How a source is read.

    Args:
        text_column: The column that holds the text. A dotted name, as in review.body, reaches into a nested one.
        label_column: The column that holds the label, where there is one.
        encoding: The encoding of all files that have no BOM, such as cp1252.
        text_unit: What one document is in a .txt file. `auto` takes each file in a folder of many small ones, and
            otherwise each line.
        markdown: Read the .md files that lie beside other data too. Where they are most of a folder, they always are.
        on_bad_row: Refuse a row that cannot be read, or skip and count it.
        subset: The configuration of a Hub dataset that has several.
    """

    text_column: str = "text"
    label_column: str = "label"
    encoding: str = "utf-8"
    text_unit: TextUnit = "auto"
    on_bad_row: Literal["refuse", "skip"] = "refuse"
    subset: str | None = None
    markdown: bool = False

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding)
            "".encode(self.encoding)
        except LookupError:
            raise UserError(f"data.encoding is {self.encoding!r}, which is unknown. Try utf-8 or cp1252.") from None


class LogSettings(ReadSettings):
    """Rows are logged conversations, which may end with a message that got no reply."""


class PromptSettings(ReadSettings):
    """Rows are read as prompts, so they need no response."""
