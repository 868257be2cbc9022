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


def _call(text: str, tools: dict[str, Any]) -> dict[str, Any]:
    if function := _FUNCTION.search(text):
        name, arguments = function[1], dict(_PARAMETERS.findall(text))
        kinds = tools[name].get("parameters", {}).get("properties", {})
        for key in (key for key in arguments if kinds.get(key, {}).get("type", "string") != "string"):
            with suppress(ValueError):
                arguments[key] = json.loads(arguments[key])
    else:
        name, arguments = (given := json.loads(text))["name"], given.get("arguments", {})
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    function_called = {"name": tools[name]["name"], "arguments": written}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function_called}


@dataclass
class Message:
    """It grows piece by piece. `is_thinking` says that the prompt has opened the thoughts."""

    tokens: Tokens
    is_thinking: bool
    tools: list[dict[str, Any]]
    most_calls: int | None = None
    text: str = ""
    thoughts: str = ""
    content: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)

    def _thoughts_and_answer(self, is_whole: bool) -> tuple[str, str]:
        if not (marks := self.tokens.thought_marks):
            return "", self.text
        text = self.text.lstrip()
        if not is_whole and marks.opening.startswith(text):
            return "", ""
        if not (self.is_thinking or text.startswith(marks.opening)):
            return "", self.text
        thoughts, closing, answer = text.removeprefix(marks.opening).partition(marks.closing)
        thoughts = thoughts if closing or is_whole else settled(thoughts, [marks.closing])
        return self.tokens.special_pattern.sub("", thoughts).strip(), answer.lstrip()

    def _without_calls(self, answer: str, is_whole: bool) -> str:
        """A call that is cut, malformed or of no tool leaves the whole answer as text."""
        if not is_whole:
            return settled(answer, [_CALL]).rstrip()
        tools = {tool["function"]["name"]: tool["function"] for tool in self.tools}
        with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            if _CALL not in (rest := _CALLS.sub("", answer)):
                self.calls = [_call(text, tools) for text in _CALLS.findall(answer)][: self.most_calls]
                return rest.rstrip() if self.calls else answer
        return answer

    def add(self, text: str, is_whole: bool) -> dict[str, Any]:
        """Give its delta."""
        self.text += text
        thoughts, content = self._thoughts_and_answer(is_whole)
        content = self._without_calls(content, is_whole) if self.tools else content
        delta: dict[str, Any] = {"content": content[len(self.content) :]}
        delta.update(dict.fromkeys(_THOUGHTS, thoughts[len(self.thoughts) :]) if thoughts != self.thoughts else {})
        delta.update({"tool_calls": [{"index": n, **x} for n, x in enumerate(self.calls)]} if self.calls else {})
        self.thoughts, self.content = thoughts, content
        return delta

    @property
    def whole(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": self.content, "refusal": None}
        message.update(dict.fromkeys(_THOUGHTS, self.thoughts) if self.thoughts else {})
        return {**message, **({"content": self.content or None, "tool_calls": self.calls} if self.calls else {})}
