"""From sorted keywords to loaded guides, and the LM that they steer."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from steerlet.api.naming import banned, sorted_arguments, sorted_one, trained_steering
from steerlet.arguments import Arguments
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


def _text_scorers(choices: list[Any], **loading: Any) -> Iterator[Weighted]:
    seen = Counter(["energy", "attribute", "words", "coherence"])  # These names are the built-in guides'.
    for given, weight in map(with_weight, choices):
        scorer = text_scorer(given, **loading)
        seen[name := name_of(scorer)] += 1
        yield Weighted(scorer, weight, f"{name} {seen[name]}" if seen[name] > 1 else None)


def _plan(choice: Any, a: Arguments, **loading: Any) -> Weighted:
    """A decoder writes the text itself, and an encoder chooses among another LM's sentences."""
    given, weight = with_weight(choice)
    if manifest_of(given).get("kind") == Encoder.kind:
        return Weighted(FrozenPlanner(load_as(given, Encoder, **loading), a), weight)
    if a.lm is not None or a.residual or a.is_chat or a.stops:
        raise UserError(
            "a plan's own decoder writes the text, so it takes no lm, residual, chat, system or stop. "
            "An encoder, given as the plan, takes them all."
        )
    others = a.attribute or a.words or a.energy or a.scorer or a.coherence or a.guides
    if (a.candidates or 1) > 1 and not others:
        raise UserError(
            "a decoder's candidates need an energy, an attribute, words, coherence or a scorer to choose by."
        )
    return Weighted(Planner(load_as(given, Decoder, **loading), a), weight)


@torch.inference_mode(False)
@sharing_lms()
def assembled(a: Arguments) -> Generator:
    """`a` is sorted. What is quick to check comes first, and the LM last."""
    loading: dict[str, Any] = {"device": a.device, "trust_remote_code": a.trust_remote_code}
    a = replace(a, lm=load_lm(a.lm, precision=a.precision)) if isinstance(a.lm, torch.nn.Module) else a
    given_lm, precision = a.lm, a.precision

    def loaded(choices: list[Any], kind: type[Guide], **own: Any) -> list[Weighted]:
        return [Weighted(load_as(one, kind, **loading, **own), weight) for one, weight in map(with_weight, choices)]

    lists, bans = list(map(weighted_list, a.words)), [Weighted(Ban(banned(a.ban)))] if a.ban else []
    targets = [target_of(choice, **loading, precision=precision, lm=given_lm) for choice in a.attribute]
    energies, residuals = loaded(a.energy, Energy, precision=precision, lm=given_lm), loaded(a.residual, ResidualLM)
    plans = [_plan(choice, a, **loading, precision=precision, lm=given_lm) for choice in a.plan]
    decoder = next((one.guide.decoder for one in plans if isinstance(one.guide, Planner)), None)
    scorers = [
        *energies,
        *(
            Weighted(Coherence(x.guide, decoder.marks if decoder else None), -x.weight)
            for x in loaded(a.coherence, Encoder, lm=given_lm)
        ),
        *_text_scorers(a.scorer, **loading),
    ]
    own = [Weighted(guide, weight) for guide, weight in a.guides if not isinstance(guide, LinearGuide)]
    own += map(Weighted, trained_steering(a))

    lm = decoder.lm if decoder else a.lm
    if lm is None:  # That of the guide that depends on it most
        guides = [*(one.guide for one in residuals), *(one.attribute for one in targets)]
        guides += [one.guide for one in (*own, *energies) if isinstance(one.guide, Guide)]
        guides += [one.guide.encoder for one in plans]
        guides.sort(key=lambda guide: isinstance(guide, ControlVector))  # It names no LM, so it comes last.
        lm = next((getattr(guide, "lm", None) or guide.lm_name for guide in guides), DEFAULT_LM)
    if a.server and (a.precision or a.compile):
        raise UserError("a server runs the LM in its own way, so it takes no precision or compile.")
    if not isinstance(lm, FrozenLM):
        lm = mapped_lm(lm, a.trust_remote_code) if a.server else load_lm(lm, **loading, precision=precision)
    a = with_sampling(lm, [*scorers, *own], a)
    can_rank, writing = pool_size([*plans, *scorers, *own], a) > 1, in_precision(lm, a.precision, bool(a.compile))
    options = replace(a, min_dist=0.0) if plans else a  # A plan's marks repeat, whatever the text.
    steers, ranking = steering_guides(lm, targets, lists, options, a.pplm, a.temperature or 1.0, can_rank)
    return Generator(writing, [*bans, *steers, *residuals, *plans, *scorers, *ranking, *own], a, a.progress)


def generator(**arguments: Any) -> Generator:
    """Guides and settings, loaded and checked once. The arguments are those of `stream`."""
    return assembled(sorted_arguments(Arguments(**arguments)))


@torch.inference_mode(False)
def reward_scorer(choice: Any, lm: FrozenLM, trust_remote_code: bool = False) -> Weighted:
    """One guide, spelled as for `generate`, as a scorer of that LM's texts."""
    loading: dict[str, Any] = {"device": str(lm.device), "trust_remote_code": trust_remote_code}
    keyword, given = sorted_one(choice, Arguments(**loading))
    if keyword == "attribute":
        return ranking_guides([target_of(given, **loading, lm=lm)], [])[0]
    if keyword == "words":
        return ranking_guides([], [weighted_list(given)])[0]
    guide, weight = with_weight(given)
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
