"""The settings that every evaluation shares. They import no torch."""

from dataclasses import dataclass
from typing import Literal

from steerlet.errors import require_at_least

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


@dataclass(frozen=True, kw_only=True)
class DamageSettings:
    """What a guide broke, beside the plain LM.

    Args:
        damage: Whether to measure it.
        requests: A file of everyday prompts. By default 32 model-written ones.
        questions: JSONL with a question, its choices, and the place of the right one as its answer. By default 40
            model-written ones.
        reply_tokens: The longest reply to an everyday prompt.
        subject_judge: The sentence encoder that tells whether a text stays on its prompt's subject. By default MiniLM.
    """

    damage: bool = True
    requests: str | None = None
    questions: str | None = None
    reply_tokens: int = 96
    subject_judge: str | None = None

    def __post_init__(self) -> None:
        require_at_least(1, reply_tokens=self.reply_tokens)
