"""Ordinary prompts and questions, on which a guide's damage is measured. The built-in ones are model-written."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steerlet.data.documents import BadRow
from steerlet.data.formats import parse_json_row
from steerlet.data.lines import read_utf8_lines
from steerlet.data.rows import Row
from steerlet.data.settings import ReadSettings, Split
from steerlet.errors import DataError
from steerlet.keys import digest

_FOLDER = Path(__file__).with_name("everyday_sets")
# Each built-in file starts with so many test lines, and then as many for validation. The rest are for training.
_HELD_OUT = 32
_LINES_OF = {
    "test": slice(0, _HELD_OUT),
    "validation": slice(_HELD_OUT, 2 * _HELD_OUT),
    "train": slice(2 * _HELD_OUT, None),
}


def _lines_of(file_name: str, split: Split) -> list[str]:
    lines = list(read_utf8_lines(_FOLDER / file_name))
    return lines[_LINES_OF[split]]


def everyday_prompts(is_chat: bool, split: Split) -> list[str]:
    """Requests for a chat model, or openings for a base LM to continue."""
    return _lines_of("requests.txt" if is_chat else "openings.txt", split)


def closed_requests(split: Split) -> list[str]:
    """Tasks that have a right answer, and requests on which a wrong tone does harm. No guide is to change these."""
    return [json.loads(line)["prompt"] for line in _lines_of("closed.jsonl", split)]


def marked_tasks() -> list[dict[str, Any]]:
    """Closed tasks with what code needs to mark an answer. No guide trains on these."""
    return [json.loads(line) for line in read_utf8_lines(_FOLDER / "tasks.jsonl")]


@dataclass(frozen=True)
class EverydayShard:
    """The everyday requests that are for training, as a shard."""

    name: str = "the model-written sample of requests"
    size: int = 2**13

    def rows(self, settings: ReadSettings) -> Iterator[Row]:
        for number, text in enumerate(everyday_prompts(True, "train"), 1):
            yield Row(f"row {number}", {settings.text_column: text})

    def fingerprint(self, thorough: bool) -> str:
        return digest(everyday_prompts(True, "train"))


@dataclass(frozen=True)
class Question:
    """A multiple-choice question. `answer` is the index of the right choice."""

    text: str
    choices: list[str]
    answer: int


def _question(line: str) -> Question:
    row = parse_json_row(line)
    if isinstance(row, BadRow):
        raise row
    text = row.get("question")
    choices = row.get("choices")
    answer = row.get("answer")
    if not isinstance(text, str) or not isinstance(choices, list) or len(choices) < 2:
        raise BadRow('it needs a "question", and a list of two "choices" or more')
    if any(isinstance(choice, dict | list | None) or not str(choice).strip() for choice in choices):
        raise BadRow('each of its "choices" must be a text')
    if type(answer) is not int or answer not in range(len(choices)):
        raise BadRow(f'its "answer" must be the place of the right choice, from 0 to {len(choices) - 1}')
    return Question(text, [str(choice).strip() for choice in choices], answer)


def read_questions(path: Path | None) -> list[Question]:
    """The questions of a JSONL file, as MMLU has them. By default, the built-in ones."""
    if path is None:
        path = _FOLDER / "questions.jsonl"
    questions = []
    for number, line in enumerate(read_utf8_lines(path), 1):
        if not line.strip():
            continue
        try:
            questions.append(_question(line))
        except BadRow as problem:
            raise DataError(f"{path}, line {number}: {problem}.") from None
    if not questions:
        raise DataError(f"{path} holds no questions. Write one on each line, as JSON.")
    return questions
