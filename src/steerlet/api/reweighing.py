"""Guides that a server loads once, and gives other weights for each request."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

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


class _Loaded(NamedTuple):
    """A loaded guide, as its `keyword` takes it: `(*guide_and_label, weight)`."""

    name: str
    keyword: str
    guide_and_label: tuple[Any, ...]
    weight: float


def _name_of(choice: Any) -> str:
    """The name of a guide's folder or file, with any label."""
    guide, _ = with_weight(choice)
    return Path(spelled(guide)).name.removesuffix(".txt").removesuffix(".gguf")


def _load(keyword: str, choice: Any, arguments: Arguments) -> _Loaded:
    loading: dict[str, Any] = {"device": arguments.device, "trust_remote_code": arguments.trust_remote_code}
    name = _name_of(choice)
    if keyword == "guides":
        keyword, choice = sorted_one(choice, arguments)

    if keyword == "attribute":
        target = target_of(choice, **loading, precision=arguments.precision)
        label = target.attribute.labels[target.label]
        folder = name.partition(":")[0]
        return _Loaded(f"{folder}:{label}", keyword, (target.attribute, label), target.weight)
    if keyword == "words":
        words, weight = weighted_list(choice)
        return _Loaded(name, keyword, (words,), weight)

    guide, weight = with_weight(choice)
    if keyword == "scorer":
        guide = text_scorer(guide, **loading)
    for kind, keyword_of_kind in KEYWORDS.items():
        if keyword == keyword_of_kind:
            guide = load_as(guide, kind, **loading, precision=arguments.precision)
    return _Loaded(name, keyword, (guide,), weight)


class Reweighable:
    """Guides that are loaded once, and generators with other weights for them. The arguments are those of `stream`.

    Attributes:
        weights: Each guide's weight as it was given, by its name: that of its folder or file, with any label.
    """

    @sharing_lms()
    def __init__(self, **keywords: Any) -> None:
        keywords["progress"] = False
        arguments = Arguments(**keywords)
        self.weights: dict[str, float] = {}
        self._guides: list[_Loaded] = []
        for keyword in GUIDES:
            for choice in arguments.listed(keyword):
                loaded = _load(keyword, choice, arguments)
                if loaded.name in self.weights:
                    raise UserError(f"two guides are named {loaded.name}. Rename the folder or file of one.")
                self.weights[loaded.name] = loaded.weight
                self._guides.append(loaded)

        # The ban's file and the LM are read once too.
        if arguments.ban:
            arguments = replace(arguments, ban=WordList("ban", banned(arguments.ban)))
        self._arguments = arguments
        lm = self.generator({}).lm
        if any(loaded.keyword == "plan" for loaded in self._guides):  # A plan's decoder is the LM, and takes no other.
            self._arguments = replace(arguments, lm=None)
        else:
            self._arguments = replace(arguments, lm=lm.origin or lm)

    def generator(self, weights: Mapping[str, float], **options: Any) -> Generator:
        """A generator with these weights, by name. A guide that is not named keeps its own."""
        by_keyword: dict[str, Any] = {keyword: [] for keyword in GUIDES}
        for loaded in self._guides:
            weight = weights.get(loaded.name, loaded.weight)
            by_keyword[loaded.keyword].append((*loaded.guide_and_label, weight))
        return assembled(sorted_arguments(replace(self._arguments, **by_keyword, **options)))
