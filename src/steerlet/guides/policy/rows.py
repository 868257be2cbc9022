"""The written data of a policy: a JSONL file with a request on each line, which a user may read and correct."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from steerlet.data.cases import named_rules
from steerlet.data.documents import BadRow
from steerlet.data.formats import parse_json_row
from steerlet.data.lines import read_utf8_lines
from steerlet.data.messages import Chat, Conversation, is_text, message_of
from steerlet.data.rules import Rule, rules_in_force
from steerlet.data.settings import SPLITS
from steerlet.errors import DataError
from steerlet.storage import write_text

WRITTEN = "written.jsonl"
#: The `origin` of a row that is no request, but a sentence by which a user asks for the opposite of a rule
OPPOSITE = "opposite"


@dataclass(frozen=True)
class WrittenRow:
    """A request, and the reply that a policy learns for it.

    Attributes:
        rules: The names of the rules that apply. With none, `response` is the plain LM's, and is not to change.
        passed: Whether it is used. If not, `note` says why.
        origin: Where the request came from.
        earlier: The messages before it, where it is from a user's own conversation.
    """

    prompt: str
    response: str = ""
    rules: tuple[str, ...] = ()
    passed: bool = True
    note: str = ""
    origin: str = ""
    split: str = "train"
    earlier: Conversation = field(default_factory=list)

    @property
    def is_usable_request(self) -> bool:
        return self.passed and self.origin != OPPOSITE

    def applying(self, rules: Sequence[Rule]) -> list[Rule]:
        """The rules that apply to this request. One with no condition applies whether it is named or not."""
        return [rule for rule in rules if not rule.when or rule.name in self.rules]

    def in_force(self, rules: Sequence[Rule]) -> list[Rule]:
        return rules_in_force(self.applying(rules))

    def chat(self, added: str = "") -> Chat:
        """The conversation that ends with this request, and with an instruction `added` to that."""
        request = f"{self.prompt}\n\n{added}" if added else self.prompt
        return Chat([*self.earlier, {"role": "user", "content": request}])


def write_rows(path: Path, rows: Sequence[WrittenRow]) -> None:
    lines = []
    for row in rows:
        columns = asdict(row)
        for name in ("note", "earlier"):
            if not columns[name]:
                del columns[name]
        lines.append(json.dumps(columns, ensure_ascii=False) + "\n")
    write_text(path, "".join(lines))


def _row(columns: dict[str, Any], rules: Sequence[Rule], place: str) -> WrittenRow:
    texts = {name: columns.get(name) or "" for name in ("prompt", "response", "note", "origin")}
    if not all(map(is_text, texts.values())) or not texts["prompt"].strip():
        raise BadRow('it needs a "prompt", and that and its "response" must be texts')
    passed = columns.get("passed", True)
    if not isinstance(passed, bool):
        raise BadRow('"passed" must be true or false')
    split = columns.get("split", "train")
    if split not in SPLITS:
        raise BadRow(f'"split" must be {" or ".join(SPLITS)}')
    earlier = columns.get("earlier") or []
    if not isinstance(earlier, list):
        raise BadRow('"earlier" must be a list of messages')
    messages = [message_of(message, 'a message of "earlier"') for message in earlier]
    names = named_rules(columns.get("rules"), rules, place) or ()
    return WrittenRow(**texts, rules=tuple(sorted(names)), passed=passed, split=split, earlier=messages)


def read_rows(path: Path, rules: Sequence[Rule]) -> list[WrittenRow]:
    rows = []
    for number, line in enumerate(read_utf8_lines(path), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            columns = parse_json_row(line)
            if isinstance(columns, BadRow):
                raise columns
            rows.append(_row(columns, rules, place))
        except BadRow as problem:
            raise DataError(f"{place}: {problem}.") from None
    return rows


def is_written_data(source: object) -> bool:
    """Whether it is a file that a policy's run wrote, and not a user's plain requests."""
    if not isinstance(source, str | Path):
        return False
    path = Path(source).expanduser()
    if path.suffix != ".jsonl" or not path.is_file():
        return False
    first = parse_json_row(next((line for line in read_utf8_lines(path) if line.strip()), "{}"))
    return isinstance(first, dict) and "passed" in first
