"""The settings of plans, and of Time Control's evaluations. They import no torch."""

from dataclasses import dataclass
from typing import Literal

from steerlet.errors import UserError, require_at_least, require_choices
from steerlet.evaluation.settings import Shared

MAX_SENTENCES = 10_000

PlanShape = Literal["empirical", "bridge", "straight", "constant", "shuffled", "outline"]


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """How a plan is followed.

    Args:
        sentences: How many sentences a planned document has in all, or how many fill a blank. By default a training
            document's number (with an encoder, the median one's), or one.
        last: The sentence that a planned document ends with.
        infill: Write the sentence that ___ stands for in the prompt.
        force_length: Ban EOS, and stretch the plan over max_new_tokens.
        plan_noise: Scales the bridge's noise.
        plan_shape: A training document's path; the paper's bridge; a control: the bridge with no noise, its start held,
            or its latents shuffled; or that path with its outline enforced. By default the last where the decoder has
            outlines, or else the first, but the bridge for infilling and with a plan_noise.
    """

    sentences: int | None = None
    last: str | None = None
    infill: bool = False
    force_length: bool = False
    plan_noise: float = 1.0
    plan_shape: PlanShape | None = None

    def __post_init__(self) -> None:
        require_at_least(1, sentences=self.sentences)
        require_at_least(0, plan_noise=self.plan_noise)
        if self.sentences and self.sentences > MAX_SENTENCES:
            raise UserError(f"sentences is {self.sentences:,}, but a plan holds at most {MAX_SENTENCES:,}.")
        endings = [self.last is not None, self.infill, self.force_length]
        if endings.count(True) > 1:
            raise UserError("last, infill and force_length each decide how a text ends. Give one of them.")

    @property
    def shape(self) -> PlanShape:
        """The shape that was asked for, or else the default for a decoder with no outlines."""
        if self.plan_shape:
            return self.plan_shape
        if self.infill or self.plan_noise != 1:
            return "bridge"
        return "empirical"

    @property
    def sentences_in_blank(self) -> int:
        return 1 if self.sentences is None else self.sentences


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
        require_choices(self)


@dataclass(frozen=True, kw_only=True)
class DecoderProtocol(Shared):
    """For Time Control's decoders.

    Args:
        experiments: By default lengths and forced where documents have sections, or else lengths and infilling.
            latents compares the held-out loss under true and shuffled latents.
        documents: How many each decoder writes, and how many gaps it fills.
        forced_documents: How many it writes under forced length, for each kind of plan.
        forced_tokens: That length. By default the decoders' context.
        nucleus: The top-p of its samples. Below 1 it shortens sentences, and so sections.
        plan_noise: Scales the bridge's noise.
    """

    experiments: tuple[Literal["lengths", "forced", "infilling", "latents"], ...] = ()
    documents: int = 100
    forced_documents: int = 32
    forced_tokens: int | None = None
    nucleus: float = 1.0
    plan_noise: float = 1.0

    def __post_init__(self) -> None:
        require_at_least(
            1, documents=self.documents, forced_documents=self.forced_documents, forced_tokens=self.forced_tokens
        )
        require_at_least(0, plan_noise=self.plan_noise)
        if not 0 < self.nucleus <= 1:
            raise UserError(f"nucleus is {self.nucleus}, but must be above 0 and at most 1.")
        require_choices(self)
