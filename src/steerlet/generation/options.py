"""The settings of generation. They import no torch, so the command line can check them at once."""

from dataclasses import dataclass
from typing import Literal, TypedDict, get_args

from steerlet.errors import UserError, require_at_least
from steerlet.generation.steering.settings import Pplm
from steerlet.lm.settings import Precision, Sampling

DEFAULT_NEW_TOKENS = 40
MAX_SENTENCES = 10_000

PlanShape = Literal["empirical", "bridge", "straight", "constant", "shuffled"]

_CHOICES = {
    "method": ("pplm", "weighted"),
    "pick": ("draw", "best", None),
    "resample": ("whole", "blocks", "smc"),
    "plan_shape": (*get_args(PlanShape), None),
    "precision": (*get_args(Precision), None),
}
_OF_PLANS = ("sentences", "last", "infill", "force_length", "plan_noise", "plan_shape")


class OptionArguments(TypedDict, total=False):
    """`Options`, as keywords."""

    samples: int
    candidates: int | None
    max_new_tokens: int | None
    top_k: int
    top_p: float
    temperature: float
    greedy: bool
    seed: int
    batch_size: int | None
    strength: float | None
    method: Literal["pplm", "weighted"]
    min_dist: float
    pick: Literal["draw", "best"] | None
    resample: Literal["whole", "blocks", "smc"]
    block_tokens: int
    sentences: int | None
    last: str | None
    infill: bool
    force_length: bool
    plan_noise: float
    plan_shape: PlanShape | None
    chat: bool
    precision: Precision | None
    compile: bool


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to generate.

    Args:
        samples: Outputs for each prompt.
        candidates: The pool behind each output. By default 32 with an energy or a scorer, and 10 with coherence.
        max_new_tokens: By default the length that the energy was trained on, room for a plan, or else 40.
        top_k: Keep this many of the likeliest tokens; 0 keeps all.
        top_p: Then keep the fewest likeliest tokens that hold this much probability.
        temperature: Divides the logits.
        greedy: Take the likeliest token every time.
        seed: The same seed gives the same text.
        batch_size: Candidates written at once, which sets the memory used. By default 64, or 512 on a GPU.
        strength: How hard attributes and word lists steer, on any LM. By default 1; 0 gives the plain LM.
        method: Steer by PPLM's gradients, or by the cheaper weighted decoding.
        min_dist: In ranking by attributes or words, candidates with a lower mean Dist-1/2/3 come last.
        pick: Draw a candidate with probability softmax(s), or take the best. By default a draw with an energy or a
            scorer, and otherwise the best.
        resample: Choose among whole continuations, after each block of tokens, or by sequential Monte Carlo.
        block_tokens: The length of those blocks.
        sentences: How many sentences a planned document has in all, or how many fill a blank. By default a number
            drawn from the training documents', or one.
        last: The sentence that a planned document ends with.
        infill: Write the sentence that ___ stands for in the prompt.
        force_length: Ban EOS, and stretch the plan over max_new_tokens.
        plan_noise: Scales the bridge's noise.
        plan_shape: A training document's path; the paper's bridge; or a control: the bridge with no noise, its start
            held, or its latents shuffled. By default the first, or the bridge for infilling and with a plan_noise.
        chat: Give each prompt as a user's turn, in the LM's chat template.
        precision: Of the LM that writes. By default fp32 on a CPU, and bf16 on a GPU. A lower one tells its KL from
            fp32.
        compile: Compile the LM's steps with fixed shapes. It is meant for long jobs on a GPU.
    """

    samples: int = 1
    candidates: int | None = None
    max_new_tokens: int | None = None
    top_k: int = 10
    top_p: float = 1.0
    temperature: float = 1.0
    greedy: bool = False
    seed: int = 0
    batch_size: int | None = None
    strength: float | None = None
    method: Literal["pplm", "weighted"] = "pplm"
    min_dist: float = 0.85
    pick: Literal["draw", "best"] | None = None
    resample: Literal["whole", "blocks", "smc"] = "whole"
    block_tokens: int = 10
    sentences: int | None = None
    last: str | None = None
    infill: bool = False
    force_length: bool = False
    plan_noise: float = 1.0
    plan_shape: PlanShape | None = None
    chat: bool = False
    precision: Precision | None = None
    compile: bool = False

    def __post_init__(self) -> None:
        counts = ("samples", "candidates", "max_new_tokens", "batch_size", "block_tokens", "sentences")
        require_at_least(1, **{name: getattr(self, name) for name in counts})
        require_at_least(0, strength=self.strength, min_dist=self.min_dist, temperature=self.temperature)
        require_at_least(0, plan_noise=self.plan_noise)
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise UserError(f"{name} is {getattr(self, name)!r}, but must be {' or '.join(filter(None, choices))}.")
        if self.sentences and self.sentences > MAX_SENTENCES:
            raise UserError(f"sentences is {self.sentences:,}, but a plan holds at most {MAX_SENTENCES:,}.")
        if sum([self.last is not None, self.infill, self.force_length]) > 1:
            raise UserError("last, infill and force_length each decide how a text ends. Give one of them.")
        self.sampling()

    @staticmethod
    def draws(guides: set[str]) -> bool:
        """Whether the named guides define a distribution over candidates, and not only a ranking."""
        return bool(guides & {"energy", "scorer"})

    def pool(self, guides: set[str]) -> int:
        return self.candidates or (32 if self.draws(guides) else 10 if "coherence" in guides else 1)

    def check_with(self, pplm: Pplm | None, guides: set[str]) -> None:
        """Refuse settings that contradict each other, or that the given guides would leave without effect."""
        if not isinstance(pplm, Pplm | None):
            raise UserError("pplm must be a Pplm, as in pplm=steerlet.Pplm(stepsize=0.03).")
        is_tuned, has_goals = pplm not in (None, Pplm()), bool(guides & {"attribute", "words"})
        if pplm and pplm.stepsize is not None and self.strength is not None:
            raise UserError("pplm.stepsize turns the automatic strength off. Give it or strength, not both.")
        if is_tuned and self.method != "pplm":
            raise UserError("weighted decoding has no use for the pplm settings. Leave them out.")
        if not has_goals and (self.strength or is_tuned or self.method != "pplm"):
            raise UserError("there is nothing to steer toward. Give an attribute or words.")
        has_pool = self.pool(guides) > 1
        if has_pool and not (has_goals or self.draws(guides) or "coherence" in guides):
            raise UserError(
                "candidates need an energy, an attribute, words, coherence or a scorer to choose by. "
                "Or ask for more samples."
            )
        if self.resample != "whole" and not has_pool:
            raise UserError(f"resample {self.resample} chooses among candidates. Give an energy, or more candidates.")
        for name in _OF_PLANS:
            if "plan" not in guides and getattr(self, name) != getattr(Options, name):
                raise UserError(
                    f"{name} needs a decoder: --plan DIR. To train one: steerlet train --config bridge_decoder"
                )
        if "plan" in guides and (guides & {"lm", "residual"} or self.chat):
            raise UserError("a plan's own decoder writes the text, so it takes no lm, residual or chat.")

    @property
    def shape(self) -> PlanShape:
        return self.plan_shape or ("bridge" if self.infill or self.plan_noise != 1 else "empirical")

    def sampling(self) -> Sampling:
        return Sampling(top_k=1) if self.greedy else Sampling(self.temperature, self.top_k, self.top_p)
