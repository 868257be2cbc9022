"""Conversations, as lists of messages with a role and a content."""

from collections.abc import Mapping, Sequence
from typing import Any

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


def checked_conversation(messages: Sequence[Any], what: str) -> Conversation:
    """One that the LM can reply to."""
    found = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or str(message.get("role")) not in _ROLES:
            raise UserError(f"message {number} of {what} needs a role of system, user or assistant, and a content.")
        if not is_text(content := _text_of(message.get("content"))):
            raise UserError(f"the content of message {number} of {what} must be text that UTF-8 can hold.")
        found.append({"role": _ROLES[message["role"]], "content": content})
    if not found or found[-1]["role"] != "user":
        raise UserError(f"{what} must end with a user's message, for the LM to reply to.")
    return found
