"""The keywords of `generate`, and what can be checked of them with no model. This imports no torch."""

from dataclasses import dataclass, fields
from typing import Any

from steerlet.errors import UserError
from steerlet.generation.options import Options
from steerlet.guides.pplm.settings import Pplm, SteeringOptions
from steerlet.guides.time_control.settings import PlanOptions

#: The keywords that name guides. Each takes one, or a list.
GUIDES = ("guides", "plan", "attribute", "words", "residual", "energy", "coherence", "scorer")


@dataclass(frozen=True, kw_only=True)
class AllOptions(PlanOptions, SteeringOptions, Options):
    """How to generate."""

    def __post_init__(self) -> None:
        for kind in (Options, SteeringOptions, PlanOptions):
            kind.__post_init__(self)


@dataclass(frozen=True, kw_only=True)
class Arguments(AllOptions):
    """All the keywords of `generate`: the options, the LM and the guides. `stream` documents them."""

    lm: Any = None
    guides: Any = None
    plan: Any = None
    attribute: Any = None
    words: Any = None
    residual: Any = None
    energy: Any = None
    coherence: Any = None
    scorer: Any = None
    ban: Any = None
    pplm: Pplm | None = None
    device: str | None = None
    trust_remote_code: bool = False
    progress: bool = True

    def listed(self, name: str) -> list[Any]:
        """What a keyword was given, as a list."""
        value = getattr(self, name)
        if value is None:
            return []
        if type(value) is list:  # A LogitsProcessorList is a subclass of list, and one guide.
            return value
        return [value]

    def _has_any(self, *keywords: str) -> bool:
        return any(self.listed(keyword) for keyword in keywords)

    def _check_steering(self, has_trained_steering: bool) -> None:
        pplm = self.pplm
        if not isinstance(pplm, Pplm | None):
            raise UserError("pplm must be a Pplm, as in pplm=steerlet.Pplm(stepsize=0.03).")
        if pplm and pplm.stepsize is not None and self.strength is not None:
            raise UserError("pplm.stepsize turns the automatic strength off. Give it or strength, not both.")
        has_pplm_settings = pplm not in (None, Pplm())
        if has_pplm_settings and self.method != "pplm":
            raise UserError("weighted decoding has no use for the pplm settings. Leave them out.")

        has_unused_strength = self.strength and not has_trained_steering
        needs_a_goal = has_unused_strength or has_pplm_settings or self.method != "pplm"
        if needs_a_goal and not self._has_any("attribute", "words"):
            raise UserError("there is nothing to steer toward. Give an attribute or words.")

    def _check_plan(self) -> None:
        plans = self.listed("plan")
        if len(plans) > 1:
            raise UserError("a text follows one plan, so it takes no second plan.")
        for field in fields(PlanOptions):
            if not plans and getattr(self, field.name) != field.default:
                raise UserError(
                    f"{field.name} needs a decoder or an encoder: --plan DIR. Train one with --config bridge_encoder"
                )

    def check(self, has_other_scorers: bool = False, has_trained_steering: bool = False) -> None:
        """Refuse what contradicts, or what the guides would leave without effect. `guides` must have been sorted."""
        self._check_steering(has_trained_steering)
        can_choose = has_other_scorers or self._has_any("attribute", "words", "energy", "scorer", "coherence", "plan")
        if (self.candidates or 1) > 1 and not can_choose:
            raise UserError(
                "candidates need an energy, an attribute, words, coherence or a scorer to choose by. "
                "Or ask for more samples."
            )
        self._check_plan()
