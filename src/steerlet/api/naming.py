"""From the names and objects that `guides` takes to the keyword for each kind of guide."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from transformers import LogitsProcessor, LogitsProcessorList

from steerlet.api.kinds import import_built_in_kinds
from steerlet.arguments import GUIDES, Arguments
from steerlet.data.words import WordList, are_plain_words, plain_words, read_ban, topics
from steerlet.errors import UserError
from steerlet.generation.contract import DECODING, SCORING, has, name_of
from steerlet.generation.processors import Processor
from steerlet.guide_base.linear import LinearGuide
from steerlet.guide_base.output_shift import OutputShift
from steerlet.guide_base.saved import Guide, class_of, load_guide, manifest_of
from steerlet.guide_base.spelling import spelling_of, split_weight, with_weight
from steerlet.guides.energy.guide import Energy
from steerlet.guides.energy.residual_lm import ResidualLM
from steerlet.guides.foreign import imported
from steerlet.guides.pplm.head import Attribute
from steerlet.guides.time_control.decoder import Decoder
from steerlet.guides.time_control.encoder import Encoder
from steerlet.guides.vector.control import ControlVector, names_a_gguf_file
from steerlet.guides.vector.guide import Vector
from steerlet.imports import is_import_path
from steerlet.storage import is_export

Name = str | os.PathLike[str]
#: The kinds of guide that have a keyword of their own. All others go under `guides`.
KEYWORDS = {Energy: "energy", Attribute: "attribute", Encoder: "coherence", Decoder: "plan", ResidualLM: "residual"}

import_built_in_kinds()


class Sorted(NamedTuple):
    """The keyword of `generate` that takes a guide, and what to give that keyword."""

    keyword: str
    choice: Any


def _export_named(text: str) -> str | None:
    """The export, here or on the Hub, that DIR[:LABEL][:WEIGHT] names. None if the text may name something else."""
    name = spelling_of(text).guide
    if is_export(name):
        return name
    if Path(name).exists():
        return None
    try:
        manifest_of(name)
    except UserError:
        is_code = is_import_path(split_weight(text)[0])
        may_be_a_hub_model = name.count("/") == 1
        if name.startswith("runs/") or not (is_code or may_be_a_hub_model or name in topics()):
            raise
        return None
    return name


def _is_word_list(guide: Any) -> bool:
    if isinstance(guide, WordList):
        return True
    if not isinstance(guide, str) or guide.endswith(".py"):
        return False
    return Path(guide).is_file() or guide in topics()


def _sorted_trained(choice: Any, arguments: Arguments) -> Sorted:
    """A guide that was trained here, by its name or already loaded."""
    spelling = spelling_of(choice)
    guide = spelling.guide
    if isinstance(guide, Guide):
        kind = type(guide)
    else:
        kind = class_of(manifest_of(guide), guide, arguments.trust_remote_code)
    for known_kind, keyword in KEYWORDS.items():
        if issubclass(kind, known_kind):
            return Sorted(keyword, choice)

    if not isinstance(guide, Guide):
        guide = load_guide(guide, device=arguments.device, trust_remote_code=arguments.trust_remote_code)
    if isinstance(guide, Vector):
        label, weight = spelling.label_and_weight(needs_label=bool(guide.spec.labels))
        return Sorted("guides", (guide.toward(label), weight))
    label, weight = spelling.label_and_weight(needs_label=False)
    if label is not None:
        raise UserError(f"{guide.title} takes no label, and {label!r} is no weight. Give it as DIR or DIR:WEIGHT.")
    return _sorted_object(guide, weight)


def _sorted_object(guide: Any, weight: float) -> Sorted:
    """A guide by what it can do. A text that is left here names a model on the Hub."""
    if isinstance(guide, LogitsProcessor | LogitsProcessorList):
        return Sorted("guides", (Processor(guide), weight))
    if has(guide, *DECODING, *SCORING):
        return Sorted("guides", (guide, weight))
    if isinstance(guide, str) or callable(guide):
        return Sorted("scorer", (guide, weight))
    raise UserError(f"{name_of(guide)} is no guide: it has none of the methods {', '.join(DECODING + SCORING)}.")


def _with_paths_as_text(choice: Any) -> Any:
    if isinstance(choice, tuple):
        return (_with_paths_as_text(choice[0]), *choice[1:])
    if isinstance(choice, os.PathLike):
        return os.fspath(choice)
    return choice


def sorted_one(choice: Any, arguments: Arguments) -> Sorted:
    """The keyword that takes one of `guides`. Under `guides` itself stay those with no keyword, as (guide, weight)."""
    choice = _with_paths_as_text(choice)
    first = choice[0] if isinstance(choice, tuple) else choice
    if names_a_gguf_file(first):
        file, weight = with_weight(choice)
        return Sorted("guides", (ControlVector.from_gguf(file), weight))
    if isinstance(first, Guide) or (isinstance(first, str) and _export_named(first)):
        return _sorted_trained(choice, arguments)
    guide, weight = with_weight(choice)
    if _is_word_list(guide):
        return Sorted("words", (guide, weight))
    return _sorted_object(imported(guide), weight)


def lm_name_of(guides: list[Guide]) -> str:
    """The LM of the first of these guides that names one. A control vector names none, and alone is refused."""
    naming_guides = [guide for guide in guides if not isinstance(guide, ControlVector)]
    if naming_guides:
        return naming_guides[0].lm_name
    return guides[0].lm_name


def banned(ban: Any) -> tuple[str, ...]:
    """The words and phrases of a `ban`.

    A string or a path alone is a file. In a list, a string is a word, unless it ends in .txt or .json.
    """
    if isinstance(ban, str | os.PathLike):
        return read_ban(os.fspath(ban))
    if isinstance(ban, WordList):
        return ban.words
    if not isinstance(ban, list | tuple | set):
        raise UserError(f"ban must be a file or a list of words, not {ban!r:.80}.")
    words: list[str] = []
    for item in ban:
        if isinstance(item, str) and not item.endswith((".txt", ".json")):
            words.append(item)
        else:
            words += banned(item)
    return plain_words(sorted(words)).words


def sorted_arguments(arguments: Arguments) -> Arguments:
    """The arguments, checked, with each of `guides` under the keyword for its kind, and every such keyword a list."""
    if are_plain_words(arguments.words):
        arguments = replace(arguments, words=plain_words(arguments.words))
    by_keyword: dict[str, Any] = {keyword: list(arguments.listed(keyword)) for keyword in GUIDES}
    by_keyword["guides"] = []
    for unsorted in arguments.listed("guides"):
        keyword, choice = sorted_one(unsorted, arguments)
        by_keyword[keyword].append(choice)
    arguments = replace(arguments, **by_keyword)

    has_other_scorers = any(has(guide, *SCORING) for guide, _ in arguments.guides)
    arguments.check(has_other_scorers, has_trained_steering(arguments))
    return arguments


def has_trained_steering(arguments: Arguments) -> bool:
    """Whether sorted arguments hold a linear guide, such as a vector or an adapter."""
    return any(isinstance(guide, LinearGuide) for guide, _ in arguments.guides)


def trained_steering(arguments: Arguments) -> list[LinearGuide]:
    """The linear guides of sorted arguments, with their weights and the strength folded in."""
    strength = 1.0 if arguments.strength is None else arguments.strength
    scaled = []
    shifts = []
    for guide, weight in arguments.guides:
        if isinstance(guide, OutputShift):
            shifts.append((guide, weight * strength))
        elif isinstance(guide, LinearGuide):
            scaled.append(guide.times(weight * strength))
    if shifts:  # Together they need only one change to the output layer.
        scaled.append(OutputShift.summed(shifts))
    return scaled
