"""Guides that a server loads once, and gives other weights for each request."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from steerlet.api.assembly import assembled
from steerlet.api.naming import KEYWORDS, banned, sorted_arguments, sorted_one
from steerlet.arguments import GUIDES, Arguments
from steerlet.data.words import WordList
from steerlet.errors import UserError
from steerlet.generation.generator import Generator
from steerlet.guide_base.saved import load_as
from steerlet.guide_base.spelling import spelled, with_weight
from steerlet.guides.foreign import text_scorer
from steerlet.guides.pplm.choices import target_of, weighted_list
from steerlet.lm.loading import sharing_lms


class Reweighable:
    """Guides that are loaded once, and generators with other weights for them. The arguments are those of `stream`.

    Attributes:
        weights: Each guide's own, by its name: that of its folder or file, with a head's or a vector's label.
    """

    @sharing_lms()
    def __init__(self, **arguments: Any) -> None:
        a = Arguments(**{**arguments, "progress": False})
        loading: dict[str, Any] = {"device": a.device, "trust_remote_code": a.trust_remote_code}
        held = {**loading, "precision": a.precision}
        self.weights: dict[str, float] = {}
        self._loaded: dict[str, tuple[str, tuple[Any, ...]]] = {}
        given = [(keyword, choice) for keyword in GUIDES for choice in a.listed(keyword)]
        for keyword, choice in given:
            name = Path(spelled(with_weight(choice)[0])).name.removesuffix(".txt").removesuffix(".gguf")
            keyword, choice = sorted_one(choice, a) if keyword == "guides" else (keyword, choice)
            if keyword == "attribute":
                target = target_of(choice, **held)
                parts: tuple[Any, ...] = (target.attribute, target.attribute.labels[target.label])
                name, weight = f"{name.partition(':')[0]}:{parts[1]}", target.weight
            else:
                one, weight = weighted_list(choice) if keyword == "words" else with_weight(choice)
                if kind := next((kind for kind, known in KEYWORDS.items() if known == keyword), None):
                    one = load_as(one, kind, **held)
                parts = (text_scorer(one, **loading) if keyword == "scorer" else one,)
            if name in self.weights:
                raise UserError(f"two guides are named {name}. Rename the folder or file of one.")
            self.weights[name], self._loaded[name] = weight, (keyword, parts)
        self._arguments = replace(a, ban=a.ban and WordList("ban", banned(a.ban)))
        lm = self.generator({}).lm
        self._arguments = replace(
            self._arguments, lm=None if any(x == "plan" for x, _ in self._loaded.values()) else lm.origin or lm
        )

    def generator(self, weights: Mapping[str, float], **options: Any) -> Generator:
        found: dict[str, Any] = {keyword: [] for keyword in GUIDES}
        for name, (keyword, parts) in self._loaded.items():
            found[keyword].append((*parts, weights.get(name, self.weights[name])))
        return assembled(sorted_arguments(replace(self._arguments, **found, **options)))
