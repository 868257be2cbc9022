"""Conversations, as lists of messages with a role and a content."""

from collections.abc import Mapping, Sequence
from typing import Any

from steerlet.data.documents import BadRow
from steerlet.errors import UserError

Conversation = list[dict[str, str]]
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def is_text(value: Any) -> bool:
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


def _text_of(content: Any) -> Any:
    """OpenAI's clients may send a list of parts."""
    if isinstance(content, list) and all(isinstance(part, Mapping) and is_text(part.get("text")) for part in content):
        return "\n".join(part["text"] for part in content)
    return content


def message_of(given: Any, what: str) -> dict[str, str]:
    if not isinstance(given, Mapping) or str(given.get("role")) not in _ROLES:
        raise BadRow(f"{what} needs a role of system, user or assistant, and a content")
    if not is_text(content := _text_of(given.get("content"))):
        raise BadRow(f"the content of {what} must be text that UTF-8 can hold")
    return {"role": _ROLES[given["role"]], "content": content}


def joined(turns: Conversation) -> str:
    """For an LM with no chat template."""
    return "\n".join(turn["content"] for turn in turns)


def checked_conversation(messages: Sequence[Any], what: str) -> Conversation:
    """One that the LM can reply to."""
    try:
        found = [message_of(one, f"message {number} of {what}") for number, one in enumerate(messages, 1)]
    except BadRow as problem:
        raise UserError(f"{problem}.") from None
    if not found or found[-1]["role"] != "user":
        raise UserError(f"{what} must end with a user's message, for the LM to reply to.")
    return found
