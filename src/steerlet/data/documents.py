"""A document: what a row of any format becomes."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

# What was skipped or changed, and how often. A key reads on from its count: "3 blank rows skipped".
SkipCounter = Counter[str]
# A tokenizer needs a hundred bytes for each character, so this many take 400 MB.
_RUN_CHARACTERS = 2**22


class BadRow(Exception):
    """What is wrong with one row. Whoever knows its file and line adds them."""


class BadEncoding(BadRow):
    """A row that holds bytes which its file's encoding does not give a meaning to."""


@dataclass(frozen=True)
class Place:
    """A document's file, and its row's place there.

    It becomes a text only for a message, since naming a line deep in a large file means counting all before it.
    """

    file: str
    in_file: object

    def __str__(self) -> str:
        return f"{self.file}, {self.in_file}"


@dataclass(frozen=True)
class Document:
    """One row of a corpus: a text, an exchange or a preference pair.

    Attributes:
        text: All of it as one text. Of a pair, that leaves out the rejected side.
        label: Its label, if it has one.
        parts: The row's structure, where it is no plain text: `sections` or `sentences`; or a `prompt` and a
            `response`, with `messages` in a conversation and `rejected` in a pair.
        spelling: Its label as it was written.
        place: Its file and line, for messages.
        rules: The field in which a prompt's row may name the rules that apply to it.
    """

    text: str
    label: str | None = None
    parts: dict[str, Any] | None = None
    spelling: str | None = field(default=None, compare=False)
    place: Place | str = field(default="", compare=False)
    rules: Any = field(default=None, compare=False)

    def _has(self, part: str) -> bool:
        return self.parts is not None and part in self.parts

    @property
    def is_pair(self) -> bool:
        return self._has("rejected")

    @property
    def is_chat(self) -> bool:
        """Whether it is a conversation or a pair, which go in the LM's chat template wherever there is one."""
        return self.is_pair or self._has("messages")

    @property
    def has_prompt(self) -> bool:
        """Whether its row gives a prompt. That of a plain text does not, nor that of a pair of lone texts."""
        return self._has("prompt") or self._has("messages")

    @property
    def turns(self) -> list[dict[str, Any]]:
        """Its messages, or its prompt and response as two. A plain text has none."""
        parts = self.parts or {}
        if "messages" in parts:
            return parts["messages"]
        turns = []
        if "prompt" in parts or "response" in parts:
            turns.append({"role": "user", "content": parts.get("prompt", "")})
        if "response" in parts:
            turns.append({"role": "assistant", "content": parts["response"]})
        return turns

    @property
    def variables(self) -> dict[str, Any]:
        """What its row gives the chat template."""
        return (self.parts or {}).get("chat_template_kwargs", {})

    @property
    def kind(self) -> str:
        """What messages call rows of its form."""
        if self.is_pair:
            return "preference pairs"
        if self.is_chat:
            return "conversations"
        if self.turns:
            return "prompts and responses"
        return "plain texts"

    def as_row(self) -> dict[str, Any]:
        """The row that `inspect --dump` prints for it."""
        row = dict(self.parts) if self.parts else {"text": self.text}
        if self.label is not None:
            row["label"] = self.label
        return row

    def identity(self) -> int:
        """A hash of the content in [0, 2^63), blind to spacing. Splits and draws are keyed by it: never change it."""
        words = " ".join(self.text.split()).encode()
        return int.from_bytes(hashlib.blake2b(words, digest_size=8).digest(), "little") >> 1


def in_runs(documents: Iterable[Document], count: int) -> Iterator[list[Document]]:
    """The documents in lists of `count`, or of fewer where they are too long to tokenise at once."""
    run = []
    characters = 0
    for document in documents:
        run.append(document)
        characters += len(document.text)
        if len(run) == count or characters >= _RUN_CHARACTERS:
            yield run
            run = []
            characters = 0
    if run:
        yield run
