"""How a row becomes a document, once `columns.py` has found its form."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from steerlet import spacing
from steerlet.data.columns import Match, column_key, match_form, value_at
from steerlet.data.documents import BadEncoding, BadRow, Document
from steerlet.data.lines import is_undecoded
from steerlet.data.messages import Conversation, joined, message_of, parsed, transcript_turns
from steerlet.data.settings import LogSettings, PromptSettings, ReadSettings

Parts = dict[str, Any]

_SCORE = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?%?|true|false", re.IGNORECASE)


def _as_text(value: object, column: str) -> str:
    """A cell as the text that was written. `column` names it in messages."""
    if value is None:
        return ""
    if isinstance(value, dict | list | bytes):
        raise BadRow(f"{column!r} holds a {type(value).__name__} where text belongs")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if is_undecoded(text):
        raise BadEncoding(f"{column!r} holds bytes or escapes that are not valid text. Save this file as UTF-8")
    return text


def _as_list(value: object, column: str) -> list[Any]:
    if value is None:
        return []
    if not isinstance(value, list):
        raise BadRow(f"{column!r} must hold a list")
    return value


@dataclass
class _Cells:
    """A row's values by their roles."""

    values: dict[str, Any]
    match: Match

    def __contains__(self, role: str) -> bool:
        return role in self.values

    def name(self, role: str) -> str:
        """What messages call the role's column."""
        column = self.match.columns.get(role)
        return column.path if column else role

    def text(self, role: str) -> str:
        """The role's value as a text, which is empty where the row lacks it."""
        return _as_text(self.values.get(role), self.name(role))

    def json(self, role: str) -> Any:
        """The role's value, parsed if it is JSON in a string. It is None where the value is missing or empty."""
        return parsed(self.values.get(role) or None, repr(role))

    def turns(self, role: str, speaker: str) -> Conversation:
        """The role's value as messages. It holds a list of them, a single one, or a text that `speaker` says."""
        value = self.values[role]
        if isinstance(value, dict):
            value = [value]
        if not isinstance(value, list) and role != "messages":
            return [{"role": speaker, "content": self.text(role)}]
        column = self.name(role)
        messages = _as_list(value, column)
        if not messages:
            raise BadRow(f"{column!r} holds no messages")
        return [message_of(message, f"message {number} of {column!r}") for number, message in enumerate(messages, 1)]


def _sections(value: object) -> list[dict[str, str]]:
    sections = []
    for section in _as_list(value, "sections"):
        fields = {}
        if isinstance(section, dict):
            fields = {column_key(key): field for key, field in section.items()}
        if "text" not in fields:
            raise BadRow('each of \'sections\' must look like {"name": ..., "text": ...}')
        name = _as_text(fields.get("name"), "sections")
        sections.append({"name": name, "text": _as_text(fields["text"], "sections")})
    return sections


def _earlier_turns(cells: _Cells) -> Conversation:
    """The turns of Alpaca's `system`, and of its `history` of requests with their replies."""
    turns = []
    system = cells.text("system")
    if system.strip():
        turns.append({"role": "system", "content": system})
    for entry in _as_list(cells.json("history"), "history"):
        if isinstance(entry, list) and len(entry) == 2:
            request, reply = entry
            turns.append({"role": "user", "content": _as_text(request, "history")})
            turns.append({"role": "assistant", "content": _as_text(reply, "history")})
        else:
            turns.append(message_of(entry, "each of 'history' that is no request with its reply"))
    return turns


def _template_variables(cells: _Cells) -> dict[str, Any]:
    """What the row gives the chat template: its `chat_template_kwargs`, and its `tools`."""
    variables = parsed(cells.values.get("chat_template_kwargs") or {}, "'chat_template_kwargs'")
    if not isinstance(variables, dict):
        raise BadRow("'chat_template_kwargs' must hold an object")
    tools = _as_list(cells.json("tools"), "tools")
    variables = variables | {"tools": tools or None}
    return {name: value for name, value in variables.items() if value is not None}


def _chat_parts(cells: _Cells, turns: Conversation) -> Parts:
    """The parts that a row has as a conversation. A plain prompt and response has none."""
    variables = _template_variables(cells)
    has_chat_column = any(role in cells for role in ("system", "history", "tools"))
    has_messages = any(isinstance(value, list | dict) for value in cells.values.values())
    if not (has_chat_column or has_messages):
        return {}
    # The messages may open with the very system prompt that has a column too.
    earlier = [turn for turn in _earlier_turns(cells) if turn != turns[0]]
    parts: Parts = {"messages": earlier + turns}
    if variables:
        parts["chat_template_kwargs"] = variables
    return parts


def _up_to_reply(cells: _Cells, role: str) -> Conversation:
    """The conversation that ends with the reply in this role. The reply's column may repeat the prompt's turns."""
    column = cells.name(role)
    turns = cells.turns(role, "assistant")
    if turns[-1]["role"] != "assistant":
        raise BadRow(f"{column!r} must end with an assistant's message, which is the one to learn from")
    has_request = any(turn["role"] == "user" for turn in turns)
    if "prompt" in cells and not has_request:
        return cells.turns("prompt", "user") + turns
    if len(turns) > 1:
        return turns
    if cells.match.form.takes_lone_replies:
        return [{"role": "user", "content": ""}, *turns]
    advice = "Give a prompt, or a user's message before it"
    if role != "messages":
        advice += '. Name a column of prompts with --data.prompt_column. A transcript must start with "Human:"'
    raise BadRow(f"{column!r} is a reply to nothing. {advice}")


def _exchange_parts(cells: _Cells, reply_role: str) -> Parts:
    """A prompt and its response. A conversation also keeps its `messages`, and a preference pair the `rejected` one."""
    turns = _up_to_reply(cells, reply_role)
    chat = _chat_parts(cells, turns)
    whole = chat.get("messages", turns)
    parts: Parts = {"prompt": joined(whole[:-1]), "response": turns[-1]["content"]}
    if reply_role == "chosen":
        *before, rejected = _up_to_reply(cells, "rejected")
        if before != turns[:-1]:
            sides = f"{cells.name('chosen')!r} and {cells.name('rejected')!r}"
            raise BadRow(f"{sides} must differ in their last message alone")
        parts["rejected"] = rejected if "tool_calls" in rejected else rejected["content"]
    return parts | chat


def _unprompted_pair(cells: _Cells) -> tuple[str, Parts]:
    """The text and parts of a pair that has no column for a prompt. Its sides are conversations, or lone texts."""
    for side in ("chosen", "rejected"):
        if isinstance(cells.values[side], str):
            cells.values[side] = transcript_turns(cells.text(side)) or cells.values[side]
    parts = _exchange_parts(cells, "chosen")
    if "messages" in parts:
        return f"{parts['prompt']}\n{parts['response']}", parts

    if all(_SCORE.fullmatch(parts[side].strip()) for side in ("response", "rejected")):
        sides = f"{cells.name('chosen')!r} and {cells.name('rejected')!r}"
        raise BadRow(f"{sides} hold scores, and not a pair of texts. Name the text's column with --data.text_column")
    del parts["prompt"]
    return parts["response"], parts


def _holds_messages(value: object) -> bool:
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    return any(column_key(key) in ("role", "from") for key in value[0])


def _text_and_parts(cells: _Cells, settings: ReadSettings) -> tuple[str, Parts | None]:
    """A row's `Document.text` and `Document.parts`."""
    if "instruction" in cells:
        halves = [cells.text("instruction"), cells.text("input")]
        cells.values["prompt"] = "\n\n".join(half for half in halves if half.strip())
    if _holds_messages(cells.values.get("text")):
        cells.values = {"messages": cells.values["text"]}

    if "text" in cells:
        return cells.text("text"), None
    if "sentences" in cells:
        sentences = [_as_text(sentence, "sentences") for sentence in _as_list(cells.values["sentences"], "sentences")]
        return spacing.joined(sentences), {"sentences": sentences}
    if "sections" in cells:
        sections = _sections(cells.values["sections"])
        return "\n\n".join(section["text"] for section in sections), {"sections": sections}
    if isinstance(settings, PromptSettings):
        turns = cells.turns("prompt" if "prompt" in cells else "messages", "user")
        chat = _chat_parts(cells, turns)
        text = joined(chat.get("messages", turns))
        return text, {"prompt": text} | chat
    if isinstance(settings, LogSettings) and "messages" in cells:
        turns = cells.turns("messages", "user")
        return joined(turns), _chat_parts(cells, turns)
    if "chosen" in cells and "prompt" not in cells:
        return _unprompted_pair(cells)

    reply_role = next(role for role in ("messages", "chosen", "response") if role in cells)
    parts = _exchange_parts(cells, reply_role)
    return f"{parts['prompt']}\n{parts['response']}", parts


def to_document(row: Mapping[str, Any], settings: ReadSettings) -> Document:
    """The document that a row holds. It raises BadRow for a row that holds none."""
    match = match_form(row, settings)
    values = {}
    for role, column in match.columns.items():
        values[role] = value_at(row, column, is_required=role in match.form.required)
    spelling = _as_text(values.pop("label", None), settings.label_column)
    label = " ".join(spelling.split()) or None
    rules = values.pop("rules", None)
    text, parts = _text_and_parts(_Cells(values, match), settings)
    return Document(text, label, parts, spelling, rules=rules)
