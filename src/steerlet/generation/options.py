"""The settings of generation. They import no torch, so the command line can check them at once."""

from dataclasses import dataclass
from typing import Literal

from steerlet.errors import UserError, require_at_least
from steerlet.generation.steering.settings import Pplm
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
        strength: How hard attributes and word lists steer, on any LM. By default 1; 0 gives the plain LM.
        method: Steer by PPLM's gradients, or by the cheaper weighted decoding.
        min_dist: In ranking by attributes or words, candidates with a lower mean Dist-1/2/3 come last.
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
    strength: float | None = None
    method: Literal["pplm", "weighted"] = "pplm"
    min_dist: float = 0.85

    def __post_init__(self) -> None:
        counts = ("samples", "candidates", "max_new_tokens", "batch_size")
        require_at_least(1, **{name: getattr(self, name) for name in counts})
        require_at_least(0, strength=self.strength, min_dist=self.min_dist, temperature=self.temperature)
        if self.method not in ("pplm", "weighted"):
            raise UserError(f"method is {self.method!r}, but must be pplm or weighted.")
        self.sampling()

    def check_with(self, pplm: Pplm | None, has_energy: bool, has_goals: bool) -> None:
        """Refuse settings that contradict each other, or that the given guides would leave without effect."""
        is_tuned = pplm not in (None, Pplm())
        if pplm and pplm.stepsize is not None and self.strength is not None:
            raise UserError("pplm.stepsize turns the automatic strength off. Give it or strength, not both.")
        if is_tuned and self.method != "pplm":
            raise UserError("weighted decoding has no use for the pplm settings. Leave them out.")
        if not has_goals and (self.strength or is_tuned or self.method != "pplm"):
            raise UserError("there is nothing to steer toward. Give an attribute or words.")
        if not has_energy and not has_goals and (self.candidates or 1) > 1:
            raise UserError("candidates need an energy, an attribute or words to choose by. Or ask for more samples.")

    def sampling(self) -> Sampling:
        return Sampling(top_k=1) if self.greedy else Sampling(self.temperature, self.top_k, self.top_p)
