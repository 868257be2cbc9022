"""Requests to the one address that the user gave: no proxy, no redirect, and no key but that which is meant for it."""

import math
import os
import ssl
import time
from dataclasses import dataclass
from http import HTTPStatus
from threading import Event
from typing import Any, NamedTuple

from steerlet.console import Once
from steerlet.errors import DataError, UserError, first_line
from steerlet.keys import Key, integer
from steerlet.models.settings import SERVER_KEY, MinP, Sampling, checked_address
from steerlet.tokenization.tokens import Ids

#: A request is tried again after these statuses, as after any of 500 or above.
_RETRIED = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)
#: The pause between two tries doubles from the first to the longest, in seconds.
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 8.0
_ALLOWED_HEADERS = {"host", "accept", "content-type", "content-length", "user-agent"}

#: Servers bring defaults of their own, so all that could change the distribution is named.
_PLAIN = {"n": 1, "presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1, "return_token_ids": True}
_OF_LLAMA_CPP = {
    "repeat_penalty": 1,
    "mirostat": 0,
    "dynatemp_range": 0,
    "return_tokens": True,
    "samplers": ["top_k", "temperature", "top_p", "min_p"],
    "ignore_eos": False,
}
#: llama.cpp answers so where a sample's bytes are not UTF-8 (llama.cpp#27543), and would again for the same seed.
_NOT_UTF8 = ("Failed to parse input", "does not match the expected")
_MOST_REDRAWS = 16

#: What reading a reply raises, where its JSON has another shape than it should
_MALFORMED = (KeyError, IndexError, TypeError, AttributeError)
_ROUNDING = 1e-3  # A certain token's log-probability may come out just above 0.


class _NotUtf8(Exception):
    """The server failed on a sample whose bytes are not UTF-8."""


class ServerError(DataError):
    """A server failed, or is not what it should be. As at a broken row, a run saves its last step before it stops."""

    #: Of the HTTP reply, where that was the fault
    status: int | None = None


@dataclass(frozen=True)
class Completion:
    """A server's sample. It has `log_probs` where they were asked for and the server gave one for each token."""

    ids: Ids
    text: str
    prompt_tokens: int
    log_probs: list[float] | None


class ServerMessage(NamedTuple):
    """A server's next message in a chat. It has `ended` unless it was cut at the most tokens."""

    text: str
    ended: bool


class _Signature(NamedTuple):
    """What a reply says of the model behind it. If that changes, the server may have been replaced."""

    model: str | None
    system_fingerprint: str | None


def _as_openai(reply: dict[str, Any]) -> dict[str, Any]:
    """A reply from llama.cpp's own route, in the shape of OpenAI's."""
    log_probs = [token["logprob"] for token in reply.get("completion_probabilities", ())]
    choice = {
        "index": reply["index"],
        "text": reply["content"],
        "token_ids": reply["tokens"],
        "finish_reason": "stop" if reply["stop_type"] == "eos" else "length",
        "logprobs": {"token_logprobs": log_probs},
    }
    usage = {"prompt_tokens": reply["tokens_evaluated"], "completion_tokens": reply["tokens_predicted"]}
    return {"model": reply["model"], "choices": [choice], "usage": usage}


def _is_log_prob(value: Any) -> bool:
    return type(value) in (int, float) and -math.inf < value <= _ROUNDING


def _seed(key: Key, redraw: int) -> int:
    """A request's seed, which fits a signed integer of 32 bits."""
    return integer(*key, redraw) % 2**31


class Client:
    """A client of one server, which checks every reply, and tries a failing server again for `patience` seconds.

    Attributes:
        model: The server's name for the model that is asked, which `choose_model` sets.
        is_suspect: Whether the server may have been replaced since it was last checked.
    """

    def __init__(self, url: str, patience: float) -> None:
        try:
            import openai
        except ImportError:
            raise UserError("sampling from a server needs openai. Install it with: pip install openai") from None
        self.url = checked_address(url)
        self.patience = patience
        self.key = os.environ.get(SERVER_KEY, "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise UserError(f"{SERVER_KEY} must be one line of ASCII.")
        self.closed = Event()
        self.tell = Once()

        self.model = ""
        self.signature: _Signature | None = None
        self.is_suspect = True
        self.is_llama_cpp = False
        self.vocabulary_size = 0

        self.request_errors = (openai.APIConnectionError, openai.APIStatusError)
        self.api = openai.OpenAI(
            base_url=self.url,
            api_key=self.key or "none",  # The library wants one. `_set_headers` decides what is sent.
            max_retries=0,
            timeout=patience,
            http_client=openai.DefaultHttpxClient(
                trust_env=False,
                follow_redirects=False,
                verify=ssl.create_default_context(),
                event_hooks={"request": [self._set_headers]},
            ),
        )

    def _set_headers(self, request: Any) -> None:
        """Send no credentials but our key. The library adds those that the environment holds for OpenAI's service."""
        for name in set(request.headers) - _ALLOWED_HEADERS:
            del request.headers[name]
        if self.key:
            request.headers["authorization"] = f"Bearer {self.key}"

    def error(self, problem: str) -> ServerError:
        """The error "the server at URL `problem`". A server may echo the key, so that is blanked out."""
        if self.key:
            problem = problem.replace(self.key, "...")
        return ServerError(f"the server at {self.url} {problem}")

    def _raise_unless_passing(self, status: int, cause: str) -> None:
        """Raise for a failure that the same request would only meet again."""
        if status == HTTPStatus.INTERNAL_SERVER_ERROR and any(text in cause for text in _NOT_UTF8):
            raise _NotUtf8 from None
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _RETRIED:
            return
        problem = f"refused a request: {cause:.200}"
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            problem += f" Set {SERVER_KEY}."
        refusal = self.error(problem)
        refusal.status = status
        raise refusal from None

    def _ask(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """The JSON reply to a POST of `body`, or else to a GET. A failure that may pass is tried again."""
        deadline = None
        pause = _FIRST_PAUSE
        while True:
            try:
                if body:
                    return self.api.post(route, body=body, cast_to=object)
                return self.api.get(route, cast_to=object)
            except self.request_errors as error:
                status = getattr(error, "status_code", HTTPStatus.INTERNAL_SERVER_ERROR)  # A lost connection has none.
                cause = first_line(error.__cause__ or error)
            except ValueError as error:
                raise self.error(f"gave a reply that is cut, or is no JSON: {first_line(error)}.") from None

            self._raise_unless_passing(status, cause)
            if deadline is None:
                deadline = time.monotonic() + self.patience
            if status != HTTPStatus.TOO_MANY_REQUESTS:  # A busy server is still the same one.
                self.is_suspect = True
                if not self.closed.is_set():
                    self.tell(f"The server at {self.url} is not answering. It is tried for {self.patience:g} seconds.")

            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0 or self.closed.wait(min(pause, seconds_left)):  # Closing ends the pause at once.
                problem = f"failed for {self.patience:g} seconds ({cause:.200}). Start it, and run the command again."
                raise self.error(problem)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def choose_model(self, name: str, vocabulary_size: int) -> None:
        """Choose the served model of that name, or else the first, as engines list a base before its adapters."""
        self.vocabulary_size = vocabulary_size
        try:
            served = {model["id"]: model for model in self._ask("/models")["data"]}
            self.model = name if name in served else next(iter(served))
            self.signature = None
            self.is_llama_cpp = served[self.model].get("owned_by") == "llamacpp"
        except (KeyError, StopIteration, TypeError, AttributeError):
            raise self.error("lists no models. Give its address up to /v1.") from None

    def _ask_for_completion(self, body: dict[str, Any]) -> Any:
        if not self.is_llama_cpp:
            return self._ask("/completions", body)
        # llama.cpp's OpenAI route leaves out each token that holds only a part of a character.
        route = f"{self.url.removesuffix('/v1')}/completion"
        return _as_openai(self._ask(route, body | _OF_LLAMA_CPP))

    def complete(self, prompt: Ids | str, tokens: int, sampling: Sampling, key: Key, **more: Any) -> Completion:
        """A sample of `tokens`, or fewer where the server met a stop token. `more` are further fields of the request.

        Each sample is a request, so that it has its own seed.
        """
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,  # To a server, −1 means all tokens.
            "min_p": sampling.min_p if isinstance(sampling, MinP) else 0,
        }
        body.update(_PLAIN)
        body.update(more)
        for redraw in range(_MOST_REDRAWS):
            body["seed"] = _seed(key, redraw)
            try:
                reply = self._ask_for_completion(body)
                return self._parsed(reply, prompt, tokens)
            except _NotUtf8:
                self.tell(f"The server at {self.url} gives no sample whose bytes are not UTF-8. Each is drawn again.")
            except _MALFORMED as error:
                raise self.error(f"gave a reply that is no completion ({type(error).__name__}: {error}).") from None
        raise self.error(f"failed on {_MOST_REDRAWS} samples in a row, whose bytes are not UTF-8. Upgrade it.")

    def chat(self, messages: list[dict[str, Any]], tokens: int, temperature: float, key: Key) -> ServerMessage:
        """The next message of a chat, by the server's own template, with thinking turned off."""
        body = {
            "model": self.model,
            "messages": messages,
            "max_tokens": tokens,
            "temperature": temperature,
            "chat_template_kwargs": {"enable_thinking": False},
        }
        for redraw in range(_MOST_REDRAWS):
            body["seed"] = _seed(key, redraw)
            try:
                choice = self._ask("/chat/completions", body)["choices"][0]
                text = choice["message"]["content"] or ""
                return ServerMessage(text.strip(), ended=choice.get("finish_reason") != "length")
            except _NotUtf8:
                continue
            except _MALFORMED as error:
                raise self.error(f"gave a reply that is no chat's ({type(error).__name__}: {error}).") from None
        raise self.error(f"failed on {_MOST_REDRAWS} replies in a row, whose bytes are not UTF-8. Upgrade it.")

    def _checked_ids(self, ids: Any) -> Ids:
        """A reply's ids, if the LM has them all.

        Torch would read an id of −1 as the last token, and an encoder would skip one that it does not know.
        """
        if not isinstance(ids, list):
            raise self.error("gives no token ids. Upgrade it to a version that knows return_token_ids.")
        for token in ids:
            if type(token) is not int or not 0 <= token < self.vocabulary_size:
                raise self.error(
                    f"gave the token id {token!r:.40}, but the LM's are from 0 to {self.vocabulary_size - 1}. "
                    "It is faulty, or has another tokenizer."
                )
        return ids

    def _checked_log_probs(self, choice: dict[str, Any], tokens: int) -> list[float] | None:
        """A choice's log-probabilities, or None unless it has one for each of its `tokens`."""
        details = choice.get("logprobs") or {}
        log_probs = details.get("token_logprobs") or []
        for value in log_probs:
            if not _is_log_prob(value):
                raise self.error(f"gave {value!r:.40} as the log-probability of a token that it drew.")
        return log_probs if len(log_probs) == tokens else None

    def _check_prompt(self, reply: dict[str, Any], prompt: Ids | str) -> None:
        """Check that the reply is to this prompt, and to all of it."""
        choice = reply["choices"][0]
        has_ids = not isinstance(prompt, str)
        echoed_ids = choice.get("prompt_token_ids")  # Not every server gives them.
        echoes_another = has_ids and echoed_ids and echoed_ids != prompt
        if len(reply["choices"]) > 1 or choice["index"] != 0 or echoes_another:
            raise self.error("gave a reply out of order: it belongs to another prompt.")
        tokens_read = reply["usage"]["prompt_tokens"]
        if type(tokens_read) is not int:
            raise self.error(f"gave {tokens_read!r:.40} as the number of a prompt's tokens.")
        if has_ids and tokens_read != len(prompt):
            raise self.error(f"read {tokens_read} tokens of a prompt of {len(prompt)}, which it changed or cut.")

    def _note_signature(self, reply: dict[str, Any]) -> None:
        """Suspect the server, if this reply names another model than the first one did."""
        signature = _Signature(reply.get("model"), reply.get("system_fingerprint"))
        if self.signature is None:
            self.signature = signature
        elif signature != self.signature:
            self.is_suspect = True

    def _parsed(self, reply: dict[str, Any], prompt: Ids | str, tokens: int) -> Completion:
        """The completion in a reply to a request for `tokens`, once all of its parts are checked."""
        choice = reply["choices"][0]
        usage = reply["usage"]
        self._note_signature(reply)
        ids = self._checked_ids(choice.get("token_ids"))
        self._check_prompt(reply, prompt)
        has_stopped = 0 < len(ids) < tokens and choice["finish_reason"] == "stop"
        is_whole = len(ids) == tokens or has_stopped
        if not is_whole or len(ids) != usage["completion_tokens"]:
            raise self.error(
                f"cut a reply at {len(ids)} tokens of {tokens}. Give it a longer context for each request."
            )
        if not isinstance(choice["text"], str):
            raise self.error(f"gave {choice['text']!r:.40} as a reply's text.")
        return Completion(ids, choice["text"], usage["prompt_tokens"], self._checked_log_probs(choice, len(ids)))

    def close(self) -> None:
        """Try nothing again. Requests under way run out, as closing their sockets would leave their threads waiting."""
        self.closed.set()
