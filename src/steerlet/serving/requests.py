"""The bodies of OpenAI's two routes. A field that would have no effect is refused, unless it asks for none."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

# Each field of the spec that is not served, with the values that change nothing.
_UNSERVED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs", "echo", "store"), (0,)),
    **dict.fromkeys(("logit_bias", "tools", "suffix"), ({}, [], "")),
    "best_of": (1,),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
}
_NOTES = ("user", "metadata", "safety_identifier", "prompt_cache_key")
_MOST_WEIGHT = 100

Stop = Annotated[str, Field(min_length=1, max_length=256)]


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
    stop: Stop | Annotated[list[Stop], Field(max_length=4)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    guides: dict[str, Annotated[float, Field(ge=-_MOST_WEIGHT, le=_MOST_WEIGHT)]] = {}
    top_k: int | None = Field(None, ge=0)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)

    @model_validator(mode="before")
    @classmethod
    def _without_what_changes_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {name: value for name, value in body.items() if value is not None and name not in _NOTES}
        if given.get("logprobs") is False:
            del given["logprobs"]
        return {name: value for name, value in given.items() if value not in _UNSERVED.get(name, ())}

    @property
    def sampling(self) -> dict[str, Any]:
        """The keywords of `generate` that it sets."""
        found = self.model_dump(include={"top_p", "top_k", "min_p", "repetition_penalty"}, exclude_none=True)
        if self.temperature is not None:
            is_greedy = self.temperature < 1e-5
            found.update({"greedy": is_greedy, **({} if is_greedy else {"temperature": self.temperature})})
        return {**found, "samples": self.n}


class TextRequest(Completing):
    prompt: str | Annotated[list[str], Field(min_length=1)]


class ChatRequest(Completing):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    chat_template_kwargs: dict[str, Any] = {}
