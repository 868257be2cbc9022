"""A document, and how a row of any format becomes one."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from steerlet.data.settings import ReadSettings

# What was skipped or changed, and how often. A key reads on from its count: "3 blank rows skipped".
Tally = Counter[str]

_SURROGATE = re.compile("[\ud800-\udfff]")


class BadRow(Exception):
    """What is wrong with one row. Whoever knows its file and line adds them."""


@dataclass(frozen=True)
class Document:
    """`text` is always the whole of it. `parts` is the row's own form, where that is not plain text."""

    text: str
    label: str | None = None
    parts: dict[str, Any] | None = None

    def as_row(self) -> dict[str, Any]:
        return {**(self.parts or {"text": self.text}), **({} if self.label is None else {"label": self.label})}

    def identity(self) -> int:
        """A hash of the content in [0, 2^63), blind to spacing. Splits and draws are keyed by it: never change it."""
        words = " ".join(self.text.split()).encode()
        return int.from_bytes(hashlib.blake2b(words, digest_size=8).digest(), "little") >> 1


def column_key(name: object) -> str:
    return str(name).lstrip("\ufeff").strip().casefold()


def needed_columns(names: Iterable[str], settings: ReadSettings) -> dict[str, str]:
    """Role → column, for the form that `names` make. Case and outer spaces don't matter, but an exact name wins."""
    names = list(names)

    def find(wanted: str) -> str | None:
        matches = [name for name in names if name == wanted] or [
            n for n in names if column_key(n) == column_key(wanted)
        ]
        if len(matches) > 1:
            raise BadRow(f"{len(matches)} columns are named {wanted!r}. Rename all but one")
        return matches[0] if matches else None

    forms = [{"text": settings.text_column}]
    if settings.text_column == "text":
        forms += [{"sections": "sections"}, {"sentences": "sentences"}, {"prompt": "prompt", "response": "response"}]
    for form in forms:
        found = {role: name for role, wanted in form.items() if (name := find(wanted)) is not None}
        if len(found) == len(form):
            label = find(settings.label_column)
            if label is None and settings.label_column != "label":
                raise no_column(settings.label_column, names, "label")
            return found if label is None else {**found, "label": label}
    raise no_column(settings.text_column, names, "text")


def no_column(wanted: str, names: list[str], role: str) -> BadRow:
    shown = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
    return BadRow(f"there is no column {wanted!r}; the columns are {shown}. Name one with --data.{role}_column")


def _string(value: object, column: str) -> str:
    if value is None:
        return ""
    if isinstance(value, dict | list | bytes):
        raise BadRow(f"{column!r} holds a {type(value).__name__} where text belongs")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if not text.isascii() and _SURROGATE.search(text):
        raise BadRow(
            f"{column!r} holds bytes or escapes that are not valid text. Save the file as UTF-8, "
            "or name its encoding, as in --data.encoding cp1252"
        )
    return text


def _items(value: object, column: str) -> list[Any]:
    if value is not None and not isinstance(value, list):
        raise BadRow(f"{column!r} must hold a list")
    return value or []


def to_document(row: Mapping[str, Any], settings: ReadSettings) -> Document:
    values = {role: row[name] for role, name in needed_columns(row, settings).items()}
    label = " ".join(_string(values.get("label"), settings.label_column).split()) or None
    if "text" in values:
        return Document(_string(values["text"], settings.text_column), label)
    if "sentences" in values:
        sentences = [_string(sentence, "sentences") for sentence in _items(values["sentences"], "sentences")]
        return Document(" ".join(sentences), label, {"sentences": sentences})
    if "sections" in values:
        sections = []
        for section in _items(values["sections"], "sections"):
            fields = {column_key(key): value for key, value in section.items()} if isinstance(section, dict) else {}
            if "text" not in fields:
                raise BadRow('each of \'sections\' must look like {"name": ..., "text": ...}')
            sections.append({key: _string(fields.get(key), "sections") for key in ("name", "text")})
        return Document("\n\n".join(section["text"] for section in sections), label, {"sections": sections})
    pair = {role: _string(values[role], role) for role in ("prompt", "response")}
    return Document("\n".join(pair.values()), label, pair)
