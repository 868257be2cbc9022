"""Conversations, as lists of messages with a role and a content. A message keeps its other fields for the template."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from steerlet.data.documents import BadRow
from steerlet.errors import UserError

Conversation = list[dict[str, Any]]

# By the names of OpenAI, ShareGPT and a few model families
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_KEYS = {"from": "role", "value": "content"}


@dataclass(frozen=True)
class Chat:
    """A conversation, with the variables that its template gets, such as `tools`."""

    turns: Conversation
    variables: Mapping[str, Any] = field(default_factory=dict)

    @property
    def request(self) -> str:
        """The user's last turn."""
        return next((turn["content"] for turn in reversed(self.turns) if turn["role"] == "user"), "")


def is_text(value: Any) -> bool:
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


def _text_of(content: Any) -> Any:
    """OpenAI's clients may send a list of parts."""
    if isinstance(content, list) and all(isinstance(part, Mapping) and is_text(part.get("text")) for part in content):
        return "\n".join(part["text"] for part in content)
    return content


def parsed(value: Any, what: str) -> Any:
    """JSON that is kept in a string, as a call's arguments and a row's tools often are. Templates want the values."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRow(f"{what} must be JSON") from None


def _call(given: Any, what: str) -> dict[str, Any]:
    """In OpenAI's form, with its arguments as a mapping."""
    if not isinstance(given, Mapping) or not isinstance(function := given.get("function") or given, Mapping):
        raise BadRow(f"each call of {what} needs a name and arguments")
    arguments = parsed(function.get("arguments") or {}, f"the arguments of {what}")
    around = (
        {name: one for name, one in given.items() if one is not None} if function is not given else {"type": "function"}
    )
    return {**around, "function": {**function, "arguments": arguments}}


def message_of(given: Any, what: str) -> dict[str, Any]:
    fields = given.items() if isinstance(given, Mapping) else ()
    message = {_KEYS.get(str(key).casefold(), str(key).casefold()): one for key, one in fields if one is not None}
    if (role := str(message.get("role")).strip().casefold()) not in _ROLES:
        raise BadRow(f"{what} needs a role of system, user, assistant or tool, and a content")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if calls := parsed(message.pop("content", None) if role == "function_call" else calls, f"the calls of {what}"):
        message["tool_calls"] = [_call(one, what) for one in (calls if isinstance(calls, list) else [calls])]
    content = _text_of(message.get("content", "" if calls else None))
    content = (
        json.dumps(content, ensure_ascii=False)
        if _ROLES[role] == "tool" and isinstance(content, dict | list)
        else content
    )
    if not (is_text(content) and is_text(json.dumps(message, ensure_ascii=False, default=str))):
        raise BadRow(f"the content of {what} must be text that UTF-8 can hold")
    if message.get("weight", 1) not in (0, 1):
        raise BadRow(f"the weight of {what} must be 0 or 1")
    return {**message, "role": _ROLES[role], "content": content}


def joined(turns: Conversation) -> str:
    """For an LM with no chat template."""
    return "\n".join(turn["content"] for turn in turns)


def awaits_reply(turns: Conversation) -> bool:
    return bool(turns) and turns[-1]["role"] in ("user", "tool")


def checked_conversation(messages: Sequence[Any], what: str) -> Conversation:
    """One that the LM can reply to."""
    try:
        found = [message_of(one, f"message {number} of {what}") for number, one in enumerate(messages, 1)]
    except BadRow as problem:
        raise UserError(f"{problem}.") from None
    if not awaits_reply(found):
        raise UserError(f"{what} must end with a user's message or a tool's, for the LM to reply to.")
    return found
