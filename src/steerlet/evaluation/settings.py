"""The settings of an evaluation. They import no torch."""

from dataclasses import dataclass
from typing import Literal, get_args

from steerlet.errors import UserError, require_at_least
from steerlet.lm.settings import Precision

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


@dataclass(frozen=True, kw_only=True)
class Protocol(Shared):
    """For heads and word lists.

    Args:
        samples: Samples for each prompt and target. BR and BCR choose among them.
        max_new_tokens: The length of a sample.
        strength: The strength of BC, BCR and weighted decoding.
        strengths: Other strengths, for the plot of control against fluency.
        curve_samples: Samples for each prompt and target at each of those.
        judge: A Hugging Face classifier or another head; for word lists, a sentence encoder. Sentiment and topics have
            defaults.
        fluency_lm: The LM under which perplexity is measured.
        max_prompts: How many prompts are cut from --data.source.
    """

    samples: int = 10
    max_new_tokens: int = 40
    strength: float = 1.0
    strengths: tuple[float, ...] = (0.5, 2.0)
    curve_samples: int = 2
    judge: str | None = None
    fluency_lm: str = FLUENCY_LM
    max_prompts: int = 50

    def __post_init__(self) -> None:
        counts = ("samples", "max_new_tokens", "curve_samples", "max_prompts")
        require_at_least(1, **{name: getattr(self, name) for name in counts})
        for strength in (self.strength, *self.strengths):
            require_at_least(0, strength=strength)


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
        if self.precision not in get_args(Precision):
            raise UserError(f"precision is {self.precision!r}, but must be {' or '.join(get_args(Precision))}.")
        require_at_least(2, candidates=self.candidates)
        require_at_least(1, prefixes=self.prefixes, block_tokens=self.block_tokens)
        require_at_least(1, position_candidates=self.position_candidates)
        require_at_least(0, analysed_prefixes=self.analysed_prefixes, position_prefixes=self.position_prefixes)


@dataclass(frozen=True, kw_only=True)
class EncoderProtocol(Shared):
    """For Time Control's encoders.

    Args:
        probe: The probe of order: linear, as in the authors' code, or an MLP.
        probe_documents: The most documents of each split that it uses.
        pooled: Hugging Face models whose mean-pooled states are probed as baselines.
        pooled_documents: The training documents that their probes get, as their features are not cached yet.
    """

    probe: Literal["linear", "mlp"] = "linear"
    probe_documents: int = 1000
    pooled: tuple[str, ...] = ("google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2")
    pooled_documents: int = 200

    def __post_init__(self) -> None:
        require_at_least(1, probe_documents=self.probe_documents, pooled_documents=self.pooled_documents)
        if self.probe not in ("linear", "mlp"):
            raise UserError(f"probe is {self.probe!r}, but must be linear or mlp.")


@dataclass(frozen=True, kw_only=True)
class DecoderProtocol(Shared):
    """For Time Control's decoders.

    Args:
        experiments: By default lengths and forced where documents have sections, or else lengths and infilling.
        documents: How many each decoder writes, and how many gaps it fills.
        forced_documents: How many it writes under forced length, for each kind of plan.
        forced_tokens: That length. By default the decoders' context.
        nucleus: The top-p of its samples. Below 1 it shortens sentences, and so sections.
        plan_noise: Scales the bridge's noise.
    """

    experiments: tuple[Literal["lengths", "forced", "infilling"], ...] = ()
    documents: int = 100
    forced_documents: int = 32
    forced_tokens: int | None = None
    nucleus: float = 1.0
    plan_noise: float = 1.0

    def __post_init__(self) -> None:
        require_at_least(
            1, **{name: getattr(self, name) for name in ("documents", "forced_documents", "forced_tokens")}
        )
        require_at_least(0, plan_noise=self.plan_noise)
        if not 0 < self.nucleus <= 1:
            raise UserError(f"nucleus is {self.nucleus}, but must be above 0 and at most 1.")
        if unknown := set(self.experiments) - {"lengths", "forced", "infilling"}:
            raise UserError(f"there is no experiment {min(unknown)!r}. They are lengths, forced and infilling.")
