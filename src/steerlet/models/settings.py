"""Settings of the LM that need no torch, so the command line can check them at once."""

import math
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from steerlet.errors import UserError, require_at_least

#: The environment variable that holds the key of an inference server
SERVER_KEY = "STEERLET_SERVER_KEY"
#: The seconds for which a server that fails is tried again
SERVER_PATIENCE = 300.0
DEFAULT_LM = "distilbert/distilgpt2"

Precision = Literal["fp32", "bf16", "int8"]


@dataclass(frozen=True)
class Sampling:
    """How a token is drawn. The defaults leave the LM's distribution as it is.

    Args:
        temperature: Divides the logits.
        top_k: Keep this many of the likeliest tokens; 0 keeps all.
        top_p: Then keep the fewest likeliest tokens that hold this much probability.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        require_at_least(0, top_k=self.top_k)
        if not 0 < self.temperature < math.inf:
            raise UserError(f"temperature is {self.temperature}, but must be above 0. For no randomness, use greedy.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p is {self.top_p}, but must be above 0 and at most 1.")


@dataclass(frozen=True)
class MinP(Sampling):
    """Sampling that last of all keeps only the tokens that are at least `min_p` times as likely as the likeliest."""

    min_p: float = 0.0


def checked_address(url: str) -> str:
    """A server's address, up to its routes. It is kept in a run's settings, so it must hold no secret."""
    try:
        parts = urlsplit(url)
        is_plain = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_plain = False
    if not is_plain or "@" in url or parts.query or parts.fragment:
        raise UserError(
            f"a server's address must be like http://HOST:8000/v1, with no user, password or query. "
            f"Put a key in {SERVER_KEY}."
        )
    address = url.rstrip("/")
    if not parts.path.strip("/"):
        address += "/v1"
    return address
