"""The bodies of OpenAI's two routes. A field that cannot be honoured is refused by name, unless it asks for nothing."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

# Each field of the spec that is not served, with the values that change nothing.
_UNSERVED: dict[str, tuple[Any, ...]] = {
    "store": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "response_format": ({"type": "text"},),
}
# These concern billing, caching and speed, and never a reply.
_HARMLESS = ("user", "metadata", "safety_identifier", "service_tier", "prediction", "cache_prompt", "cache_salt")
_MOST_WEIGHT = 100
_MOST_LOG_PROBS = 20
_GREEDY_BELOW = 1e-5  # A temperature or a top-p under it asks for the likeliest token.

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Weight = Annotated[float, Field(ge=-_MOST_WEIGHT, le=_MOST_WEIGHT)]
TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]


def _changes_nothing(name: str, value: Any) -> bool:
    """Whether a field of a request can be left out."""
    if value is None or value in _UNSERVED.get(name, ()):
        return True
    if name == "logprobs":  # Clients send false even to the route that takes a number.
        return value is False
    return name in _HARMLESS or name.startswith("prompt_cache_")


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StreamOptions(_Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class Completing(_Body):
    """The fields that both routes take. `guides` and the last three are not OpenAI's."""

    model: str
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1)
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=32)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Weight] = {}
    guides: dict[str, Weight] = {}
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)

    @model_validator(mode="before")
    @classmethod
    def _without_what_changes_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if not _changes_nothing(name, value)}

    @property
    def sampling(self) -> dict[str, Any]:
        """The keywords of `generate` that it sets."""
        keywords: dict[str, Any] = {"samples": self.n}
        if self.repetition_penalty is not None:
            keywords["repetition_penalty"] = self.repetition_penalty
        sampler = self.model_dump(include={"temperature", "top_p", "top_k", "min_p"}, exclude_none=True)
        if min(sampler.get("temperature", 1), sampler.get("top_p", 1)) < _GREEDY_BELOW:
            keywords["greedy"] = True
            return keywords
        keywords.update(sampler)
        if self.temperature is not None:
            keywords["greedy"] = False
        if self.top_k == -1:  # vLLM's way to say that there is none
            keywords["top_k"] = 0
        return keywords


class TextRequest(Completing):
    """The body of /v1/completions."""

    prompt: str | TokenIds | Annotated[list[str] | list[TokenIds], Field(min_length=1)]
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=_MOST_LOG_PROBS)

    @property
    def prompts(self) -> list[Any]:
        """Its texts, or its lists of ids."""
        if isinstance(self.prompt, str) or isinstance(self.prompt[0], int):
            return [self.prompt]
        return list(self.prompt)

    @property
    def new_tokens(self) -> int | None:
        """The most that it asks for, if it says."""
        return self.max_tokens

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to give with each token's log-probability, if that is asked for."""
        return self.logprobs


class Function(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str


class Tool(_Body):
    type: Literal["function"]
    function: Function


class ChatRequest(Completing):
    """The body of /v1/chat/completions."""

    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=_MOST_LOG_PROBS)
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @field_validator("continue_final_message", "add_generation_prompt")
    @classmethod
    def _agrees_with_the_last_message(cls, value: bool, info: ValidationInfo) -> bool:
        """vLLM's clients ask for a prefill by these two fields. Here the last message decides, so they must agree."""
        if "messages" not in info.data:  # They have been refused already.
            return value
        is_prefill = info.data["messages"][-1].get("role") == "assistant"
        wanted = is_prefill if info.field_name == "continue_final_message" else not is_prefill
        if value != wanted:
            raise ValueError("a last message is continued if it is the assistant's, and otherwise answered")
        return value

    @property
    def new_tokens(self) -> int | None:
        """The most that it asks for, if it says."""
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to give with each token's log-probability, if that is asked for."""
        if self.logprobs or self.top_logprobs:
            return self.top_logprobs
        return None

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        """The tools that the model is told of."""
        if self.tool_choice == "none":
            return []
        return [tool.model_dump() for tool in self.tools]


Body = TextRequest | ChatRequest
