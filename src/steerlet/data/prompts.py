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


def _rows_of_text(path: Path, tally: SkipCounter) -> Iterator[PromptRow]:
    for number, line in enumerate(read_utf8_lines(path), 1):
        if line.strip():
            yield PromptRow(line, None, f"line {number} of {path}")
        else:
            tally["blank lines skipped"] += 1


def _without_flags(message: str) -> str:
    """A reader's message without its advice on `--data.` flags, which commands such as `generate` do not have."""
    message, _, _ = message.partition(" (--data.")
    problem, advice_on_columns, _ = message.partition("Name one with")
    if advice_on_columns:
        return problem + "Name it prompt or text."
    return problem


def prompt_rows(path: Path) -> list[PromptRow]:
    """A file's prompts: one a line, whatever it is called, or the `prompt`, `text` or `messages` of a data file."""
    if not path.exists() or path.is_dir():
        raise DataError(f"{path} is not a file. Give one with a prompt on each line.")
    tally = SkipCounter()
    if stem_and_format(path).format in FORMATS.keys() - {".txt", MARKDOWN}:
        try:
            rows = list(_rows_of_data(path, tally))
        except DataError as error:
            raise DataError(_without_flags(str(error))) from None
    else:
        rows = list(_rows_of_text(path, tally))
    if not rows:
        raise DataError(f"{path} holds no prompts. Write one on each line.")
    for row in rows:
        if isinstance(row.prompt, str) and row.prompt.endswith(" "):
            tally["prompts ending in a space, which is kept, though an LM seldom continues one well"] += 1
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
