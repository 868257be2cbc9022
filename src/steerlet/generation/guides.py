"""From the ways in which a caller may name guides, to loaded guides and the LM that they serve."""

import math
import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

from steerlet.console import notice
from steerlet.data.words import WordList, read_words
from steerlet.errors import UserError
from steerlet.generation.scorers import Coherence, TextScorer, Weighted
from steerlet.generation.steering.goals import Bag, Bags, Target, Targets
from steerlet.keys import digest
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm, sharing_lms
from steerlet.lm.pretrained import weights_fingerprint
from steerlet.lm.settings import DEFAULT_LM, Precision, held_in
from steerlet.models.attribute import Attribute
from steerlet.models.classifier import Classifier
from steerlet.models.decoder import Decoder
from steerlet.models.encoder import Encoder
from steerlet.models.energy import Energy
from steerlet.models.guides import Guide, load_as
from steerlet.models.residual_lm import ResidualLM
from steerlet.storage import is_export

Name = str | os.PathLike[str]
# "DIR:LABEL[:WEIGHT]", or (guide, label) or (guide, label, weight)
AttributeChoice = str | tuple[Name | Guide, str] | tuple[Name | Guide, str, float]
# "FILE_OR_TOPIC[:WEIGHT]", or (list, weight)
WordsChoice = Name | WordList | tuple[Name | WordList, float]


class GuideArguments(TypedDict, total=False):
    lm: Name | FrozenLM | None
    plan: Name | Guide | None
    attribute: AttributeChoice | list[AttributeChoice] | None
    words: WordsChoice | list[WordsChoice] | None
    residual: Name | Guide | None
    energy: Name | Guide | tuple[Name | Guide, float] | None
    coherence: Name | Guide | tuple[Name | Guide, float] | None
    scorer: Any
    device: str | None
    trust_remote_code: bool


@dataclass(frozen=True)
class Guides:
    """`targets` are the heads that can steer this LM. All of them, and those that cannot, are among the `scorers`."""

    lm: FrozenLM
    plan: Decoder | None
    residual: ResidualLM | None
    energy: Energy | None
    bags: Bags
    targets: Targets
    scorers: list[Weighted]

    @property
    def steers(self) -> bool:
        return bool(self.bags.steering.members or self.targets.members)

    @property
    def has_goals(self) -> bool:
        return any(isinstance(one.scorer, Bags | Targets) for one in self.scorers)

    def fingerprints(self) -> dict[str, str]:
        """Of the weights and words that decide the text. Stopped jobs hold them, so a new one needs a new name."""
        heads = [target.attribute.head for target in self.targets.members]
        networks = [self.energy and self.energy.network, self.plan and self.plan.conditioning, *heads]
        weights = [weights_fingerprint(network.parameters()) for network in networks if network]
        lms = [self.lm.fingerprint, self.residual and self.residual.second.fingerprint]
        rankers = []
        for scorer in (one.scorer for one in self.scorers):
            if isinstance(scorer, Targets):
                rankers += [weights_fingerprint(target.attribute.head.parameters()) for target in scorer.members]
            elif isinstance(scorer, Coherence):
                rankers.append(scorer.encoder.fingerprint)
            elif isinstance(scorer, TextScorer) and scorer.network:
                rankers.append(weights_fingerprint(scorer.network.parameters()))
        words = [bag.listed.words for bag in self.bags.members]
        return {"weights": digest([lms, weights, words]), "rankers": digest(rankers)}


def split_weight(text: str) -> tuple[str, float]:
    """`name:2` is ("name", 2.0), and `name` is ("name", 1.0)."""
    name, colon, last = text.rpartition(":")
    try:
        return (name, float(last)) if colon else (text, 1.0)
    except ValueError:
        return text, 1.0


def _checked(weight: float) -> float:
    if not math.isfinite(weight):
        raise UserError(f"a guide's weight is {weight}, but must be a number: above 0 for toward, below 0 for away.")
    return weight


def _with_weight(choice: Any) -> tuple[Any, float]:
    is_text = isinstance(choice, str) and not Path(choice).exists()
    given, weight = choice if isinstance(choice, tuple) else split_weight(choice) if is_text else (choice, 1.0)
    return given, _checked(weight)


def _target(choice: AttributeChoice, loading: dict[str, Any]) -> Target:
    parts: tuple[Any, ...] = choice if isinstance(choice, tuple) else ()
    if isinstance(choice, Attribute):
        raise UserError(
            f"give a head with its label, as (head, LABEL). The labels are: {', '.join(choice.spec.labels)}."
        )
    if not parts:
        text = str(choice)
        rest, weight = split_weight(text)
        if ":" not in rest or Path(rest).exists():  # In DIR:1, the number is the label.
            rest, weight = text, 1.0
        name, colon, label = rest.rpartition(":")
        parts = (name, label, weight) if colon and not Path(rest).exists() else (rest, "")
    if parts[1] and is_export(parts[1]) and not is_export(parts[0]):
        raise UserError(f"the head's folder comes first, and then its label: {parts[1]}:{parts[0]}")
    if not parts[1] and isinstance(parts[0], str) and "/" not in parts[0] and not Path(parts[0]).exists():
        raise UserError(f"{parts[0]} does not exist. Give a head's folder and its label, as in runs/mood:positive.")
    attribute = load_as(parts[0], Attribute, **loading)
    if not parts[1]:
        raise UserError(f"name a label, as in {parts[0]}:LABEL. The labels are: {', '.join(attribute.spec.labels)}.")
    return Target(attribute, attribute.index(str(parts[1])), _checked(parts[2] if len(parts) > 2 else 1.0))


def weighted_list(choice: WordsChoice) -> tuple[WordList, float]:
    given, weight = _with_weight(choice)
    return given if isinstance(given, WordList) else read_words(str(given)), weight


def _text_scorers(choices: list[Any], loading: dict[str, Any]) -> list[Weighted]:
    found, names = [], Counter(["energy", "attribute", "words", "coherence"])
    for given, weight in map(_with_weight, choices):
        if isinstance(given, str | os.PathLike):
            name, colon, label = str(given).rpartition(":")
            has_label = colon and not Path(given).exists()
            classifier = Classifier(name if has_label else str(given), **loading)
            scorer = TextScorer.of_classifier(classifier, label if has_label else None)
        else:
            scorer = TextScorer.of(given)
        names[scorer.kind] += 1
        repeat = names[scorer.kind]
        found.append(Weighted(replace(scorer, kind=f"{scorer.kind} {repeat}") if repeat > 1 else scorer, weight))
    return found


def _listed(choices: Any) -> list[Any]:
    return [] if choices is None else choices if isinstance(choices, list) else [choices]


def _steering(targets: list[Target], lm: FrozenLM, can_rank: bool) -> list[Target]:
    """A head reads one LM's states. It can still rank another's candidates, through their text."""
    own = []
    for target in targets:
        if target.attribute.spec.fingerprint == lm.fingerprint or not can_rank:
            target.attribute.serve(lm)
            own.append(target)
        else:
            notice(f"A head reads the states of {target.attribute.spec.lm}, not {lm.name}. It ranks, but cannot steer.")
    return own


@sharing_lms()
def gather(
    lm: Name | FrozenLM | None = None,
    plan: Any = None,
    attribute: Any = None,
    words: Any = None,
    residual: Any = None,
    energy: Any = None,
    coherence: Any = None,
    scorer: Any = None,
    can_rank: bool = False,
    precision: Precision | None = None,
    **loading: Any,
) -> Guides:
    """What is quick to check comes first, and the LM last. `precision` is that of the LM that writes."""
    writing = {**loading, "precision": held_in(precision)}
    lists = [weighted_list(choice) for choice in _listed(words)]
    targets = [_target(choice, writing) for choice in _listed(attribute)]
    scorers = []
    if energy is not None:
        energy, weight = _with_weight(energy)
        scorers.append(Weighted(energy := load_as(energy, Energy, **writing), weight))
    residual = None if residual is None else load_as(residual, ResidualLM, **loading)
    plan = None if plan is None else load_as(plan, Decoder, **writing)
    if coherence is not None:
        coherence, weight = _with_weight(coherence)
        scorers.append(Weighted(Coherence(load_as(coherence, Encoder, **loading), plan and plan.marks), -weight))
    scorers += _text_scorers(_listed(scorer), loading)

    if plan:
        lm = plan.lm
    elif lm is None and (residual or targets):
        lm = residual.lm_name if residual else targets[0].attribute.lm
    elif lm is None:
        lm = (energy.lm or energy.lm_name) if energy else DEFAULT_LM
    if not isinstance(lm, FrozenLM):
        lm = load_lm(lm, **writing)
    if residual and residual.spec.fingerprint != lm.fingerprint:
        raise UserError(
            f"this residual LM was trained beside {residual.spec.lm}, and {lm.name} is another model. Train one: "
            f"steerlet train --config residual_lm --model.lm {lm.name} --data.source YOUR_TEXTS"
        )
    targets = [target for target in targets if target.weight]
    steering = _steering(targets, lm, can_rank)
    if energy and energy.spec.fingerprint != lm.fingerprint:
        notice(
            f"This energy was trained against {energy.spec.lm}, and {lm.name} is another model. "
            "It scores the text all the same; one trained against this LM would do better."
        )
    bags = Bags([Bag.of(listed, weight, lm, can_rank) for listed, weight in lists if weight])
    scorers += [Weighted(group) for group in (Targets(targets), bags) if group.members]
    return Guides(lm, plan, residual, energy, bags, Targets(steering), scorers)
