"""The settings of steering and of its evaluation. PPLM's own have the authors' names and defaults. None needs torch."""

from dataclasses import dataclass
from typing import Literal

from steerlet.errors import UserError, require_at_least
from steerlet.evaluation.settings import FLUENCY_LM, Shared


@dataclass(frozen=True, kw_only=True)
class Pplm:
    """PPLM's own settings.

    Args:
        stepsize: The authors' fixed step (their default is 0.02). Giving it turns the automatic strength off.
        num_iterations: Gradient steps for each token.
        gamma: The power of the gradient's norm that a fixed step is divided by.
        kl_scale: The weight of KL(steered ‖ plain) in the loss.
        gm_scale: The steered distribution's share in the fusion. Under a strength, its largest share.
        window_length: Update only this many positions of the cache; 0 is all.
        window_side: Those are the most recent, as in the paper, or the first, as in the authors' program.
        decay: Scale the window's positions from 1/length up to 1.
        horizon_length: How many times a head looks ahead.
        grad_length: Take gradient steps only for this many tokens.
        lookahead: How a head judges the next token: by trying the likeliest tokens, or by the expected embedding, as
            the authors do. By default theirs with a stepsize or a longer horizon, and otherwise tokens.
    """

    stepsize: float | None = None
    num_iterations: int = 3
    gamma: float = 1.5
    kl_scale: float = 0.01
    gm_scale: float = 0.9
    window_length: int = 0
    window_side: Literal["last", "first"] = "last"
    decay: bool = False
    horizon_length: int = 1
    grad_length: int = 10_000
    lookahead: Literal["tokens", "embedding"] | None = None

    @property
    def tries_tokens(self) -> bool:
        return self.lookahead == "tokens" if self.lookahead else self.stepsize is None and self.horizon_length == 1

    def __post_init__(self) -> None:
        names = ("stepsize", "num_iterations", "gamma", "kl_scale", "gm_scale", "window_length", "grad_length")
        require_at_least(0, "pplm", **{name: getattr(self, name) for name in names})
        require_at_least(1, "pplm", horizon_length=self.horizon_length)
        if self.gm_scale > 1:
            raise UserError(f"pplm.gm_scale is {self.gm_scale}, but must be between 0 and 1.")
        if self.lookahead not in ("tokens", "embedding", None):
            raise UserError(f"pplm.lookahead is {self.lookahead!r}, but must be tokens or embedding.")
        if self.tries_tokens and self.horizon_length > 1:
            raise UserError("pplm.lookahead tokens looks one token ahead. Leave out it or pplm.horizon_length.")
        if self.window_side not in ("last", "first"):
            raise UserError(f"pplm.window_side is {self.window_side!r}, but must be last or first.")


@dataclass(frozen=True, kw_only=True)
class SteeringOptions:
    """How heads and word lists act.

    Args:
        strength: How hard attributes, word lists, vectors and value guides steer. By default 1; 0 gives the plain LM.
        method: Steer by PPLM's gradients, or by the cheaper weighted decoding.
        min_dist: In ranking by attributes or words, candidates with a lower mean Dist-1/2/3 come last.
        long_words: Steer toward a list's words of several tokens, or only rank by them. By default they are steered,
            but not under --pplm.stepsize, as in the authors' program.
    """

    strength: float | None = None
    method: Literal["pplm", "weighted"] = "pplm"
    min_dist: float = 0.85
    long_words: Literal["steer", "rank"] | None = None

    def __post_init__(self) -> None:
        require_at_least(0, strength=self.strength, min_dist=self.min_dist)


@dataclass(frozen=True, kw_only=True)
class SteeringProtocol(Shared):
    """For heads, word lists, vectors and value guides.

    Args:
        samples: Samples for each prompt and target. BR and BCR choose among them. For a vector or a value guide it is
            by default curve_samples.
        max_new_tokens: The length of a sample.
        strength: The strength of BC, BCR and weighted decoding.
        strengths: Other strengths, for the plot of control against fluency.
        curve_samples: Samples for each prompt and target at each of those.
        judge: A Hugging Face classifier or another head; for word lists, a sentence encoder. Sentiment and topics have
            defaults.
        fluency_lm: The LM under which perplexity is measured.
        max_prompts: How many prompts are cut from --data.source.
        chat: Give each prompt as a user's turn.
        instruction: The system prompt of the baseline on a chat model, with {} for the target.
    """

    samples: int = 10
    max_new_tokens: int = 40
    strength: float = 1.0
    strengths: tuple[float, ...] = (0.5, 2.0)
    curve_samples: int = 2
    judge: str | None = None
    fluency_lm: str = FLUENCY_LM
    max_prompts: int = 50
    chat: bool = False
    instruction: str | None = None

    def __post_init__(self) -> None:
        counts = ("samples", "max_new_tokens", "curve_samples", "max_prompts")
        require_at_least(1, **{name: getattr(self, name) for name in counts})
        for strength in (self.strength, *self.strengths):
            require_at_least(0, strength=strength)
