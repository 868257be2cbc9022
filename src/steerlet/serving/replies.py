"""OpenAI's shapes for a reply, for its streamed chunks and for an error."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from steerlet.generation.generator import Sample
from steerlet.generation.streaming import Piece


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        message = message.encode(errors="replace").decode()
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _finish_reason(sample: Sample) -> str:
    return "content_filter" if "ruled_out" in vars(sample) else "stop" if sample.ended else "length"


@dataclass
class Reply:
    """It gathers the samples of one request."""

    model: str
    is_chat: bool
    seed: int
    prompt_tokens: int
    choices: int
    samples: dict[int, Sample] = field(default_factory=dict)
    key: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def is_whole(self) -> bool:
        return len(self.samples) == self.choices

    def _around(self, choices: list[dict[str, Any]], is_chunk: bool) -> dict[str, Any]:
        kind = f"chat.completion{'.chunk' * is_chunk}" if self.is_chat else "text_completion"
        head = {"id": f"{'chat' * self.is_chat}cmpl-{self.key}", "object": kind, "created": self.created}
        return {**head, "model": self.model, "seed": self.seed, "choices": choices}

    def _usage(self) -> dict[str, int]:
        written = sum(len(sample.token_ids) for sample in self.samples.values())
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": written}
        return {**counts, "total_tokens": self.prompt_tokens + written}

    def openings(self) -> list[dict[str, Any]]:
        """A chat's first chunks. OpenAI's client needs to meet the choices in order, whichever has text first."""
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._around([{"index": index, **choice}], True) for index in range(self.choices * self.is_chat)]

    def add(self, piece: Piece) -> dict[str, Any]:
        """Give its chunk."""
        self.samples.update({piece.index: piece.sample} if piece.sample else {})
        text = {"delta": {"content": piece.text}} if self.is_chat else {"text": piece.text}
        reason = _finish_reason(piece.sample) if piece.sample else None
        return self._around([{"index": piece.index, **text, "logprobs": None, "finish_reason": reason}], True)

    def usage_chunk(self) -> dict[str, Any]:
        return {**self._around([], True), "usage": self._usage()}

    def whole(self) -> dict[str, Any]:
        choices = []
        for index, sample in sorted(self.samples.items()):
            message = {"role": "assistant", "content": sample.text, "refusal": None}
            text = {"message": message} if self.is_chat else {"text": sample.text}
            choices.append({"index": index, **text, "logprobs": None, "finish_reason": _finish_reason(sample)})
        return {**self._around(choices, False), "usage": self._usage()}
