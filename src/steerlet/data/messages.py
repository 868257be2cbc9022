"""Conversations, as lists of messages with a role and a content. A message keeps its other fields for the template."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from steerlet.data.documents import BadRow
from steerlet.errors import UserError

Conversation = list[dict[str, Any]]

# Each role by its names at OpenAI, in ShareGPT and in a few model families
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
# What opens a turn in a transcript, as Anthropic's HH-RLHF writes one: the text's start or a blank line, and a speaker
_SPEAKER = re.compile(r"(?:\A\s*|\n\r?\n)(Human|Assistant):")


@dataclass(frozen=True)
class Chat:
    """A conversation, with the variables that its template gets, such as `tools`."""

    turns: Conversation
    variables: Mapping[str, Any] = field(default_factory=dict)

    @property
    def request(self) -> str:
        """The user's last turn, or an empty text if there is none."""
        for turn in reversed(self.turns):
            if turn["role"] == "user":
                return turn["content"]
        return ""


def is_text(value: Any) -> bool:
    """Whether a value is a string that UTF-8 can hold, as one with a lone surrogate is not."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


def parsed(value: Any, what: str) -> Any:
    """The value, parsed as JSON if it is a string. A call's arguments and a row's tools are often kept as strings."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise BadRow(f"{what} must be JSON") from None


def _tool_call(call: Any, what: str) -> dict[str, Any]:
    """A call of a tool in OpenAI's form, but with its arguments as a mapping, which templates want."""
    function = None
    if isinstance(call, Mapping):
        function = call.get("function") or call
    if not isinstance(function, Mapping):
        raise BadRow(f"each call of {what} needs a name and arguments")
    arguments = parsed(function.get("arguments") or {}, f"the arguments of {what}")

    tool_call: dict[str, Any] = {"type": "function"}
    if function is not call:
        tool_call = {name: value for name, value in call.items() if value is not None}
    tool_call["function"] = {**function, "arguments": arguments}
    return tool_call


def _filled_fields(message: Any) -> dict[str, Any]:
    """A message's fields that hold something, under OpenAI's keys."""
    fields = {}
    if isinstance(message, Mapping):
        for key, value in message.items():
            if value is not None:
                name = str(key).casefold()
                fields[_SHAREGPT_KEYS.get(name, name)] = value
    return fields


def _content_as_text(content: Any, role: str) -> Any:
    """A content as a text, where it has one: OpenAI's clients may send a list of parts, and a tool may return JSON."""
    if isinstance(content, list) and all(isinstance(part, Mapping) and is_text(part.get("text")) for part in content):
        return "\n".join(part["text"] for part in content)
    if role == "tool" and isinstance(content, dict | list):
        return json.dumps(content, ensure_ascii=False)
    return content


def message_of(written: Any, what: str) -> dict[str, Any]:
    """A message in the form that chat templates take, however it was written. `what` names it in errors."""
    message = _filled_fields(written)
    speaker = str(message.get("role")).strip().casefold()
    if speaker not in _ROLES:
        raise BadRow(f"{what} needs a role of system, user, assistant or tool, and a content")
    role = _ROLES[speaker]

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if speaker == "function_call":  # ShareGPT writes the call as the content.
        calls = message.pop("content", None)
    calls = parsed(calls, f"the calls of {what}")
    if calls:
        if not isinstance(calls, list):
            calls = [calls]
        message["tool_calls"] = [_tool_call(call, what) for call in calls]

    content = _content_as_text(message.get("content", "" if calls else None), role)
    if not (is_text(content) and is_text(json.dumps(message, ensure_ascii=False, default=str))):
        raise BadRow(f"the content of {what} must be text that UTF-8 can hold")
    if message.get("weight", 1) not in (0, 1):
        raise BadRow(f"the weight of {what} must be 0 or 1")
    return {**message, "role": role, "content": content}


def transcript_turns(text: str) -> Conversation:
    """The turns of a text that is a transcript, as in "Human: Hello.\\n\\nAssistant: Hi." Any other text has none."""
    before, *pieces = _SPEAKER.split(text)
    speakers = pieces[0::2]
    contents = pieces[1::2]
    if before or speakers[:1] != ["Human"]:
        return []
    turns = []
    for speaker, content in zip(speakers, contents, strict=True):
        turns.append({"role": _ROLES[speaker.casefold()], "content": content.strip()})
    return turns


def joined(turns: Conversation) -> str:
    """A conversation as one text, for an LM with no chat template."""
    return "\n".join(turn["content"] for turn in turns)


def awaits_reply(turns: Conversation) -> bool:
    return bool(turns) and turns[-1]["role"] in ("user", "tool")


def checked_conversation(messages: Sequence[Any], what: str, may_continue: bool = False) -> Conversation:
    """The caller's messages as a conversation that the LM can reply to, or a UserError that calls them `what`.

    With `may_continue`, it may also end with the start of the assistant's reply.
    """
    try:
        turns = [message_of(message, f"message {number} of {what}") for number, message in enumerate(messages, 1)]
    except BadRow as problem:
        raise UserError(f"{problem}.") from None
    if may_continue and len(turns) > 1 and turns[-1]["role"] == "assistant":
        if turns[-1].get("tool_calls"):
            raise UserError(f"{what} ends with a call of a tool, which cannot be continued. Add the tool's result.")
        return turns
    if not awaits_reply(turns):
        raise UserError(f"{what} must end with a user's message or a tool's, for the LM to reply to.")
    return turns
