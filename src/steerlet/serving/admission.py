"""From a request to prompts that can be written, or to a refusal. Nothing in a request names what is loaded."""

import copy
import re
import secrets
from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from typing import Any

from steerlet.api.reweighing import Reweighable
from steerlet.data.messages import Chat, checked_conversation
from steerlet.errors import UserError
from steerlet.generation.generator import Generator
from steerlet.generation.prompts import ExactPrompt, Prompt, SamplingParams
from steerlet.serving.completions import Completion
from steerlet.serving.messages import Message
from steerlet.serving.penalties import Penalties
from steerlet.serving.replies import Refusal, Reply
from steerlet.serving.requests import Body, ChatRequest, TextRequest
from steerlet.serving.settings import Serving

_GENERATORS_KEPT = 32
_PATH = re.compile(r"(?<![^\s('])/[^,'\n]*/")
_TOKENS_OF_A_COMPLETION = 16  # The spec's default


class Admission:
    """It runs on the engine's thread, as building a generator may run the LM."""

    def __init__(self, arguments: dict[str, Any], settings: Serving) -> None:
        """`arguments` are those of `generate`."""
        self.settings = settings
        self.guides = Reweighable(**{**arguments, "chat": bool(arguments.get("chat"))})
        self._built = lru_cache(_GENERATORS_KEPT)(self._build)
        #: What writes a request that sets nothing.
        self.usual = self.generator({}, {"samples": 1})
        is_asked_by_lm = self.usual.lm.generation_config.get("top_k") is not None
        is_asked_by_guide = any(wish.sampling for wish in self.usual.preferences)
        self._is_top_k_asked = arguments.get("top_k") is not None or is_asked_by_lm or is_asked_by_guide

    def _build(self, weights: tuple[Any, ...], sampling: tuple[Any, ...]) -> Generator:
        return self.guides.generator(dict(weights), **dict(sampling))

    def generator(self, weights: dict[str, float], sampling: dict[str, Any]) -> Generator:
        return self._built(tuple(sorted(weights.items())), tuple(sorted(sampling.items())))

    def _sampling(self, body: Body) -> dict[str, Any]:
        """A request that sets the sampler gets that one, without the top-k that `generate` falls back on."""
        sampling = body.sampling
        sets_sampler = sampling.keys() & {"temperature", "top_p", "min_p"}
        if sets_sampler and not self._is_top_k_asked:
            sampling.setdefault("top_k", 0)
        return sampling

    def _check(self, body: Body, prompts: int, tokens: int | None) -> None:
        limits = self.settings
        if body.model != limits.name:
            raise Refusal(404, f"The only model here is {limits.name!r}.", "model", "model_not_found")
        if prompts * body.n > limits.max_n:
            raise Refusal(400, f"A request may have {limits.max_n} choices, over all of its prompts.", "n")
        if (tokens or 0) > limits.max_request_tokens:
            raise Refusal(
                400,
                f"A request may ask for at most {limits.max_request_tokens} tokens, by --max_request_tokens.",
                "max_tokens",
            )
        if unknown := body.guides.keys() - self.guides.weights.keys():
            known = ", ".join(self.guides.weights) or "none"
            raise Refusal(400, f"There is no guide {min(unknown)!r:.100}. The guides here are: {known}.", "guides")

    def _for_clients(self, message: str) -> str:
        """Clients know the LM by the name that it is served as, and learn no path of this machine."""
        return _PATH.sub("", message.replace(self.usual.lm.name, self.settings.name))

    def admit(self, body: Body) -> tuple[list[Completion], Reply]:
        if isinstance(body, ChatRequest):
            count, tokens, usual = 1, body.max_completion_tokens or body.max_tokens, self.settings.max_request_tokens
        else:
            count, tokens, usual = len(body.prompts), body.max_tokens, _TOKENS_OF_A_COMPLETION
        self._check(body, count, tokens)
        try:
            generator = _with_penalties(self.generator(body.guides, self._sampling(body)), body)
            prompts = _prompts(generator, body, tokens or 1)
        except UserError as error:
            raise Refusal(400, self._for_clients(str(error))) from error
        if body.alternatives is not None and not generator.has_token_law:
            raise Refusal(400, "A text that follows a plan has no probability for each token.", "logprobs")
        if tokens is None:
            most = min(self.settings.max_request_tokens, generator.room_after(prompts))
            tokens = int(min(generator.options.max_new_tokens or usual, most))
        seed = secrets.randbits(31) if body.seed is None else body.seed
        stop = (*generator.options.stops, *([body.stop] if isinstance(body.stop, str) else body.stop))
        # A harness takes the last log-probability for that of a new token, even where that token is EOS.
        params = SamplingParams(seed, 0, tokens, stop, keeps_stop_token=body.alternatives is not None)
        prompts = [replace(x, params=replace(params, row=row)) for row, x in enumerate(prompts)]
        echoes = isinstance(body, TextRequest) and body.echo
        completions = [
            Completion(generator, x, row * body.n, body.alternatives, echoes) for row, x in enumerate(prompts)
        ]
        read = sum(len(prompt.context(generator.lm.tokens)) for prompt in prompts)
        if isinstance(body, TextRequest):
            return completions, Reply(
                body.model, seed, read, [], [x.text * echoes for x in prompts for _ in range(body.n)]
            )
        is_thinking, most_calls = (
            getattr(prompts[0].as_asked, "is_thinking", False),
            None if body.parallel_tool_calls else 1,
        )
        messages = [Message(generator.lm.tokens, is_thinking, body.offered_tools, most_calls) for _ in range(body.n)]
        return completions, Reply(body.model, seed, read, messages, [])


def _check_ids(generator: Generator, ids: Collection[int], field: str) -> None:
    if max(ids, default=0) >= (size := len(generator.lm.model.get_output_embeddings().weight)):
        raise Refusal(400, f"{field}: Token ids must be below {size}.", field)


def _with_penalties(generator: Generator, body: Body) -> Generator:
    if not (body.logit_bias or body.presence_penalty or body.frequency_penalty):
        return generator
    _check_ids(generator, bias := {int(token): value for token, value in body.logit_bias.items()}, "logit_bias")
    start, twin = generator.resampler.start, copy.copy(generator)
    twin.resampler = replace(
        twin.resampler, start=Penalties(start, bias, body.presence_penalty, body.frequency_penalty)
    )
    return twin


def _template_variables(generator: Generator, body: ChatRequest) -> dict[str, Any]:
    tokens, variables = generator.lm.tokens, dict[str, Any]()
    template = str(tokens.tokenizer.chat_template)
    if tools := body.offered_tools:
        if "tools" not in template:
            raise Refusal(400, "tools: This model's chat template takes none.", "tools")
        variables["tools"] = tools
    if effort := body.reasoning_effort:
        if "reasoning_effort" in template:
            variables["reasoning_effort"] = effort
        elif "enable_thinking" in template:
            variables["enable_thinking"] = effort != "none"
        elif tokens.thought_marks or effort != "none":
            raise Refusal(400, "reasoning_effort: This model's chat template has no such setting.", "reasoning_effort")
    return {**variables, **body.chat_template_kwargs}


def _prompts(generator: Generator, body: Body, new_tokens: int) -> list[Prompt]:
    if isinstance(body, ChatRequest):
        chat = Chat(checked_conversation(body.messages, "the request"), _template_variables(generator, body))
        return generator.prompts([chat], new_tokens=new_tokens)
    if isinstance(body.prompts[0], str):
        return generator.prompts(body.prompts, new_tokens=new_tokens)
    if not generator.has_token_law:
        raise Refusal(400, "prompt: A plan reads text, and takes no token ids.", "prompt")
    _check_ids(generator, [max(ids) for ids in body.prompts], "prompt")
    prompts: list[Prompt] = [ExactPrompt(generator.lm.tokens.decode(ids), ids) for ids in body.prompts]
    if (room := generator.room_after(prompts)) < new_tokens:
        raise Refusal(400, f"prompt: It leaves the model's context room for {max(room, 0):.0f} tokens.", "prompt")
    return prompts
