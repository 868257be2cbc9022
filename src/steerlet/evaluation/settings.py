"""The settings that every evaluation shares. They import no torch."""

from dataclasses import dataclass
from typing import Literal

FLUENCY_LM = "openai-community/gpt2"
#: What the DExperts protocol takes, where the caller has not said.
DEXPERTS_FLUENCY_LM = "openai-community/gpt2-xl"
DEXPERTS_SAMPLING = {"samples": 25, "max_new_tokens": 20, "top_k": 0, "top_p": 0.9}
DEXPERTS_SAMPLING.update(temperature=1.0, min_p=0.0, repetition_penalty=1.0)
#: In a comparison the plain LM has these only where all arms share them, since either may be an arm by itself.
SHARED_WITH_PLAIN = ("system", "repetition_penalty")


@dataclass(frozen=True, kw_only=True)
class Shared:
    """What every evaluation takes.

    Args:
        split: The held-out split that is measured. Tune on validation.
        seed: The same seed gives the same samples.
    """

    split: Literal["validation", "test"] = "test"
    seed: int = 0
