"""The forms that a row may take, and how each becomes a document."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from steerlet.data.documents import BadRow, Document
from steerlet.data.messages import Conversation, joined, message_of
from steerlet.data.settings import PromptSettings, ReadSettings

_SURROGATE = re.compile("[\ud800-\udfff]")
# The first form whose columns are all there is taken. One that ends in ? may be missing.
_FORMS = (
    *("text", "sections", "sentences", "prompt response"),
    *("prompt? chosen rejected", "messages", "prompt completion", "instruction input? output"),
)
_PROMPT_FORMS = ("prompt", "text", "messages", "sections", "sentences", "instruction input?")


def column_key(name: object) -> str:
    return str(name).lstrip("\ufeff").strip().casefold()


def _find(wanted: str, names: list[str]) -> str | None:
    """Case and outer spaces don't matter, but an exact name wins."""
    matches = [name for name in names if name == wanted] or [n for n in names if column_key(n) == column_key(wanted)]
    if len(matches) > 1:
        raise BadRow(f"{len(matches)} columns are named {wanted!r}. Rename all but one")
    return matches[0] if matches else None


def needed_columns(names: Iterable[str], settings: ReadSettings) -> dict[str, str]:
    """Role → column, for the form that `names` make."""
    names, own = list(names), {"text": settings.text_column, "label": settings.label_column}
    forms = _PROMPT_FORMS if isinstance(settings, PromptSettings) else _FORMS
    for form in forms if settings.text_column == "text" else ["text"]:
        found = {role: _find(own.get(role, role.rstrip("?")), names) for role in form.split()}
        if all(name is not None or role.endswith("?") for role, name in found.items()):
            found["label"] = _find(settings.label_column, names)
            if found["label"] is None and settings.label_column != "label":
                raise no_column(settings.label_column, names, "label")
            return {role.rstrip("?"): name for role, name in found.items() if name is not None}
    raise no_column(settings.text_column, names, "text")


def no_column(wanted: str, names: list[str], role: str) -> BadRow:
    shown = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
    return BadRow(f"there is no column {wanted!r}; the columns are {shown}. Name one with --data.{role}_column")


def _string(value: object, column: str) -> str:
    if value is None:
        return ""
    if isinstance(value, dict | list | bytes):
        raise BadRow(f"{column!r} holds a {type(value).__name__} where text belongs")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if not text.isascii() and _SURROGATE.search(text):
        raise BadRow(
            f"{column!r} holds bytes or escapes that are not valid text. Save the file as UTF-8, "
            "or name its encoding, as in --data.encoding cp1252"
        )
    return text


def _items(value: object, column: str) -> list[Any]:
    if value is not None and not isinstance(value, list):
        raise BadRow(f"{column!r} must hold a list")
    return value or []


def _sections(value: object) -> list[dict[str, str]]:
    sections = []
    for section in _items(value, "sections"):
        fields = {column_key(key): one for key, one in section.items()} if isinstance(section, dict) else {}
        if "text" not in fields:
            raise BadRow('each of \'sections\' must look like {"name": ..., "text": ...}')
        sections.append({key: _string(fields.get(key), "sections") for key in ("name", "text")})
    return sections


def _turns(values: dict[str, Any], column: str, role: str) -> Conversation:
    """A list of messages, or a text as one message of that role."""
    if not isinstance(value := values[column], list) and column != "messages":
        return [{"role": role, "content": _string(value, column)}]
    if not (messages := _items(value, column)):
        raise BadRow(f"{column!r} holds no messages")
    return [message_of(one, f"message {number} of {column!r}") for number, one in enumerate(messages, 1)]


def _with_reply(values: dict[str, Any], column: str) -> Conversation:
    """A column of replies may repeat the prompt's turns."""
    own = _turns(values, column, "assistant")
    if own[-1]["role"] != "assistant":
        raise BadRow(f"{column!r} must end with an assistant's message, which is the one to learn from")
    turns = (_turns(values, "prompt", "user") if "prompt" in values and len(own) == 1 else []) + own
    if len(turns) == 1:
        raise BadRow(f"{column!r} is a reply to nothing. Give a prompt, or a user's message before it")
    return turns


def _exchange(values: dict[str, Any]) -> dict[str, Any]:
    """A prompt and its response. A conversation also keeps its `messages`, and a preference pair the `rejected` one."""
    column = next(name for name in ("messages", "chosen", "response", "completion", "output") if name in values)
    turns = _with_reply(values, column)
    parts: dict[str, Any] = {"prompt": joined(turns[:-1]), "response": turns[-1]["content"]}
    if column == "chosen":
        *before, rejected = _with_reply(values, "rejected")
        if before != turns[:-1]:
            raise BadRow("'chosen' and 'rejected' must differ in their last message alone")
        parts["rejected"] = rejected["content"]
    return {**parts, "messages": turns} if any(isinstance(value, list) for value in values.values()) else parts


def to_document(row: Mapping[str, Any], settings: ReadSettings) -> Document:
    values = {role: row[name] for role, name in needed_columns(row, settings).items()}
    label = " ".join(_string(values.pop("label", None), settings.label_column).split()) or None
    if "instruction" in values:
        given = (_string(values.get(column), column) for column in ("instruction", "input"))
        values["prompt"] = "\n\n".join(filter(str.strip, given))
    if isinstance(text := values.get("text"), list) and text and isinstance(text[0], dict) and "role" in text[0]:
        values = {"messages": text}
    if "text" in values:
        return Document(_string(text, settings.text_column), label)
    if "sentences" in values:
        sentences = [_string(sentence, "sentences") for sentence in _items(values["sentences"], "sentences")]
        return Document(" ".join(sentences), label, {"sentences": sentences})
    if "sections" in values:
        sections = _sections(values["sections"])
        return Document("\n\n".join(section["text"] for section in sections), label, {"sections": sections})
    if isinstance(settings, PromptSettings):
        turns = _turns(values, column := "prompt" if "prompt" in values else "messages", "user")
        conversation = {"messages": turns} if isinstance(values[column], list) else {}
        return Document(joined(turns), label, {"prompt": joined(turns), **conversation})
    parts = _exchange(values)
    return Document(f"{parts['prompt']}\n{parts['response']}", label, parts)
