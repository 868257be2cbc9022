"""The forms that a row may take, and how each becomes a document."""

from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any

from steerlet import spacing
from steerlet.data.documents import BadEncoding, BadRow, Document
from steerlet.data.lines import is_undecoded
from steerlet.data.messages import Conversation, joined, message_of, parsed
from steerlet.data.settings import LogSettings, PromptSettings, ReadSettings

# The first form whose columns are all there is taken. One that ends in ? may be missing.
_FORMS = (
    *("text", "sections", "sentences", "prompt response"),
    *("conversations chosen rejected", "instruction input? chosen rejected", "prompt? chosen rejected"),
    *("messages", "prompt completion", "instruction input? output", "conversations", "conversation"),
)
_PROMPT_FORMS = (
    *("prompt", "text", "messages", "sections", "sentences", "instruction input?", "conversations", "conversation"),
)
_DOCUMENT_FORMS = ("text", "sections", "sentences")
# Any other form is an exchange, which may have these too.
_AROUND_AN_EXCHANGE = "system? history? tools? chat_template_kwargs?"
_CONVERSATIONS = ("messages", "conversations", "conversation")


def column_key(name: object) -> str:
    return str(name).lstrip("\ufeff").strip().casefold()


def _find(wanted: str, names: list[str]) -> str | None:
    """Case and outer spaces don't matter, but an exact name wins."""
    matches = [name for name in names if name == wanted] or [n for n in names if column_key(n) == column_key(wanted)]
    if len(matches) > 1:
        raise BadRow(f"{len(matches)} columns are named {wanted!r}. Rename all but one")
    return matches[0] if matches else _find(wanted.rpartition(".")[0], names) if "." in wanted else None


def _field(row: Mapping[str, Any], column: str, wanted: str, is_needed: bool) -> Any:
    """What a dotted name reaches within its column. A number is a place in a list."""
    value, path = row[column], wanted.split(".")[column.count(".") + 1 :]
    for step in path:
        fields = dict(zip(map(str, count()), value, strict=False)) if isinstance(value, list) else value
        if isinstance(fields, Mapping) and (name := _find(step, list(fields))) is not None:
            value = fields[name]
        elif value is None or not is_needed:
            return None
        else:
            known = (
                f"it has {', '.join(map(repr, list(fields)[:20]))}" if isinstance(fields, Mapping) else "it has none"
            )
            raise BadRow(f"there is no field {step!r} of {wanted!r}; {known}")
    return value


def needed_columns(names: Iterable[str], settings: ReadSettings) -> dict[str, str]:
    """Role → column, for the form that `names` make."""
    names, own = list(names), {"text": settings.text_column, "label": settings.label_column}
    forms = _PROMPT_FORMS if isinstance(settings, PromptSettings) else _FORMS
    for form in forms if settings.text_column == "text" else ["text"]:
        found = {role: _find(own.get(role, role.rstrip("?")), names) for role in form.split()}
        if all(name is not None or role.endswith("?") for role, name in found.items()):
            around = () if form in _DOCUMENT_FORMS else _AROUND_AN_EXCHANGE.split()
            found.update({role: _find(role.rstrip("?"), names) for role in around})
            if isinstance(settings, PromptSettings | LogSettings):
                found["rules"] = _find("rules", names) or _find("rule", names)
            found["label"] = _find(settings.label_column, names)
            return {role.rstrip("?"): name for role, name in found.items() if name is not None}
    shown = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
    role = "label" if settings.text_column == settings.label_column else "text"
    raise BadRow(
        f"there is no column {settings.text_column!r}; the columns are {shown}. Name one with --data.{role}_column"
    )


def _string(value: object, column: str) -> str:
    if value is None:
        return ""
    if isinstance(value, dict | list | bytes):
        raise BadRow(f"{column!r} holds a {type(value).__name__} where text belongs")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if is_undecoded(text):
        raise BadEncoding(f"{column!r} holds bytes or escapes that are not valid text. Save this file as UTF-8")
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
    """A list of messages, one message, or a text as one message of that role."""
    value = [values[column]] if isinstance(values[column], dict) else values[column]
    if not isinstance(value, list) and column != "messages":
        return [{"role": role, "content": _string(value, column)}]
    if not (messages := _items(value, column)):
        raise BadRow(f"{column!r} holds no messages")
    return [message_of(one, f"message {number} of {column!r}") for number, one in enumerate(messages, 1)]


def _earlier_turns(values: dict[str, Any]) -> Conversation:
    """Alpaca's `system`, and its `history` of requests with their replies."""
    system = _string(values.get("system"), "system")
    turns = [{"role": "system", "content": system}] if system.strip() else []
    for pair in _items(parsed(values.get("history") or None, "'history'"), "history"):
        if isinstance(pair, list) and len(pair) == 2:
            turns += [
                {"role": x, "content": _string(y, "history")} for x, y in zip(("user", "assistant"), pair, strict=True)
            ]
        else:
            turns.append(message_of(pair, "each of 'history' that is no request with its reply"))
    return turns


def _with_reply(values: dict[str, Any], column: str) -> Conversation:
    """A column of replies may repeat the prompt's turns."""
    own = _turns(values, column, "assistant")
    if own[-1]["role"] != "assistant":
        raise BadRow(f"{column!r} must end with an assistant's message, which is the one to learn from")
    is_whole = "prompt" not in values or any(turn["role"] == "user" for turn in own)
    turns = own if is_whole else _turns(values, "prompt", "user") + own
    if len(turns) == 1:
        raise BadRow(f"{column!r} is a reply to nothing. Give a prompt, or a user's message before it")
    return turns


def _as_chat(values: dict[str, Any], turns: Conversation) -> dict[str, Any]:
    """The parts that a row has as a conversation. A plain prompt and response has none."""
    variables = parsed(values.get("chat_template_kwargs") or {}, "'chat_template_kwargs'")
    if not isinstance(variables, dict):
        raise BadRow("'chat_template_kwargs' must hold an object")
    variables = {**variables, "tools": _items(parsed(values.get("tools") or None, "'tools'"), "tools") or None}
    variables = {name: value for name, value in variables.items() if value is not None}
    if not (values.keys() & {"system", "history", "tools"} or any(isinstance(x, list | dict) for x in values.values())):
        return {}
    earlier = [turn for turn in _earlier_turns(values) if turn != turns[0]]
    return {"messages": earlier + turns, **({"chat_template_kwargs": variables} if variables else {})}


def _exchange(values: dict[str, Any]) -> dict[str, Any]:
    """A prompt and its response. A conversation also keeps its `messages`, and a preference pair the `rejected` one."""
    column = next(name for name in ("messages", "chosen", "response", "completion", "output") if name in values)
    turns = _with_reply(values, column)
    chat = _as_chat(values, turns)
    parts: dict[str, Any] = {"prompt": joined(chat.get("messages", turns)[:-1]), "response": turns[-1]["content"]}
    if column == "chosen":
        *before, rejected = _with_reply(values, "rejected")
        if before != turns[:-1]:
            raise BadRow("'chosen' and 'rejected' must differ in their last message alone")
        parts["rejected"] = rejected if "tool_calls" in rejected else rejected["content"]
    return {**parts, **chat}


def _text_and_parts(values: dict[str, Any], settings: ReadSettings) -> tuple[str, dict[str, Any] | None]:
    if "instruction" in values:
        given = (_string(values.get(column), column) for column in ("instruction", "input"))
        values["prompt"] = "\n\n".join(filter(str.strip, given))
    if isinstance(text := values.get("text"), list) and text and isinstance(text[0], dict):
        values = {"messages": text} if {"role", "from"} & set(map(column_key, text[0])) else values
    if column := next((name for name in _CONVERSATIONS if name in values), None):
        values["prompt" if "chosen" in values else "messages"] = values.pop(column)
    if "text" in values:
        return _string(text, settings.text_column), None
    if "sentences" in values:
        sentences = [_string(sentence, "sentences") for sentence in _items(values["sentences"], "sentences")]
        return spacing.joined(sentences), {"sentences": sentences}
    if "sections" in values:
        sections = _sections(values["sections"])
        return "\n\n".join(section["text"] for section in sections), {"sections": sections}
    if isinstance(settings, PromptSettings):
        turns = _turns(values, "prompt" if "prompt" in values else "messages", "user")
        text = joined((chat := _as_chat(values, turns)).get("messages", turns))
        return text, {"prompt": text, **chat}
    if isinstance(settings, LogSettings) and "messages" in values:
        turns = _turns(values, "messages", "user")
        return joined(turns), _as_chat(values, turns)
    parts = _exchange(values)
    return f"{parts['prompt']}\n{parts['response']}", parts


def to_document(row: Mapping[str, Any], settings: ReadSettings) -> Document:
    own = {"text": settings.text_column, "label": settings.label_column}
    values = {x: _field(row, name, own.get(x, x), x == "text") for x, name in needed_columns(row, settings).items()}
    spelling = _string(values.pop("label", None), settings.label_column)
    rules = values.pop("rules", None)
    text, parts = _text_and_parts(values, settings)
    return Document(text, " ".join(spelling.split()) or None, parts, spelling, rules=rules)
