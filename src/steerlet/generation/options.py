"""The settings of generation. They import no torch, so the command line can check them at once."""

from dataclasses import dataclass

from steerlet.errors import require_at_least
from steerlet.lm.settings import Sampling

DEFAULT_CANDIDATES = 32
DEFAULT_NEW_TOKENS = 40


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to generate.

    Args:
        samples: Outputs for each prompt.
        candidates: The pool behind each output. By default 32 with an energy.
        max_new_tokens: By default the length that the energy was trained on, or else 40.
        top_k: Keep this many of the likeliest tokens; 0 keeps all.
        top_p: Then keep the fewest likeliest tokens that hold this much probability.
        temperature: Divides the logits.
        greedy: Take the likeliest token every time.
        seed: The same seed gives the same text.
        batch_size: Candidates written at once, which sets the memory used. By default 64, or 512 on a GPU.
    """

    samples: int = 1
    candidates: int | None = None
    max_new_tokens: int | None = None
    top_k: int = 10
    top_p: float = 1.0
    temperature: float = 1.0
    greedy: bool = False
    seed: int = 0
    batch_size: int | None = None

    def __post_init__(self) -> None:
        counts = ("samples", "candidates", "max_new_tokens", "batch_size")
        require_at_least(1, **{name: getattr(self, name) for name in counts})
        self.sampling()

    def sampling(self) -> Sampling:
        return Sampling(top_k=1) if self.greedy else Sampling(self.temperature, self.top_k, self.top_p)
