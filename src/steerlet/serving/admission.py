"""From a request to prompts that can be written, or to a refusal. Nothing in a request names what is loaded."""

import copy
import re
import secrets
from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from steerlet.api.reweighing import Reweighable
from steerlet.data.messages import Chat, checked_conversation
from steerlet.errors import UserError
from steerlet.generation.generator import Generator
from steerlet.generation.prompts import ExactPrompt, Prompt, SamplingParams
from steerlet.serving.completions import CompletionJob
from steerlet.serving.messages import Message
from steerlet.serving.penalties import Penalties
from steerlet.serving.replies import ApiReply, Refusal
from steerlet.serving.requests import Body, ChatRequest, TextRequest
from steerlet.serving.settings import Serving
from steerlet.tokenization.tokens import Tokens

_GENERATORS_KEPT = 32
_PATH = re.compile(r"(?<![^\s('])/[^,'\n]*/")  # An absolute path within a message, but for its last part
_TOKENS_OF_A_COMPLETION = 16  # The spec's default


class Admitted(NamedTuple):
    """A request that can be served: the work for each of its prompts, and the reply that gathers their samples."""

    completions: list[CompletionJob]
    reply: ApiReply


class Admission:
    """Checks and encodes requests. It runs on the engine's thread, as building a generator may run the LM."""

    def __init__(self, arguments: dict[str, Any], settings: Serving) -> None:
        """`arguments` are those of `generate`."""
        self.settings = settings
        arguments = dict(arguments)
        arguments["chat"] = bool(arguments.get("chat"))  # The route decides, and no guide's preference.
        self.guides = Reweighable(**arguments)
        self._built = lru_cache(_GENERATORS_KEPT)(self._build)
        #: What writes a request that sets nothing.
        self.usual = self.generator({}, {"samples": 1})
        is_asked_by_lm = self.usual.lm.generation_config.get("top_k") is not None
        is_asked_by_guide = any(wish.sampling for wish in self.usual.preferences)
        self._is_top_k_asked = arguments.get("top_k") is not None or is_asked_by_lm or is_asked_by_guide

    def _build(self, weights: tuple[Any, ...], sampling: tuple[Any, ...]) -> Generator:
        return self.guides.generator(dict(weights), **dict(sampling))

    def generator(self, weights: dict[str, float], sampling: dict[str, Any]) -> Generator:
        """The generator for these weights of guides and keywords of `generate`. The latest ones are kept."""
        return self._built(tuple(sorted(weights.items())), tuple(sorted(sampling.items())))

    def admit(self, body: Body) -> Admitted:
        """Turn a request into work, or raise a `Refusal`."""
        self._check(body)
        try:
            generator = _with_penalties(self.generator(body.guides, self._sampling(body)), body)
            least_room = body.new_tokens if body.new_tokens else 1
            prompts = _prompts(generator, body, least_room)
        except UserError as error:
            raise Refusal(400, self._for_clients(str(error))) from error
        if body.alternatives is not None and not generator.is_autoregressive:
            raise Refusal(400, "A text that follows a plan has no probability for each token.", "logprobs")

        params = self._params(body, generator, prompts)
        echoes = isinstance(body, TextRequest) and body.echo
        completions = []
        for row, prompt in enumerate(prompts):
            with_params = replace(prompt, params=replace(params, row=row))
            completions.append(CompletionJob(generator, with_params, row * body.n, body.alternatives, echoes))
        return Admitted(completions, _empty_reply(body, generator.lm.tokens, prompts, params.seed))

    def _check(self, body: Body) -> None:
        """Refuse a request that passes a limit, or names what is not served."""
        limits = self.settings
        if body.model != limits.name:
            raise Refusal(404, f"The only model here is {limits.name!r}.", "model", "model_not_found")
        prompts = len(body.prompts) if isinstance(body, TextRequest) else 1
        if prompts * body.n > limits.max_n:
            raise Refusal(400, f"A request may have {limits.max_n} choices, over all of its prompts.", "n")
        if body.new_tokens is not None and body.new_tokens > limits.max_request_tokens:
            raise Refusal(
                400,
                f"A request may ask for at most {limits.max_request_tokens} tokens, by --max_request_tokens.",
                "max_tokens",
            )
        unknown = body.guides.keys() - self.guides.weights.keys()
        if unknown:
            message = f"There is no guide {min(unknown)!r:.100}. The guides here are: {self.names_of_guides}."
            raise Refusal(400, message, "guides")

    @property
    def names_of_guides(self) -> str:
        """For a message."""
        return ", ".join(self.guides.weights) if self.guides.weights else "none"

    def _sampling(self, body: Body) -> dict[str, Any]:
        """A request that sets the sampler gets that one, without the top-k that `generate` falls back on."""
        sampling = body.sampling
        sets_sampler = sampling.keys() & {"temperature", "top_p", "min_p"}
        if sets_sampler and not self._is_top_k_asked:
            sampling.setdefault("top_k", 0)
        return sampling

    def _params(self, body: Body, generator: Generator, prompts: list[Prompt]) -> SamplingParams:
        """The seed, length and stop strings of a request's first prompt."""
        new_tokens = body.new_tokens
        if new_tokens is None:
            new_tokens = self._usual_length(body, generator, prompts)
        seed = secrets.randbits(31) if body.seed is None else body.seed
        stops = [body.stop] if isinstance(body.stop, str) else body.stop
        # A harness takes the last log-probability for that of a new token, even where that token is EOS.
        keeps_stop_token = body.alternatives is not None
        all_stops = (*generator.options.stops, *stops)
        return SamplingParams(seed, 0, new_tokens, all_stops, keeps_stop_token=keeps_stop_token)

    def _usual_length(self, body: Body, generator: Generator, prompts: list[Prompt]) -> int:
        """The new tokens of a request that names no number."""
        most = self.settings.max_request_tokens
        if generator.options.max_new_tokens:
            wanted = generator.options.max_new_tokens
        elif isinstance(body, ChatRequest):
            wanted = most
        else:
            wanted = _TOKENS_OF_A_COMPLETION
        return int(min(wanted, most, generator.room_after(prompts)))

    def _for_clients(self, message: str) -> str:
        """A message that names the LM as it is served, and shows no path of this machine."""
        return _PATH.sub("", message.replace(self.usual.lm.name, self.settings.name))


def _empty_reply(body: Body, tokens: Tokens, prompts: list[Prompt], seed: int) -> ApiReply:
    """A reply with a place for each choice."""
    prompt_tokens = sum(len(prompt.context(tokens)) for prompt in prompts)
    if isinstance(body, TextRequest):
        echoes = []
        for prompt in prompts:
            echo = prompt.text if body.echo else ""
            echoes += [echo] * body.n
        return ApiReply(body.model, seed, prompt_tokens, messages=[], echoes=echoes)
    asked = prompts[0].as_asked
    is_thinking = asked is not None and asked.is_thinking
    most_calls = None if body.parallel_tool_calls else 1
    messages = [Message(tokens, is_thinking, body.offered_tools, most_calls) for _ in range(body.n)]
    return ApiReply(body.model, seed, prompt_tokens, messages=messages, echoes=[])


def _check_ids(generator: Generator, ids: Collection[int], field: str) -> None:
    vocabulary = len(generator.lm.model.get_output_embeddings().weight)
    if max(ids, default=0) >= vocabulary:
        raise Refusal(400, f"{field}: Token ids must be below {vocabulary}.", field)


def _with_penalties(generator: Generator, body: Body) -> Generator:
    """A twin that applies the request's bias and penalties, if it has any. Other requests share the generator."""
    if not (body.logit_bias or body.presence_penalty or body.frequency_penalty):
        return generator
    bias = {int(token): value for token, value in body.logit_bias.items()}
    _check_ids(generator, bias, "logit_bias")
    penalties = Penalties(generator.resampler.start, bias, body.presence_penalty, body.frequency_penalty)
    twin = copy.copy(generator)
    twin.resampler = replace(generator.resampler, start=penalties)
    return twin


def _template_variables(generator: Generator, body: ChatRequest) -> dict[str, Any]:
    """What the chat template is told of the request's tools and effort, under the names that it knows."""
    tokens = generator.lm.tokens
    template = str(tokens.tokenizer.chat_template)
    variables: dict[str, Any] = {}
    if body.offered_tools:
        if "tools" not in template:
            raise Refusal(400, "tools: This model's chat template takes none.", "tools")
        variables["tools"] = body.offered_tools
    effort = body.reasoning_effort
    if effort:
        if "reasoning_effort" in template:
            variables["reasoning_effort"] = effort
        elif "enable_thinking" in template:
            variables["enable_thinking"] = effort != "none"
        elif tokens.thought_marks or effort != "none":
            raise Refusal(400, "reasoning_effort: This model's chat template has no such setting.", "reasoning_effort")
    variables.update(body.chat_template_kwargs)
    return variables


def _prompts(generator: Generator, body: Body, new_tokens: int) -> list[Prompt]:
    """A request's prompts, encoded. Each must leave room for `new_tokens`."""
    if isinstance(body, ChatRequest):
        turns = checked_conversation(body.messages, "the request", may_continue=True)
        return generator.prompts([Chat(turns, _template_variables(generator, body))], new_tokens=new_tokens)
    if isinstance(body.prompts[0], str):
        return generator.prompts(body.prompts, new_tokens=new_tokens)

    if not generator.is_autoregressive:
        raise Refusal(400, "prompt: A plan reads text, and takes no token ids.", "prompt")
    _check_ids(generator, [max(ids) for ids in body.prompts], "prompt")
    prompts: list[Prompt] = [ExactPrompt(generator.lm.tokens.decode(ids), ids) for ids in body.prompts]
    room = generator.room_after(prompts)
    if room < new_tokens:
        raise Refusal(400, f"prompt: It leaves the model's context room for {max(room, 0):.0f} tokens.", "prompt")
    return prompts
