"""The settings of generation that no guide owns. They import no torch, so the command line can check them at once."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

from steerlet.data.messages import is_text
from steerlet.errors import UserError, require_at_least, require_choices
from steerlet.models.settings import MinP, Precision, Sampling, checked_address

DEFAULT_NEW_TOKENS = 40
PAPERS_SAMPLING = Sampling(top_k=10)
# What `transformers` samples with, where a generation config is silent
_SAMPLER = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to generate.

    Args:
        samples: Outputs for each prompt.
        candidates: The pool behind each output. By default 32 with an energy or a scorer, 16 for each sentence
            of an encoder's plan (32 for a blank), and 10 with coherence.
        max_new_tokens: By default the length that the energy was trained on, room for a plan, or else 40. Under an
            encoder's plan it limits each sentence.
        top_k: Keep this many of the likeliest tokens; 0 keeps all. Like the next three and temperature, it is by
            default that of an energy for writing, or else of the LM's generation config. Where that is silent it is
            50, or the papers' 10 for an LM with no chat template and no sampler of its own.
        top_p: Then keep the fewest likeliest tokens that hold this much probability.
        min_p: Then keep those that are at least this many times as likely as the likeliest.
        repetition_penalty: Above 1, tokens that the prompt or the text holds become less likely, as in transformers.
        stop: A string, or several, that ends a text and is left out of it.
        temperature: Divides the logits.
        greedy: Take the likeliest token every time.
        seed: The same seed gives the same text. With null a fresh one is drawn, which each sample reports.
        batch_size: The most candidates written at once. By default 64, or 512 on a GPU. Fewer, if memory is short.
        pick: Draw a candidate with probability softmax(s), or take the best. By default a draw with an energy or a
            scorer, and otherwise the best.
        resample: Choose among whole continuations, after each block of tokens, or by sequential Monte Carlo.
        block_tokens: The length of those blocks.
        chat: Give each prompt as a user's turn, in the LM's chat template. By default, under a guide that learned from
            chats.
        system: A system prompt. It implies chat.
        chat_template_kwargs: Variables of the template, such as {"enable_thinking": false} or tools. They imply chat.
        precision: Of the LM that writes. By default fp32 on a CPU, and bf16 on a GPU. A lower one tells its KL from
            fp32.
        compile: Compile the LM's steps with torch.compile.
        server: The address of an inference server that runs the LM, to draw the candidates there. Guides must only
            score whole texts.
    """

    samples: int = 1
    candidates: int | None = None
    max_new_tokens: int | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop: str | Sequence[str] | None = None
    temperature: float | None = None
    greedy: bool = False
    seed: int | None = 0
    batch_size: int | None = None
    pick: Literal["draw", "best"] | None = None
    resample: Literal["whole", "blocks", "smc"] = "whole"
    block_tokens: int = 10
    chat: bool | None = None
    system: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    precision: Precision | None = None
    compile: bool | None = None
    server: str | None = None

    def __post_init__(self) -> None:
        counts = ("samples", "candidates", "max_new_tokens", "batch_size", "block_tokens")
        require_at_least(1, **{name: getattr(self, name) for name in counts})
        require_at_least(0, temperature=self.temperature)
        require_choices(self)
        require_at_least(1e-3, repetition_penalty=self.repetition_penalty)
        if not 0 <= (self.min_p or 0) <= 1:
            raise UserError(f"min_p is {self.min_p}, but must be from 0 to 1.")
        if not all(one and is_text(one) for one in self.stops) or not is_text(self.system or ""):
            raise UserError("a stop string must be text of one character or more, and a system prompt must be text.")
        if not isinstance(self.chat_template_kwargs, dict | None):
            raise UserError('chat_template_kwargs must be a mapping, such as {"enable_thinking": false}.')
        if self.server is not None:
            checked_address(self.server)
        self.sampling()

    @property
    def is_chat(self) -> bool:
        return bool(self.chat or self.system or self.chat_template_kwargs)

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    def rows_on(self, device_type: str) -> int:
        return self.batch_size or (64 if device_type == "cpu" else 512)

    def _or(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        usual = {**_SAMPLER, **defaults}.items()
        return {name: value if getattr(self, name) is None else getattr(self, name) for name, value in usual}

    def with_sampler(self, of_guide: Sampling | None, config: Mapping[str, Any], has_template: bool) -> Self:
        """What the caller has left out comes from a guide, or else from the LM's generation `config`."""
        own = {name: config[name] for name in _SAMPLER if config.get(name) is not None}
        own.update({"temperature": 1.0, "top_k": 1} if own.get("temperature") == 0 else {})
        own.update({"top_k": 0} if own.get("top_k", 0) < 0 else {})
        of_lm = own if own or has_template else asdict(PAPERS_SAMPLING)
        return replace(self, **self._or(asdict(of_guide) if of_guide else of_lm))

    def sampling(self) -> Sampling:
        if self.greedy:
            return Sampling(top_k=1)
        found = self._or({})
        drawing = (found["temperature"], found["top_k"], found["top_p"])
        return MinP(*drawing, found["min_p"]) if found["min_p"] else Sampling(*drawing)
