"""OpenAI's shapes for a reply, for its streamed chunks and for an error."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from steerlet.generation.generator import Sample
from steerlet.generation.streaming import Piece
from steerlet.serving import log_probs
from steerlet.serving.log_probs import Scored
from steerlet.serving.messages import Message


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        message = message.encode(errors="replace").decode()
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclass(frozen=True)
class ScoredPiece(Piece):
    """A sample's last piece, with the log-probabilities of all its tokens."""

    tokens: list[Scored] = field(default_factory=list)


@dataclass
class Reply:
    """It gathers the samples of one request. A chat has `messages`, and a completion `echoes`: one for each choice."""

    model: str
    seed: int
    prompt_tokens: int
    messages: list[Message]
    echoes: list[str]
    last_pieces: dict[int, Piece] = field(default_factory=dict)
    key: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def is_chat(self) -> bool:
        return bool(self.messages)

    @property
    def samples(self) -> dict[int, Sample]:
        return {index: piece.sample for index, piece in self.last_pieces.items() if piece.sample}

    @property
    def is_whole(self) -> bool:
        return len(self.last_pieces) == len(self.messages or self.echoes)

    def _choice(self, piece: Piece, **text: Any) -> dict[str, Any]:
        reason = found = None
        if sample := piece.sample:
            reason = "content_filter" if sample.ruled_out else "stop" if sample.ended else "length"
            reason = "tool_calls" if self.is_chat and self.messages[piece.index].calls else reason
        if isinstance(piece, ScoredPiece):
            found = (log_probs.of_chat if self.is_chat else log_probs.of_completion)(piece.tokens)
        return {"index": piece.index, **text, "logprobs": found, "finish_reason": reason}

    def _around(self, choices: list[dict[str, Any]], is_chunk: bool) -> dict[str, Any]:
        kind = f"chat.completion{'.chunk' * is_chunk}" if self.is_chat else "text_completion"
        head = {"id": f"{'chat' * self.is_chat}cmpl-{self.key}", "object": kind, "created": self.created}
        return {**head, "model": self.model, "seed": self.seed, "choices": choices}

    def _usage(self) -> dict[str, int]:
        written = sum(len(sample.token_ids) for sample in self.samples.values())
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": written}
        return {**counts, "total_tokens": self.prompt_tokens + written}

    def openings(self) -> list[dict[str, Any]]:
        """The first chunks. OpenAI's client needs to meet a chat's choices in order, whichever has text first."""
        delta = {"role": "assistant", "content": ""}
        choices = [self._choice(Piece(index, ""), delta=delta) for index in range(len(self.messages))]
        choices += [self._choice(Piece(index, ""), text=text) for index, text in enumerate(self.echoes) if text]
        return [self._around([choice], True) for choice in choices]

    def add(self, piece: Piece) -> dict[str, Any]:
        """Give its chunk."""
        self.last_pieces.update({piece.index: piece} if piece.sample else {})
        if not self.is_chat:
            return self._around([self._choice(piece, text=piece.text)], True)
        delta = self.messages[piece.index].add(piece.text, bool(piece.sample))
        return self._around([self._choice(piece, delta=delta)], True)

    def usage_chunk(self) -> dict[str, Any]:
        return {**self._around([], True), "usage": self._usage()}

    def whole(self) -> dict[str, Any]:
        choices = []
        for index, sample in sorted(self.samples.items()):
            text = (
                {"message": self.messages[index].whole} if self.is_chat else {"text": self.echoes[index] + sample.text}
            )
            choices.append(self._choice(self.last_pieces[index], **text))
        return {**self._around(choices, False), "usage": self._usage()}
