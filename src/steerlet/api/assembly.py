"""From sorted keywords to loaded guides, and the LM that they steer."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch

from steerlet.api.naming import banned, sorted_arguments, sorted_one, trained_steering
from steerlet.arguments import Arguments
from steerlet.data.words import WordList
from steerlet.errors import UserError
from steerlet.generation.contract import SCORING, Weighted, has, name_of
from steerlet.generation.generator import Generator, pool_size, with_sampling
from steerlet.guide_base.linear import LinearGuide
from steerlet.guide_base.saved import Guide, load_as, manifest_of
from steerlet.guide_base.spelling import with_weight
from steerlet.guides.bans.guide import Ban
from steerlet.guides.energy.guide import Energy
from steerlet.guides.energy.residual_lm import ResidualLM
from steerlet.guides.foreign import text_scorer
from steerlet.guides.pplm.choices import target_of, weighted_list
from steerlet.guides.pplm.goals import Target
from steerlet.guides.pplm.steering import ranking_guides, steering_guides
from steerlet.guides.time_control.choosing import FrozenPlanner
from steerlet.guides.time_control.coherence import Coherence
from steerlet.guides.time_control.decoder import Decoder
from steerlet.guides.time_control.encoder import Encoder
from steerlet.guides.time_control.planner import Planner
from steerlet.guides.vector.control import ControlVector
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm, mapped_lm, sharing_lms
from steerlet.lm.variants import in_precision
from steerlet.models.settings import DEFAULT_LM

#: A user's scorer of one of these names gets a number, since the built-in guides' scores go by them.
_TAKEN_NAMES = ("energy", "attribute", "words", "coherence")


def _text_scorers(choices: list[Any], **loading: Any) -> list[Weighted]:
    """The guides of the keyword `scorer`, each under a name of its own."""
    counts = Counter(_TAKEN_NAMES)
    scorers = []
    for choice in choices:
        guide, weight = with_weight(choice)
        scorer = text_scorer(guide, **loading)
        name = name_of(scorer)
        counts[name] += 1
        label = f"{name} {counts[name]}" if counts[name] > 1 else None
        scorers.append(Weighted(scorer, weight, label))
    return scorers


def _loaded(choices: list[Any], kind: type[Guide], **loading: Any) -> list[Weighted]:
    """The guides of a keyword that takes one kind of trained guide."""
    guides = []
    for choice in choices:
        guide, weight = with_weight(choice)
        guides.append(Weighted(load_as(guide, kind, **loading), weight))
    return guides


def _plan(choice: Any, arguments: Arguments, **loading: Any) -> Weighted:
    """The guide of the keyword `plan`. A decoder writes the text itself. An encoder chooses among an LM's sentences."""
    guide, weight = with_weight(choice)
    if manifest_of(guide).get("kind") == Encoder.kind:
        return Weighted(FrozenPlanner(load_as(guide, Encoder, **loading), arguments), weight)
    if arguments.lm is not None or arguments.residual or arguments.is_chat or arguments.stops:
        raise UserError(
            "a plan's own decoder writes the text, so it takes no lm, residual, chat, system or stop. "
            "An encoder, given as the plan, takes them all."
        )
    choosers = ("attribute", "words", "energy", "scorer", "coherence", "guides")
    can_choose = any(arguments.listed(keyword) for keyword in choosers)
    if (arguments.candidates or 1) > 1 and not can_choose:
        raise UserError(
            "a decoder's candidates need an energy, an attribute, words, coherence or a scorer to choose by."
        )
    return Weighted(Planner(load_as(guide, Decoder, **loading), arguments), weight)


@dataclass(frozen=True)
class _Guides:
    """All the guides of a call, loaded.

    Attributes:
        word_lists, targets: What PPLM steers toward. Its guides are built later, since they need the LM.
        scorers: Those that only score whole texts: energies, coherence, and a user's.
        others: Those with no keyword: a user's own, and then the linear guides.
        decoder: That of the plan, if it has one. It is then the LM.
    """

    word_lists: list[tuple[WordList, float]]
    bans: list[Weighted]
    targets: list[Target]
    energies: list[Weighted]
    residuals: list[Weighted]
    plans: list[Weighted]
    scorers: list[Weighted]
    others: list[Weighted]
    decoder: Decoder | None

    def default_lm(self) -> Any:
        """The LM, or its name, of the guide that depends on it most."""
        guides = [weighted.guide for weighted in self.residuals]
        guides += [target.attribute for target in self.targets]
        guides += [weighted.guide for weighted in (*self.others, *self.energies) if isinstance(weighted.guide, Guide)]
        guides += [weighted.guide.encoder for weighted in self.plans]
        if not guides:
            return DEFAULT_LM
        guides.sort(key=lambda guide: isinstance(guide, ControlVector))  # It names no LM, so it comes last.
        return getattr(guides[0], "lm", None) or guides[0].lm_name


def _load_guides(arguments: Arguments) -> _Guides:
    """The guides of sorted arguments. What is quick to read comes first, so that a mistake there is told at once."""
    loading: dict[str, Any] = {"device": arguments.device, "trust_remote_code": arguments.trust_remote_code}
    with_lm: dict[str, Any] = {**loading, "precision": arguments.precision, "lm": arguments.lm}

    word_lists = [weighted_list(choice) for choice in arguments.words]
    bans = []
    if arguments.ban:
        bans.append(Weighted(Ban(banned(arguments.ban))))
    targets = [target_of(choice, **with_lm) for choice in arguments.attribute]
    energies = _loaded(arguments.energy, Energy, **with_lm)
    residuals = _loaded(arguments.residual, ResidualLM, **loading)
    plans = [_plan(choice, arguments, **with_lm) for choice in arguments.plan]
    decoder = None
    if plans and isinstance(plans[0].guide, Planner):
        decoder = plans[0].guide.decoder

    scorers = list(energies)
    for encoder in _loaded(arguments.coherence, Encoder, **loading, lm=arguments.lm):
        coherence = Coherence(encoder.guide, decoder.marks if decoder else None)
        scorers.append(Weighted(coherence, -encoder.weight))  # A lower score is smoother.
    scorers += _text_scorers(arguments.scorer, **loading)

    others = [Weighted(guide, weight) for guide, weight in arguments.guides if not isinstance(guide, LinearGuide)]
    others += [Weighted(guide) for guide in trained_steering(arguments)]
    return _Guides(word_lists, bans, targets, energies, residuals, plans, scorers, others, decoder)


def _load_lm(arguments: Arguments, guides: _Guides) -> FrozenLM:
    """The LM that is to write."""
    lm = guides.decoder.lm if guides.decoder else arguments.lm
    if lm is None:
        lm = guides.default_lm()
    if arguments.server and (arguments.precision or arguments.compile):
        raise UserError("a server runs the LM in its own way, so it takes no precision or compile.")
    if isinstance(lm, FrozenLM):
        return lm
    if arguments.server:
        return mapped_lm(lm, arguments.trust_remote_code)
    return load_lm(
        lm, device=arguments.device, trust_remote_code=arguments.trust_remote_code, precision=arguments.precision
    )


@torch.inference_mode(False)  # Weights that were loaded in a caller's inference mode would pass no gradient.
@sharing_lms()
def assembled(arguments: Arguments) -> Generator:
    """A generator with its guides and its LM loaded. Each guide must be under its own keyword (`sorted_arguments`)."""
    if isinstance(arguments.lm, torch.nn.Module):
        arguments = replace(arguments, lm=load_lm(arguments.lm, precision=arguments.precision))
    guides = _load_guides(arguments)
    lm = _load_lm(arguments, guides)
    arguments = with_sampling(lm, [*guides.scorers, *guides.others], arguments)
    # `lm` is the one that guides were checked against. Its twin in the caller's precision does the writing.
    writing_lm = in_precision(lm, arguments.precision, bool(arguments.compile))

    can_rank = pool_size([*guides.plans, *guides.scorers, *guides.others], arguments) > 1
    steering_options = arguments
    if guides.plans:  # A plan's tags repeat in any text, so the filter of repetition would be misled.
        steering_options = replace(arguments, min_dist=0.0)
    temperature = arguments.temperature or 1.0  # 0 is greedy decoding, which divides by nothing.
    steering, ranking = steering_guides(
        lm, guides.targets, guides.word_lists, steering_options, arguments.pplm, temperature, can_rank
    )

    # Of guides with the same method, an earlier one lies nearer to the LM, and its preferences come first.
    in_order = [*guides.bans, *steering, *guides.residuals, *guides.plans, *guides.scorers, *ranking, *guides.others]
    return Generator(writing_lm, in_order, arguments, arguments.progress)


def generator(**arguments: Any) -> Generator:
    """Guides and settings, loaded and checked once. The arguments are those of `stream`."""
    return assembled(sorted_arguments(Arguments(**arguments)))


@torch.inference_mode(False)
def reward_scorer(choice: Any, lm: FrozenLM, trust_remote_code: bool = False) -> Weighted:
    """One guide, spelled as for `generate`, as a scorer of that LM's texts."""
    loading: dict[str, Any] = {"device": str(lm.device), "trust_remote_code": trust_remote_code}
    keyword, sorted_choice = sorted_one(choice, Arguments(**loading))
    if keyword == "attribute":
        return ranking_guides([target_of(sorted_choice, **loading, lm=lm)], [])[0]
    if keyword == "words":
        return ranking_guides([], [weighted_list(sorted_choice)])[0]
    guide, weight = with_weight(sorted_choice)
    if keyword == "energy":
        return Weighted(load_as(guide, Energy, **loading, lm=lm), weight)
    if keyword == "coherence":
        return Weighted(Coherence(load_as(guide, Encoder, **loading, lm=lm), None), -weight)
    if keyword == "scorer":
        return Weighted(text_scorer(guide, **loading), weight)
    if keyword != "guides" or not has(guide, *SCORING):
        raise UserError(
            f"{choice} scores no text, so it cannot be a reward. Give a head and its label, an energy, a word list, a "
            "Hugging Face classifier, or package.module:function."
        )
    return Weighted(guide, weight)
