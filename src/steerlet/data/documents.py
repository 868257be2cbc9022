"""A document: what a row of any format becomes."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

# What was skipped or changed, and how often. A key reads on from its count: "3 blank rows skipped".
SkipCounter = Counter[str]
_RUN_CHARACTERS = 2**22


class BadRow(Exception):
    """What is wrong with one row. Whoever knows its file and line adds them."""


class BadEncoding(BadRow):
    """A row that holds bytes which its file's encoding does not give a meaning to."""


@dataclass(frozen=True)
class Document:
    """`text` is always the whole of it. `parts` is the row's own form, where that is not plain text.

    `spelling` is its label as it was written, and `place` its file and line, for messages. `rules` is the
    field in which a prompt's row may name the rules that apply to it.
    """

    text: str
    label: str | None = None
    parts: dict[str, Any] | None = None
    spelling: str | None = field(default=None, compare=False)
    place: str = field(default="", compare=False)
    rules: Any = field(default=None, compare=False)

    @property
    def is_pair(self) -> bool:
        return "rejected" in (self.parts or {})

    @property
    def is_chat(self) -> bool:
        return self.is_pair or "messages" in (self.parts or {})

    @property
    def turns(self) -> list[dict[str, Any]]:
        """Its messages, or its prompt and response as two. A plain text has none."""
        parts, roles = self.parts or {}, {"prompt": "user", "response": "assistant"}
        return parts.get("messages") or [{"role": roles[x], "content": parts[x]} for x in roles if x in parts]

    @property
    def variables(self) -> dict[str, Any]:
        """What its row gives the chat template."""
        return (self.parts or {}).get("chat_template_kwargs", {})

    @property
    def kind(self) -> str:
        chats = "preference pairs" if self.is_pair else "conversations"
        return chats if self.is_chat else "prompts and responses" if self.turns else "plain texts"

    def as_row(self) -> dict[str, Any]:
        return {**(self.parts or {"text": self.text}), **({} if self.label is None else {"label": self.label})}

    def identity(self) -> int:
        """A hash of the content in [0, 2^63), blind to spacing. Splits and draws are keyed by it: never change it."""
        words = " ".join(self.text.split()).encode()
        return int.from_bytes(hashlib.blake2b(words, digest_size=8).digest(), "little") >> 1


def in_runs(documents: Iterable[Document], count: int) -> Iterator[list[Document]]:
    """So many at a time, or fewer where they are long: a tokenizer needs a hundred bytes for each character."""
    run, characters = [], 0
    for document in documents:
        run.append(document)
        characters += len(document.text)
        if len(run) == count or characters >= _RUN_CHARACTERS:
            yield run
            run, characters = [], 0
    if run:
        yield run
