"""From a request to prompts that can be written, or to a refusal. Nothing in a request names what is loaded."""

import re
import secrets
from dataclasses import replace
from functools import lru_cache
from threading import Lock
from typing import Any

from steerlet.api.reweighing import Reweighable
from steerlet.data.messages import Chat, checked_conversation
from steerlet.errors import UserError
from steerlet.generation.generator import Generator
from steerlet.generation.prompts import Prompt, SamplingParams
from steerlet.serving.replies import Refusal, Reply
from steerlet.serving.requests import ChatRequest, TextRequest
from steerlet.serving.settings import Serving

_GENERATORS_KEPT = 16
_PATH = re.compile(r"(?<![^\s('])/[^,'\n]*/")
_TOKENS_OF_A_COMPLETION = 16  # The spec's default


class Admission:
    def __init__(self, guides: Reweighable, settings: Serving) -> None:
        self.guides, self.settings, self.lock = guides, settings, Lock()
        self._built = lru_cache(_GENERATORS_KEPT)(self._build)

    def _build(self, weights: tuple[Any, ...], sampling: tuple[Any, ...]) -> Generator:
        return self.guides.generator(dict(weights), **dict(sampling))

    def generator(self, weights: dict[str, float], sampling: dict[str, Any]) -> Generator:
        """Equal settings give the same one, which is what lets their requests share a batch."""
        with self.lock:
            return self._built(tuple(sorted(weights.items())), tuple(sorted(sampling.items())))

    def _check(self, body: TextRequest | ChatRequest, prompts: int, tokens: int | None) -> None:
        limits = self.settings
        if body.model != limits.name:
            raise Refusal(404, f"The only model here is {limits.name!r}.", "model", "model_not_found")
        if prompts * body.n > limits.max_n:
            raise Refusal(400, f"A request may have {limits.max_n} choices, over all of its prompts.", "n")
        if (tokens or 0) > limits.max_request_tokens:
            raise Refusal(400, f"A request may ask for {limits.max_request_tokens} tokens.", "max_tokens")
        if body.guides.keys() - self.guides.weights.keys():
            raise Refusal(400, f"The guides here are: {', '.join(self.guides.weights) or 'none'}.", "guides")

    def _for_clients(self, message: str) -> str:
        """Clients know the LM by the name that it is served as, and learn no path of this machine."""
        lm = self.generator({}, {"samples": 1}).lm
        return _PATH.sub("", message.replace(lm.name, self.settings.name))

    def admit(self, body: TextRequest | ChatRequest) -> tuple[Generator, list[Prompt], Reply]:
        if isinstance(body, ChatRequest):
            given: list[Any] = [body.messages]
            tokens, usual = body.max_completion_tokens or body.max_tokens, self.settings.max_request_tokens
        else:
            given = [body.prompt] if isinstance(body.prompt, str) else body.prompt
            tokens, usual = body.max_tokens, _TOKENS_OF_A_COMPLETION
        self._check(body, len(given), tokens)
        try:
            generator = self.generator(body.guides, body.sampling)
            if isinstance(body, ChatRequest):
                given = [Chat(checked_conversation(body.messages, "the request"), body.chat_template_kwargs)]
            prompts = generator.prompts(given, new_tokens=tokens or 1)
        except UserError as error:
            raise Refusal(400, self._for_clients(str(error))) from error
        room = generator.room_after(prompts)
        tokens = tokens or int(min(generator.options.max_new_tokens or usual, self.settings.max_request_tokens, room))
        seed = secrets.randbits(31) if body.seed is None else body.seed
        stop = (*generator.options.stops, *([body.stop] if isinstance(body.stop, str) else body.stop))
        prompts = [
            replace(prompt, params=SamplingParams(seed, row, tokens, stop)) for row, prompt in enumerate(prompts)
        ]
        read = sum(len(prompt.context(generator.lm.tokens)) for prompt in prompts)
        return generator, prompts, Reply(body.model, isinstance(body, ChatRequest), seed, read, len(prompts) * body.n)
