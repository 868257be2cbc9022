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
_ROWS_ON_A_CPU = 64
_ROWS_ON_A_GPU = 512


def _sampler_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """The sampler's settings that a generation config names, as we spell them."""
    settings = {name: config[name] for name in _SAMPLER if config.get(name) is not None}
    if settings.get("temperature") == 0:  # This means greedy decoding.
        settings.update(temperature=1.0, top_k=1)
    if settings.get("top_k", 0) < 0:  # This means no limit.
        settings["top_k"] = 0
    return settings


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
        are_stops_text = all(string and is_text(string) for string in self.stops)
        if not (are_stops_text and is_text(self.system or "")):
            raise UserError("a stop string must be text of one character or more, and a system prompt must be text.")
        if not isinstance(self.chat_template_kwargs, dict | None):
            raise UserError('chat_template_kwargs must be a mapping, such as {"enable_thinking": false}.')
        if self.server is not None:
            checked_address(self.server)
        self.sampling()  # It checks the sampler's own settings.

    @property
    def is_chat(self) -> bool:
        return bool(self.chat or self.system or self.chat_template_kwargs)

    @property
    def stops(self) -> tuple[str, ...]:
        if isinstance(self.stop, str):
            return (self.stop,)
        return tuple(self.stop or ())

    def rows_on(self, device_type: str) -> int:
        """The most rows in a batch."""
        if self.batch_size:
            return self.batch_size
        return _ROWS_ON_A_CPU if device_type == "cpu" else _ROWS_ON_A_GPU

    def _sampler_settings(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Each setting of the sampler: the caller's, or else that of `defaults`, or else that of `transformers`."""
        settings = {**_SAMPLER, **defaults}
        for name in settings:
            if getattr(self, name) is not None:
                settings[name] = getattr(self, name)
        return settings

    def with_sampler(self, of_guide: Sampling | None, config: Mapping[str, Any], has_template: bool) -> Self:
        """These options with a whole sampler. What the caller left out is a guide's, or else the LM's `config`'s."""
        defaults = _sampler_in(config)
        if of_guide:
            defaults = asdict(of_guide)
        elif not defaults and not has_template:
            defaults = asdict(PAPERS_SAMPLING)
        return replace(self, **self._sampler_settings(defaults))

    def sampling(self) -> Sampling:
        """How a token is drawn from its logits."""
        if self.greedy:
            return Sampling(top_k=1)
        settings = self._sampler_settings({})
        filters = (settings["temperature"], settings["top_k"], settings["top_p"])
        if settings["min_p"]:
            return MinP(*filters, settings["min_p"])
        return Sampling(*filters)
