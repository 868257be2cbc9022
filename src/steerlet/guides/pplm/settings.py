"""The settings of steering. PPLM's own have the authors' names and defaults. None needs torch."""

from dataclasses import dataclass
from typing import Literal

from steerlet.errors import UserError, require_at_least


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
        """Whether heads look ahead by trying tokens, and not by the expected embedding."""
        if self.lookahead:
            return self.lookahead == "tokens"
        return self.stepsize is None and self.horizon_length == 1

    def __post_init__(self) -> None:
        require_at_least(
            0,
            "pplm",
            stepsize=self.stepsize,
            num_iterations=self.num_iterations,
            gamma=self.gamma,
            kl_scale=self.kl_scale,
            gm_scale=self.gm_scale,
            window_length=self.window_length,
            grad_length=self.grad_length,
        )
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
