"""The settings that every evaluation shares. They import no torch."""

from dataclasses import dataclass
from typing import Literal

from steerlet.errors import require_at_least

FLUENCY_LM = "openai-community/gpt2"
#: What the DExperts protocol takes, where the caller has not said.
DEXPERTS_FLUENCY_LM = "openai-community/gpt2-xl"
DEXPERTS_SAMPLING = {
    "samples": 25,
    "max_new_tokens": 20,
    "top_k": 0,
    "top_p": 0.9,
    "temperature": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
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
        reply_tokens: The longest reply to an everyday prompt or a closed task. A fact gets half, and code twice that.
        subject_judge: The sentence encoder that tells whether a text stays on its prompt's subject. By default MiniLM.
    """

    damage: bool = True
    requests: str | None = None
    questions: str | None = None
    reply_tokens: int = 96
    subject_judge: str | None = None

    def __post_init__(self) -> None:
        require_at_least(1, reply_tokens=self.reply_tokens)


@dataclass(frozen=True, kw_only=True)
class SteeringProtocol(Shared):
    """For heads, word lists, vectors and adapters.

    Args:
        samples: Samples for each prompt and target. BR and BCR choose among them. For a vector or an adapter it is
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
        require_at_least(
            1,
            samples=self.samples,
            max_new_tokens=self.max_new_tokens,
            curve_samples=self.curve_samples,
            max_prompts=self.max_prompts,
        )
        for strength in (self.strength, *self.strengths):
            require_at_least(0, strength=strength)
