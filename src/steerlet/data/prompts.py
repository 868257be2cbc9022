"""A file of prompts."""

from pathlib import Path

from steerlet.console import notice
from steerlet.data.corpus import Corpus, describe
from steerlet.data.documents import Tally
from steerlet.data.formats import FORMATS, parse_json_row, stem_and_format
from steerlet.data.lines import read_utf8_lines
from steerlet.data.messages import Conversation, checked_conversation
from steerlet.data.settings import ReadSettings
from steerlet.errors import DataError


def _column(path: Path, name: str, tally: Tally) -> list[str]:
    corpus = Corpus(str(path), ReadSettings(text_column=name))
    return [document.text for document in corpus.documents(corpus.splits["train"], tally, keep_empty=True)]


def read_prompts(path: Path) -> list[str]:
    """A prompt a line, whatever the file is called, or the `prompt` or `text` column of a data file."""
    if not path.exists() or path.is_dir():
        raise DataError(f"{path} is not a file. Give one with a prompt on each line.")
    tally = Tally()
    if stem_and_format(path)[1] in FORMATS.keys() - {".txt"}:
        try:
            try:
                prompts = _column(path, "prompt", tally)
            except DataError as error:
                if "there is no column 'prompt'" not in str(error):
                    raise
                prompts = _column(path, "text", tally := Tally())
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
    if spaced := sum(prompt.endswith(" ") for prompt in prompts):
        tally["prompts ending in a space, which is kept, though an LM seldom continues one well"] = spaced
    if tally:
        notice(f"{path}: {describe(tally)}.")
    return prompts


def read_conversations(path: Path) -> list[Conversation]:
    """The `messages` of each row of a JSONL file. It gives none if its first row has none."""
    if not path.is_file() or stem_and_format(path)[1] not in (".jsonl", ".ndjson"):
        return []
    found: list[Conversation] = []
    for number, line in enumerate(read_utf8_lines(path), 1):
        if line.strip():
            row = parse_json_row(line)
            messages = row.get("messages") if isinstance(row, dict) else None
            if not isinstance(messages, list):
                if found:
                    raise DataError(f"{path}, line {number}: this row has no list of messages, as those before it do.")
                break
            found.append(checked_conversation(messages, f"line {number} of {path}"))
    return found
