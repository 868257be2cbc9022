"""The settings that every evaluation shares. They import no torch."""

from dataclasses import dataclass
from typing import Literal

FLUENCY_LM = "openai-community/gpt2"


@dataclass(frozen=True, kw_only=True)
class Shared:
    """What every evaluation takes.

    Args:
        split: The held-out split that is measured. Tune on validation.
        seed: The same seed gives the same samples.
    """

    split: Literal["validation", "test"] = "test"
    seed: int = 0
