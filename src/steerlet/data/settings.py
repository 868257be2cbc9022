"""How a source is read, and the limits on what is read."""

import codecs
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from steerlet.errors import DataError, UserError

MAX_ROW_CHARACTERS = 10_000_000
MAX_NESTING = 64
MAX_JSON_CHARACTERS = 256_000_000
MAX_JSON_VALUES = 20_000_000
MAX_WORKBOOK_BYTES = 1_000_000_000
MAX_LABELS = 1000
# A compressed file may grow to this many times its size, or else to this many bytes.
MAX_EXPANSION = 5000
ALWAYS_EXPANDED_BYTES = 128_000_000

TextUnit = Literal["auto", "line", "paragraph", "file"]
Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")

# The parts of an exchange. Each has a setting, such as prompt_column, that names its column.
_EXCHANGE_ROLES = ("prompt", "response", "chosen", "rejected")


def most_expanded(path: Path) -> int:
    """The most bytes that a compressed file may hold."""
    return max(MAX_EXPANSION * path.stat().st_size, ALWAYS_EXPANDED_BYTES)


def too_expanded(path: Path) -> DataError:
    """The error for a compressed file that holds more than `most_expanded`."""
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
        prompt_column: The column that holds the prompt, where it has none of the usual names.
        response_column: The same for the reply to the prompt.
        chosen_column: The same for the preferred side of a pair.
        rejected_column: The same for the other side of a pair.
        encoding: The encoding of all files that have no BOM, such as cp1252.
        text_unit: What one document is in a .txt file. `auto` takes each file in a folder of many small ones, and
            otherwise each line.
        markdown: Read the .md files that lie beside other data too. Where they are most of a folder, they always are.
        on_bad_row: Refuse a row that cannot be read, or skip and count it.
        subset: The configuration of a Hub dataset that has several.
    """

    text_column: str = "text"
    label_column: str = "label"
    prompt_column: str | None = None
    response_column: str | None = None
    chosen_column: str | None = None
    rejected_column: str | None = None
    encoding: str = "utf-8"
    text_unit: TextUnit = "auto"
    on_bad_row: Literal["refuse", "skip"] = "refuse"
    subset: str | None = None
    markdown: bool = False

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding)
            "".encode(self.encoding)  # Codecs such as base64 are found, but are not for text.
        except LookupError:
            raise UserError(f"data.encoding is {self.encoding!r}, which is unknown. Try utf-8 or cp1252.") from None
        self._check_exchange_columns()

    def _check_exchange_columns(self) -> None:
        columns = self.exchange_columns
        flags = " and ".join(f"--data.{role}_column" for role in columns)
        if columns and self.text_column != "text":
            raise UserError(f"--data.text_column makes each row one text, so it cannot go with {flags}.")
        if "response" in columns and ("chosen" in columns or "rejected" in columns):
            raise UserError(f"{flags} cannot go together. A row has either one response, or a pair's two sides.")
        if len(set(columns.values())) < len(columns):
            raise UserError(f"{flags} must name different columns.")

    @property
    def exchange_columns(self) -> dict[str, str]:
        """The columns that flags name for the prompt, the response or a pair's sides, by those roles."""
        columns = {role: getattr(self, f"{role}_column") for role in _EXCHANGE_ROLES}
        return {role: column for role, column in columns.items() if column}

    def as_stored(self) -> dict[str, Any]:
        """The settings as fingerprints, caches and exports hold them.

        An exchange's columns are left out unless they are set, since stored runs were fingerprinted without them.
        """
        stored = asdict(self)
        for role in _EXCHANGE_ROLES:
            if role not in self.exchange_columns:
                del stored[f"{role}_column"]
        return stored


class LogSettings(ReadSettings):
    """Settings for rows that are logged conversations, which may end with a message that got no reply."""


class PromptSettings(ReadSettings):
    """Settings for rows that are read as prompts, and so need no response."""
