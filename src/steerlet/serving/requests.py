"""The bodies of OpenAI's two routes. A field that cannot be honoured is refused by name, unless it asks for nothing."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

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
_MOST_WEIGHT, _MOST_LOG_PROBS = 100, 20

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Weight = Annotated[float, Field(ge=-_MOST_WEIGHT, le=_MOST_WEIGHT)]
TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StreamOptions(_Body):
    include_usage: bool = False
    include_obfuscation: bool = False


class Completing(_Body):
    """`guides` and the last three are not OpenAI's."""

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
        return {
            name: value
            for name, value in body.items()
            if value not in (None, *_UNSERVED.get(name, ()))
            and not (name in _HARMLESS or name.startswith("prompt_cache_") or (name == "logprobs" and value is False))
        }

    @property
    def sampling(self) -> dict[str, Any]:
        """The keywords of `generate` that it sets."""
        found = self.model_dump(
            include={"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}, exclude_none=True
        )
        if min(found.get("temperature", 1), found.get("top_p", 1)) < 1e-5:
            found = {"greedy": True, **{name: found[name] for name in found.keys() & {"repetition_penalty"}}}
        elif "temperature" in found:
            found["greedy"] = False
        return {**found, **({"top_k": 0} if found.get("top_k") == -1 else {}), "samples": self.n}


class TextRequest(Completing):
    prompt: str | TokenIds | Annotated[list[str] | list[TokenIds], Field(min_length=1)]
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=_MOST_LOG_PROBS)

    @property
    def prompts(self) -> list[Any]:
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else list(self.prompt)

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
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=_MOST_LOG_PROBS)
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return [tool.model_dump() for tool in self.tools if self.tool_choice == "auto"]


Body = TextRequest | ChatRequest
