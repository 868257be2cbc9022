"""OpenAI's shapes for a reply, for its streamed chunks and for an error."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from steerlet.generation.generator import Sample
from steerlet.generation.streaming import Piece
from steerlet.serving import log_probs
from steerlet.serving.log_probs import TokenLogProbs
from steerlet.serving.messages import Message


class Refusal(Exception):
    """An error that a client is to get, with its HTTP status and its body."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        message = message.encode(errors="replace").decode()  # It may quote a lone surrogate of the request's.
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclass(frozen=True)
class ScoredPiece(Piece):
    """A sample's last piece, with the log-probabilities of all its tokens."""

    tokens: list[TokenLogProbs] = field(default_factory=list)


@dataclass
class ApiReply:
    """The reply to one request, which gathers its samples piece by piece.

    Attributes:
        messages: In a chat, one for each choice.
        echoes: In a completion, the text before each choice, which is empty unless the prompt is to be echoed.
        last_pieces: Those of the choices that have ended, by index.
    """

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
        choices = self.messages if self.is_chat else self.echoes
        return len(self.last_pieces) == len(choices)

    def openings(self) -> list[dict[str, Any]]:
        """The first chunks. OpenAI's client needs to meet a chat's choices in order, whichever has text first."""
        chunks = []
        for index in range(len(self.messages)):
            chunks.append(self._chunk(Piece(index, ""), delta={"role": "assistant", "content": ""}))
        for index, echo in enumerate(self.echoes):
            if echo:
                chunks.append(self._chunk(Piece(index, ""), text=echo))
        return chunks

    def add(self, piece: Piece) -> dict[str, Any]:
        """Take a piece in, and give its chunk."""
        if piece.sample:
            self.last_pieces[piece.index] = piece
        if not self.is_chat:
            return self._chunk(piece, text=piece.text)
        delta = self.messages[piece.index].add(piece.text, is_whole=bool(piece.sample))
        return self._chunk(piece, delta=delta)

    def usage_chunk(self) -> dict[str, Any]:
        chunk = self._envelope([], is_chunk=True)
        chunk["usage"] = self._usage()
        return chunk

    def whole(self) -> dict[str, Any]:
        """The body of a reply that is not streamed."""
        choices = []
        for index, sample in sorted(self.samples.items()):
            piece = self.last_pieces[index]
            if self.is_chat:
                choices.append(self._choice(piece, message=self.messages[index].whole))
            else:
                choices.append(self._choice(piece, text=self.echoes[index] + sample.text))
        body = self._envelope(choices, is_chunk=False)
        body["usage"] = self._usage()
        return body

    def _chunk(self, piece: Piece, **content: Any) -> dict[str, Any]:
        return self._envelope([self._choice(piece, **content)], is_chunk=True)

    def _choice(self, piece: Piece, **content: Any) -> dict[str, Any]:
        """An entry of `choices`, around its `text`, `delta` or `message`."""
        scores = None
        if isinstance(piece, ScoredPiece):
            in_its_shape = log_probs.of_chat if self.is_chat else log_probs.of_completion
            scores = in_its_shape(piece.tokens)
        return {"index": piece.index, **content, "logprobs": scores, "finish_reason": self._finish_reason(piece)}

    def _finish_reason(self, piece: Piece) -> str | None:
        if not piece.sample:
            return None
        if self.is_chat and self.messages[piece.index].calls:
            return "tool_calls"
        if piece.sample.ruled_out:
            return "content_filter"
        return "stop" if piece.sample.ended else "length"

    def _envelope(self, choices: list[dict[str, Any]], is_chunk: bool) -> dict[str, Any]:
        """The fields that every chunk and body has."""
        if self.is_chat:
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if is_chunk else "chat.completion"
        else:
            prefix = "cmpl"
            kind = "text_completion"
        return {
            "id": f"{prefix}-{self.key}",
            "object": kind,
            "created": self.created,
            "model": self.model,
            "seed": self.seed,
            "choices": choices,
        }

    def _usage(self) -> dict[str, int]:
        written = sum(len(sample.token_ids) for sample in self.samples.values())
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": written,
            "total_tokens": self.prompt_tokens + written,
        }
