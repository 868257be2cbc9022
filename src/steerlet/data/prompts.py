"""A file of prompts."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from steerlet.console import notice
from steerlet.data.corpus import Corpus, describe
from steerlet.data.documents import SkipCounter
from steerlet.data.formats import FORMATS, MARKDOWN, stem_and_format
from steerlet.data.lines import read_utf8_lines
from steerlet.data.messages import Chat, checked_conversation
from steerlet.data.settings import PromptSettings
from steerlet.errors import DataError


class PromptRow(NamedTuple):
    """A prompt, the `rules` field of its row if it has one, and its file and line."""

    prompt: str | Chat
    rules: Any
    place: str


def _rows_of_data(path: Path, tally: SkipCounter) -> Iterator[PromptRow]:
    corpus = Corpus(str(path), PromptSettings())
    (shard,) = corpus.splits["train"]
    for row in shard.rows(corpus.settings):
        document = corpus.document(shard, row, tally, keep_empty=True)
        if document is None:
            continue
        prompt = Chat(document.turns, document.variables) if document.is_chat else document.text
        yield PromptRow(prompt, document.rules, f"{row.place} of {path}")


def prompt_rows(path: Path) -> list[PromptRow]:
    """A prompt a line, whatever the file is called, or the `prompt`, `text` or `messages` of a data file."""
    if not path.exists() or path.is_dir():
        raise DataError(f"{path} is not a file. Give one with a prompt on each line.")
    tally = SkipCounter()
    if stem_and_format(path)[1] in FORMATS.keys() - {".txt", MARKDOWN}:
        try:
            rows = list(_rows_of_data(path, tally))
        except DataError as error:  # `generate` has none of the flags that the message would go on to name.
            told = str(error).partition(" (--data.")[0].partition("Name one with")
            raise DataError(told[0] + ("Name it prompt or text." if told[1] else "")) from None
    else:
        rows = []
        for number, line in enumerate(read_utf8_lines(path), 1):
            if line.strip():
                rows.append(PromptRow(line, None, f"line {number} of {path}"))
            else:
                tally["blank lines skipped"] += 1
    if not rows:
        raise DataError(f"{path} holds no prompts. Write one on each line.")
    spaced = sum(isinstance(row.prompt, str) and row.prompt.endswith(" ") for row in rows)
    if spaced:
        tally["prompts ending in a space, which is kept, though an LM seldom continues one well"] = spaced
    if tally:
        notice(f"{path}: {describe(tally)}.")
    return rows


def read_prompts(path: Path, takes_conversations: bool = False, may_continue: bool = False) -> list[Any]:
    """The prompts of a file. A conversation must await a reply, or with `may_continue` it may have begun one."""
    prompts = []
    for prompt, _, place in prompt_rows(path):
        if isinstance(prompt, Chat):
            prompt = replace(prompt, turns=checked_conversation(prompt.turns, place, may_continue))
            if not takes_conversations:
                raise DataError(f"{path} holds conversations, which are not taken here. Give each prompt as a text.")
        prompts.append(prompt)
    return prompts
