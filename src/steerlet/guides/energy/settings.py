"""The settings that an energy was trained with, and those of its evaluation. They import no torch."""

from dataclasses import dataclass

from steerlet.errors import UserError, require_at_least, require_choices
from steerlet.evaluation.settings import Shared
from steerlet.models.settings import Precision


@dataclass(frozen=True)
class EnergySpec:
    """What an energy was trained on, as steerlet.json holds it."""

    network: str
    lm: str
    fingerprint: dict[str, str]
    prefix_tokens: int
    continuation_tokens: int
    context_tokens: int | None
    negatives: dict[str, float]
    every_prefix: bool = False
    separator: str = ""  # What follows each prompt, in a conditional task
    chat: bool = False  # Its prompts were in the LM's template.
    for_writing: bool = False  # It reads normalised text, and asks for the sampler of its negatives.
    lora_rank: int = 0  # Of a causal energy that is an adapter on its LM, whose weights the export then lacks


@dataclass(frozen=True, kw_only=True)
class EnergyProtocol(Shared):
    """For energies.

    Args:
        prefixes: Held-out windows that perplexity is measured on.
        candidates: n, the size of a pool.
        block_tokens: Also measure resampling in blocks of this many tokens, and what it does to diversity.
        analysed_prefixes: How many of the windows the analyses of repetition and likelihood use.
        position_prefixes: How many the costly analyses use: per-token probabilities, and diversity.
        position_candidates: Completions at each position, for per-token probabilities.
        top_k: Refused, as a perplexity under truncation means nothing.
        top_p: The same.
        precision: Of the LMs, on any device.
    """

    prefixes: int = 100
    candidates: int = 32
    block_tokens: int | None = None
    analysed_prefixes: int = 24
    position_prefixes: int = 2
    position_candidates: int = 8
    top_k: int = 0
    top_p: float = 1.0
    precision: Precision = "fp32"

    def __post_init__(self) -> None:
        if self.top_k or self.top_p != 1:
            raise UserError(
                "there is no perplexity under top-k or top-p: a real token that is cut off has no probability at all. "
                "Leave them out. The analysis of repetition uses top-k 10 by itself."
            )
        require_choices(self)
        require_at_least(2, candidates=self.candidates)
        require_at_least(1, prefixes=self.prefixes, block_tokens=self.block_tokens)
        require_at_least(1, position_candidates=self.position_candidates)
        require_at_least(0, analysed_prefixes=self.analysed_prefixes, position_prefixes=self.position_prefixes)
