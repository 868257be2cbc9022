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
_HELD_OUT = 32
_PARTS = {"test": slice(_HELD_OUT), "validation": slice(_HELD_OUT, 2 * _HELD_OUT), "train": slice(2 * _HELD_OUT, None)}


def everyday_prompts(is_chat: bool, split: Split) -> list[str]:
    """Requests for a chat model, or openings for a base LM to continue."""
    return list(read_utf8_lines(_FOLDER / ("requests.txt" if is_chat else "openings.txt")))[_PARTS[split]]


def closed_requests(split: Split) -> list[str]:
    """Tasks that have a right answer, and requests on which a wrong tone does harm. No guide is to change these."""
    lines = list(read_utf8_lines(_FOLDER / "closed.jsonl"))
    return [json.loads(line)["prompt"] for line in lines[_PARTS[split]]]


def marked_tasks() -> list[dict[str, Any]]:
    """Closed tasks with what code needs to mark an answer. No guide trains on these."""
    return [json.loads(line) for line in read_utf8_lines(_FOLDER / "tasks.jsonl")]


@dataclass(frozen=True)
class Requests:
    """The training part, as a corpus."""

    name: str = "the model-written sample of requests"
    size: int = 2**13

    def rows(self, settings: ReadSettings) -> Iterator[Row]:
        for number, text in enumerate(everyday_prompts(True, "train"), 1):
            yield Row(f"row {number}", {settings.text_column: text})

    def fingerprint(self, thorough: bool) -> str:
        return digest(everyday_prompts(True, "train"))


@dataclass(frozen=True)
class Question:
    text: str
    choices: list[str]
    answer: int


def _question(line: str) -> Question:
    if isinstance(row := parse_json_row(line), BadRow):
        raise row
    text, choices, answer = (row.get(name) for name in ("question", "choices", "answer"))
    if not isinstance(text, str) or not isinstance(choices, list) or len(choices) < 2:
        raise BadRow('it needs a "question", and a list of two "choices" or more')
    if any(isinstance(one, dict | list | None) or not str(one).strip() for one in choices):
        raise BadRow('each of its "choices" must be a text')
    if type(answer) is not int or answer not in range(len(choices)):
        raise BadRow(f'its "answer" must be the place of the right choice, from 0 to {len(choices) - 1}')
    return Question(text, [str(one).strip() for one in choices], answer)


def read_questions(path: Path | None) -> list[Question]:
    """From JSONL, as MMLU has them. By default the built-in ones."""
    path, found = path or _FOLDER / "questions.jsonl", []
    for number, line in enumerate(read_utf8_lines(path), 1):
        try:
            found += [_question(line)] if line.strip() else []
        except BadRow as problem:
            raise DataError(f"{path}, line {number}: {problem}.") from None
    if not found:
        raise DataError(f"{path} holds no questions. Write one on each line, as JSON.")
    return found
