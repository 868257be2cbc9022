"""The settings of generation that no guide owns. They import no torch, so the command line can check them at once."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

from steerlet.data.messages import is_text
from steerlet.errors import UserError, require_at_least, require_choices
from steerlet.lm.settings import MinP, Precision, Sampling

DEFAULT_NEW_TOKENS = 40
DEFAULT_SAMPLING = Sampling(top_k=10)


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to generate.

    Args:
        samples: Outputs for each prompt.
        candidates: The pool behind each output. By default 32 with an energy or a scorer, 16 for each sentence
            of an encoder's plan (32 for a blank), and 10 with coherence.
        max_new_tokens: By default the length that the energy was trained on, room for a plan, or else 40. Under an
            encoder's plan it limits each sentence.
        top_k: Keep this many of the likeliest tokens; 0 keeps all. By default 10, or as in the training of an
            energy for writing.
        top_p: Then keep the fewest likeliest tokens that hold this much probability. By default 1, or that energy's.
        min_p: Then keep those that are at least this many times as likely as the likeliest.
        repetition_penalty: Above 1, tokens that the prompt or the text holds become less likely, as in transformers.
        stop: A string, or several, that ends a text and is left out of it.
        temperature: Divides the logits. By default 1, or that energy's.
        greedy: Take the likeliest token every time.
        seed: The same seed gives the same text. With null a fresh one is drawn, which each sample reports.
        batch_size: Candidates written at once, which sets the memory used. By default 64, or 512 on a GPU.
        pick: Draw a candidate with probability softmax(s), or take the best. By default a draw with an energy or a
            scorer, and otherwise the best.
        resample: Choose among whole continuations, after each block of tokens, or by sequential Monte Carlo.
        block_tokens: The length of those blocks.
        chat: Give each prompt as a user's turn, in the LM's chat template.
        system: A system prompt. It implies chat.
        precision: Of the LM that writes. By default fp32 on a CPU, and bf16 on a GPU. A lower one tells its KL from
            fp32. Unless one is named, PPLM on a CPU rounds the weights to fp16.
        compile: Compile the LM's steps with fixed shapes. By default, for a long job on a GPU.
    """

    samples: int = 1
    candidates: int | None = None
    max_new_tokens: int | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop: str | Sequence[str] | None = None
    temperature: float | None = None
    greedy: bool = False
    seed: int | None = 0
    batch_size: int | None = None
    pick: Literal["draw", "best"] | None = None
    resample: Literal["whole", "blocks", "smc"] = "whole"
    block_tokens: int = 10
    chat: bool = False
    system: str | None = None
    precision: Precision | None = None
    compile: bool | None = None

    def __post_init__(self) -> None:
        counts = ("samples", "candidates", "max_new_tokens", "batch_size", "block_tokens")
        require_at_least(1, **{name: getattr(self, name) for name in counts})
        require_at_least(0, temperature=self.temperature)
        require_choices(self)
        require_at_least(1e-3, repetition_penalty=self.repetition_penalty)
        if not 0 <= self.min_p <= 1:
            raise UserError(f"min_p is {self.min_p}, but must be from 0 to 1.")
        if not all(one and is_text(one) for one in self.stops) or not is_text(self.system or ""):
            raise UserError("a stop string must be text of one character or more, and a system prompt must be text.")
        self.sampling()

    @property
    def is_chat(self) -> bool:
        return self.chat or bool(self.system)

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    def rows_on(self, device_type: str) -> int:
        return self.batch_size or (64 if device_type == "cpu" else 512)

    def _drawing(self, defaults: Sampling | None = None) -> dict[str, Any]:
        usual = asdict(defaults or DEFAULT_SAMPLING).items()
        return {name: value if getattr(self, name) is None else getattr(self, name) for name, value in usual}

    def with_defaults(self, defaults: Sampling | None) -> Self:
        """With a top-k, a top-p and a temperature, where the caller has left them out."""
        return replace(self, **self._drawing(defaults))

    def sampling(self) -> Sampling:
        if self.greedy:
            return Sampling(top_k=1)
        return MinP(**self._drawing(), min_p=self.min_p) if self.min_p else Sampling(**self._drawing())
