"""A chat model's text as OpenAI's message: its thoughts, its answer, and its calls of tools."""

import json
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from steerlet.generation.stopping import settled
from steerlet.tokenization.tokens import Tokens

# As Qwen, SmolLM3, Granite and Hermes write calls. The marks hold JSON, or else Qwen's tags.
_CALL = "<tool_call>"
_CALLS = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_FUNCTION = re.compile(r"<function=([^>]+)>")
_PARAMETERS = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
# vLLM's name for thoughts, and that of DeepSeek, SGLang and llama.cpp
_THOUGHTS = ("reasoning", "reasoning_content")


def _tagged_arguments(text: str, function: dict[str, Any]) -> dict[str, Any]:
    """The arguments in Qwen's tags. Each is text, unless the function's schema gives it another type."""
    schemas = function.get("parameters", {}).get("properties", {})
    arguments = dict(_PARAMETERS.findall(text))
    for name, value in arguments.items():
        if schemas.get(name, {}).get("type", "string") != "string":
            with suppress(ValueError):
                arguments[name] = json.loads(value)
    return arguments


def _call(text: str, functions: dict[str, Any]) -> dict[str, Any]:
    """What stood between a call's marks, in OpenAI's form. It raises if that is no call of one of the functions."""
    tag = _FUNCTION.search(text)
    if tag:
        function = functions[tag[1]]
        arguments = _tagged_arguments(text, function)
    else:
        call = json.loads(text)
        function = functions[call["name"]]
        arguments = call.get("arguments", {})
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    function_called = {"name": function["name"], "arguments": written}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function_called}


@dataclass
class Message:
    """The assistant's message, which grows piece by piece.

    Attributes:
        is_thinking: Whether the prompt has opened the thoughts.
        text: All that the model has written.
        thoughts, content: As much of each as has been given out.
    """

    tokens: Tokens
    is_thinking: bool
    tools: list[dict[str, Any]]
    most_calls: int | None = None
    text: str = ""
    thoughts: str = ""
    content: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)

    def _thoughts_and_answer(self, is_whole: bool) -> tuple[str, str]:
        """The text in its two parts. Until it `is_whole`, what may be the start of a mark is held back."""
        marks = self.tokens.thought_marks
        if not marks:
            return "", self.text
        text = self.text.lstrip()
        if not is_whole and marks.opening.startswith(text):
            return "", ""
        if not (self.is_thinking or text.startswith(marks.opening)):
            return "", self.text
        thoughts, closing, answer = text.removeprefix(marks.opening).partition(marks.closing)
        if not (closing or is_whole):
            thoughts = settled(thoughts, [marks.closing])
        return self.tokens.special_pattern.sub("", thoughts).strip(), answer.lstrip()

    def _take_calls(self, answer: str) -> str:
        """Move a whole answer's calls to `calls`, and give the rest.

        A call that is cut, malformed or of no tool leaves the whole answer as text.
        """
        rest = _CALLS.sub("", answer)
        if _CALL in rest:
            return answer
        functions = {tool["function"]["name"]: tool["function"] for tool in self.tools}
        try:
            calls = [_call(text, functions) for text in _CALLS.findall(answer)]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return answer
        self.calls = calls[: self.most_calls]
        return rest.rstrip() if self.calls else answer

    def add(self, text: str, is_whole: bool) -> dict[str, Any]:
        """Append text, and give OpenAI's delta: what is new in each field."""
        self.text += text
        thoughts, content = self._thoughts_and_answer(is_whole)
        if self.tools and is_whole:
            content = self._take_calls(content)
        elif self.tools:
            content = settled(content, [_CALL]).rstrip()

        delta: dict[str, Any] = {"content": content[len(self.content) :]}
        if thoughts != self.thoughts:
            for name in _THOUGHTS:
                delta[name] = thoughts[len(self.thoughts) :]
        if self.calls:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(self.calls)]
        self.thoughts = thoughts
        self.content = content
        return delta

    @property
    def whole(self) -> dict[str, Any]:
        """The message of a reply that is not streamed."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content, "refusal": None}
        if self.thoughts:
            for name in _THOUGHTS:
                message[name] = self.thoughts
        if self.calls:
            message["tool_calls"] = self.calls
            if not self.content:
                message["content"] = None
        return message
