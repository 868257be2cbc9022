"""A file of prompts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steerlet.console import notice
from steerlet.data.corpus import Corpus, describe
from steerlet.data.documents import SkipCounter
from steerlet.data.formats import FORMATS, MARKDOWN, stem_and_format
from steerlet.data.lines import read_utf8_lines
from steerlet.data.messages import Chat, checked_conversation
from steerlet.data.settings import PromptSettings
from steerlet.errors import DataError


def _rows(path: Path, tally: SkipCounter) -> Iterator[str | Chat]:
    corpus = Corpus(str(path), PromptSettings())
    (shard,) = corpus.splits["train"]
    for row in shard.rows(corpus.settings):
        if document := corpus.document(shard, row, tally, keep_empty=True):
            turns = checked_conversation(document.turns, f"{row.place} of {path}") if document.is_chat else []
            yield Chat(turns, document.variables) if turns else document.text


def read_prompts(path: Path, takes_conversations: bool = False) -> list[Any]:
    """A prompt a line, whatever the file is called, or the `prompt`, `text` or `messages` of a data file."""
    if not path.exists() or path.is_dir():
        raise DataError(f"{path} is not a file. Give one with a prompt on each line.")
    tally = SkipCounter()
    if stem_and_format(path)[1] in FORMATS.keys() - {".txt", MARKDOWN}:
        try:
            prompts = list(_rows(path, tally))
        except DataError as error:  # `generate` has none of the flags that the message would go on to name.
            told = str(error).partition(" (--data.")[0].partition("Name one with")
            raise DataError(told[0] + ("Name it prompt or text." if told[1] else "")) from None
    else:
        prompts = []
        for line in read_utf8_lines(path):
            if line.strip():
                prompts.append(line)
            else:
                tally["blank lines skipped"] += 1
    if not prompts:
        raise DataError(f"{path} holds no prompts. Write one on each line.")
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    if len(texts) < len(prompts) and not takes_conversations:
        raise DataError(f"{path} holds conversations, and only `generate` takes those. Give each prompt as a text.")
    if spaced := sum(text.endswith(" ") for text in texts):
        tally["prompts ending in a space, which is kept, though an LM seldom continues one well"] = spaced
    if tally:
        notice(f"{path}: {describe(tally)}.")
    return prompts
