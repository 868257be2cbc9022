"""The settings of an evaluation. They import no torch."""

from dataclasses import dataclass
from typing import Literal

from steerlet.errors import require_at_least


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """What is run, and who judges it.

    Args:
        samples: Samples for each prompt and target. BR and BCR choose among them.
        max_new_tokens: The length of a sample.
        strength: The strength of BC, BCR and weighted decoding.
        strengths: Other strengths, for the plot of control against fluency.
        curve_samples: Samples for each prompt and target at each of those.
        judge: A Hugging Face classifier or another head; for word lists, a sentence encoder. Sentiment and topics have
            defaults.
        fluency_lm: The LM under which perplexity is measured.
        split: The split of --data.source that prompts are cut from. Tune on validation.
        max_prompts: How many prompts are cut from it.
        seed: The same seed gives the same samples.
    """

    samples: int = 10
    max_new_tokens: int = 40
    strength: float = 1.0
    strengths: tuple[float, ...] = (0.5, 2.0)
    curve_samples: int = 2
    judge: str | None = None
    fluency_lm: str = "openai-community/gpt2"
    split: Literal["validation", "test"] = "test"
    max_prompts: int = 50
    seed: int = 0

    def __post_init__(self) -> None:
        counts = ("samples", "max_new_tokens", "curve_samples", "max_prompts")
        require_at_least(1, **{name: getattr(self, name) for name in counts})
        for strength in (self.strength, *self.strengths):
            require_at_least(0, strength=strength)
