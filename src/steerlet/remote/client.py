"""Requests to the one address that the user gave: no proxy, no redirect, and no key but that which is meant for it."""

import math
import os
import ssl
import time
from dataclasses import dataclass
from threading import Event
from typing import Any

from steerlet.console import Once
from steerlet.errors import DataError, UserError, first_line
from steerlet.keys import Key, integer
from steerlet.models.settings import SERVER_KEY, Sampling, checked_address
from steerlet.tokenization.tokens import Ids

_RETRIED, _LONGEST_PAUSE = (408, 409, 429), 8.0
# Servers bring defaults of their own, so all that could change the distribution is named.
_PLAIN = {"n": 1, "presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1, "return_token_ids": True}
_OF_LLAMA_CPP: dict[str, Any] = {"repeat_penalty": 1, "mirostat": 0, "dynatemp_range": 0, "return_tokens": True}
_OF_LLAMA_CPP.update(samplers=["top_k", "temperature", "top_p", "min_p"], ignore_eos=False)
# llama.cpp answers so where a sample's bytes are not UTF-8 (llama.cpp#27543), and would again for the same seed.
_NOT_UTF8, _MOST_REDRAWS = ("Failed to parse input", "does not match the expected"), 16

_ROUNDING = 1e-3  # A certain token's log-probability may come out just above 0.


class _NotUtf8(Exception):
    pass


class ServerError(DataError):
    """As at a broken row, a run saves its last step before it stops."""

    #: Of the HTTP reply, where that was the fault
    status: int | None = None


@dataclass(frozen=True)
class Completion:
    """`log_probs` are by token, where they were asked for and the server gave one for each."""

    ids: Ids
    text: str
    prompt_tokens: int
    log_probs: list[float] | None


def _as_openai(reply: dict[str, Any]) -> dict[str, Any]:
    """From llama.cpp's own route. Its OpenAI route leaves out each token that holds only a part of a character."""
    choice = {"index": reply["index"], "text": reply["content"], "token_ids": reply["tokens"]}
    choice["finish_reason"] = "stop" if reply["stop_type"] == "eos" else "length"
    choice["logprobs"] = {"token_logprobs": [one["logprob"] for one in reply.get("completion_probabilities", ())]}
    usage = {"prompt_tokens": reply["tokens_evaluated"], "completion_tokens": reply["tokens_predicted"]}
    return {"model": reply["model"], "choices": [choice], "usage": usage}


def _is_log_prob(value: Any) -> bool:
    return type(value) in (int, float) and -math.inf < value <= _ROUNDING


class Client:
    """`is_suspect` says that the server may have been replaced since it was last checked."""

    def __init__(self, url: str, patience: float) -> None:
        try:
            import openai
        except ImportError:
            raise UserError("sampling from a server needs openai. Install it with: pip install openai") from None
        self.url, self.patience, self.key = checked_address(url), patience, os.environ.get(SERVER_KEY, "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise UserError(f"{SERVER_KEY} must be one line of ASCII.")
        self.openai, self.closed, self.tell = openai, Event(), Once()
        self.model, self.signature, self.is_suspect = "", None, True
        self.is_llama_cpp = False
        self.vocabulary_size = 0
        self.api = openai.OpenAI(
            base_url=self.url,
            api_key=self.key or "none",
            max_retries=0,
            timeout=patience,
            http_client=openai.DefaultHttpxClient(
                trust_env=False,
                follow_redirects=False,
                verify=ssl.create_default_context(),
                event_hooks={"request": [self._with_own_headers]},
            ),
        )

    def _with_own_headers(self, request: Any) -> None:
        """The library would add those that the environment holds for OpenAI's own service."""
        for name in set(request.headers) - {"host", "accept", "content-type", "content-length", "user-agent"}:
            del request.headers[name]
        request.headers.update({"authorization": f"Bearer {self.key}"} if self.key else {})

    def error(self, problem: str) -> ServerError:
        return ServerError(f"the server at {self.url} {problem.replace(self.key, '...') if self.key else problem}")

    def _ask(self, route: str, body: dict[str, Any] | None = None) -> Any:
        deadline, pause = None, 0.25
        while True:
            try:
                return self.api.post(route, body=body, cast_to=object) if body else self.api.get(route, cast_to=object)
            except (self.openai.APIConnectionError, self.openai.APIStatusError) as error:
                status, cause = getattr(error, "status_code", 500), first_line(error.__cause__ or error)
                if status == 500 and any(text in cause for text in _NOT_UTF8):
                    raise _NotUtf8 from None
                if status < 500 and status not in _RETRIED:
                    fix = f" Set {SERVER_KEY}." if status in (401, 403) else ""
                    refusal = self.error(f"refused a request: {cause:.200}{fix}")
                    refusal.status = status
                    raise refusal from None
                self.is_suspect |= status != 429
                deadline = deadline or time.monotonic() + self.patience
                if status != 429 and not self.closed.is_set():
                    self.tell(f"The server at {self.url} is not answering. It is tried for {self.patience:g} seconds.")
                if (left := deadline - time.monotonic()) <= 0 or self.closed.wait(min(pause, left)):
                    told = f"failed for {self.patience:g} seconds ({cause:.200}). Start it, and run the command again."
                    raise self.error(told) from None
                pause = min(2 * pause, _LONGEST_PAUSE)
            except ValueError as error:
                raise self.error(f"gave a reply that is cut, or is no JSON: {first_line(error)}.") from None

    def choose_model(self, name: str, vocabulary_size: int) -> None:
        """The one that is named as the LM is, or else the first. Engines list a base before its adapters."""
        self.vocabulary_size = vocabulary_size
        try:
            served = {one["id"]: one for one in self._ask("/models")["data"]}
            self.model, self.signature = name if name in served else next(iter(served)), None
            self.is_llama_cpp = served[self.model].get("owned_by") == "llamacpp"
        except (KeyError, StopIteration, TypeError, AttributeError):
            raise self.error("lists no models. Give its address up to /v1.") from None

    def _reply(self, body: dict[str, Any]) -> Any:
        if not self.is_llama_cpp:
            return self._ask("/completions", body)
        return _as_openai(self._ask(f"{self.url.removesuffix('/v1')}/completion", {**body, **_OF_LLAMA_CPP}))

    def complete(self, prompt: Ids | str, tokens: int, sampling: Sampling, key: Key, **more: Any) -> Completion:
        """One sample a request, so that each has its own seed. It ends early only where the server met a stop token."""
        drawing = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k or -1}
        drawing.update(min_p=getattr(sampling, "min_p", 0), max_tokens=tokens)
        body = {"model": self.model, "prompt": prompt, **_PLAIN, **drawing, **more}
        for redraw in range(_MOST_REDRAWS):
            try:
                return self._parsed(self._reply({**body, "seed": integer(*key, redraw) % 2**31}), prompt, tokens)
            except _NotUtf8:
                self.tell(f"The server at {self.url} gives no sample whose bytes are not UTF-8. Each is drawn again.")
            except (KeyError, IndexError, TypeError, AttributeError) as error:
                raise self.error(f"gave a reply that is no completion ({type(error).__name__}: {error}).") from None
        raise self.error(f"failed on {_MOST_REDRAWS} samples in a row, whose bytes are not UTF-8. Upgrade it.")

    def chat(self, messages: list[dict[str, Any]], tokens: int, temperature: float, key: Key) -> tuple[str, bool]:
        """The next message by the server's own template, with thinking turned off, and whether it came to its end."""
        body = {
            "model": self.model,
            "messages": messages,
            "max_tokens": tokens,
            "temperature": temperature,
            "chat_template_kwargs": {"enable_thinking": False},
        }
        for redraw in range(_MOST_REDRAWS):
            try:
                reply = self._ask("/chat/completions", {**body, "seed": integer(*key, redraw) % 2**31})
                choice = reply["choices"][0]
                return (choice["message"]["content"] or "").strip(), choice.get("finish_reason") != "length"
            except _NotUtf8:
                continue
            except (KeyError, IndexError, TypeError, AttributeError) as error:
                raise self.error(f"gave a reply that is no chat's ({type(error).__name__}: {error}).") from None
        raise self.error(f"failed on {_MOST_REDRAWS} replies in a row, whose bytes are not UTF-8. Upgrade it.")

    def _checked_ids(self, ids: Any) -> Ids:
        """Torch would read an id of -1 as the last token, and an encoder would skip one that it does not know."""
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
        log_probs = (choice.get("logprobs") or {}).get("token_logprobs") or []
        for value in log_probs:
            if not _is_log_prob(value):
                raise self.error(f"gave {value!r:.40} as the log-probability of a token that it drew.")
        return log_probs if len(log_probs) == tokens else None

    def _check_prompt(self, reply: dict[str, Any], prompt: Ids | str) -> None:
        """That the reply is to this prompt, and to all of it."""
        choice = reply["choices"][0]
        is_ours = isinstance(prompt, str) or (choice.get("prompt_token_ids") or prompt) == prompt
        if len(reply["choices"]) > 1 or choice["index"] != 0 or not is_ours:
            raise self.error("gave a reply out of order: it belongs to another prompt.")
        read = reply["usage"]["prompt_tokens"]
        if type(read) is not int:
            raise self.error(f"gave {read!r:.40} as the number of a prompt's tokens.")
        if not isinstance(prompt, str) and read != len(prompt):
            raise self.error(f"read {read} tokens of a prompt of {len(prompt)}, which it changed or cut.")

    def _parsed(self, reply: dict[str, Any], prompt: Ids | str, tokens: int) -> Completion:
        choice = reply["choices"][0]
        usage = reply["usage"]
        signature = (reply.get("model"), reply.get("system_fingerprint"))
        self.is_suspect |= self.signature not in (None, signature)
        self.signature = self.signature or signature  # type: ignore[assignment]
        ids = self._checked_ids(choice.get("token_ids"))
        self._check_prompt(reply, prompt)
        is_whole = len(ids) == tokens or (0 < len(ids) < tokens and choice["finish_reason"] == "stop")
        if not is_whole or len(ids) != usage["completion_tokens"]:
            raise self.error(
                f"cut a reply at {len(ids)} tokens of {tokens}. Give it a longer context for each request."
            )
        if not isinstance(choice["text"], str):
            raise self.error(f"gave {choice['text']!r:.40} as a reply's text.")
        return Completion(ids, choice["text"], usage["prompt_tokens"], self._checked_log_probs(choice, len(ids)))

    def close(self) -> None:
        """Requests that are under way run out. Closing their sockets would leave their threads waiting."""
        self.closed.set()
