"""From the names and objects that `guides` takes to the keyword for each kind of guide."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import LogitsProcessor, LogitsProcessorList

from steerlet.arguments import GUIDES, Arguments
from steerlet.data.words import WordList, are_plain_words, plain_words, read_ban, topics
from steerlet.errors import UserError
from steerlet.generation.contract import DECODING, SCORING, has, name_of
from steerlet.generation.processors import Processor
from steerlet.guide_base.linear import LinearGuide
from steerlet.guide_base.output_shift import OutputShift
from steerlet.guide_base.saved import Guide, class_of, load_as, load_guide, manifest_of
from steerlet.guide_base.spelling import checked_weight, with_weight
from steerlet.guides.adapter import Adapter
from steerlet.guides.energy.guide import Energy
from steerlet.guides.energy.residual_lm import ResidualLM
from steerlet.guides.foreign import imported
from steerlet.guides.policy.guide import Policy
from steerlet.guides.pplm.head import Attribute
from steerlet.guides.time_control.decoder import Decoder
from steerlet.guides.time_control.encoder import Encoder
from steerlet.guides.value.guide import Value
from steerlet.guides.vector.control import ControlVector, names_a_gguf_file
from steerlet.guides.vector.guide import Vector
from steerlet.guides.voice.guide import Voice
from steerlet.guides.voice.output_layer import OutputVoice
from steerlet.imports import is_import_path
from steerlet.storage import is_export

Name = str | os.PathLike[str]
KEYWORDS = {Energy: "energy", Attribute: "attribute", Encoder: "coherence", Decoder: "plan", ResidualLM: "residual"}
#: The built-in kinds that have no keyword of their own. Importing a kind makes it known.
LINEAR = (Adapter, Vector, Voice, Policy, Value, OutputVoice)


def _export_in(text: str) -> str | None:
    """What is left of DIR[:LABEL][:WEIGHT] without its label and weight, where that is an export here or on the Hub."""
    if found := next(filter(is_export, (text.rsplit(":", cuts)[0] for cuts in range(3))), None):
        return found
    name = text.partition(":")[0]
    try:
        return name if not Path(name).exists() and manifest_of(name) else None
    except UserError:
        is_code = is_import_path(text) or is_import_path(text.rpartition(":")[0])  # The second has a weight.
        if name.startswith("runs/") or (not is_code and name.count("/") != 1 and name not in topics()):
            raise
        return None


def _is_word_list(given: Any) -> bool:
    return isinstance(given, str) and not given.endswith(".py") and (Path(given).is_file() or given in topics())


def _vector_of(first: Any, export: str | None, rest: tuple[Any, ...], a: Arguments) -> tuple[Vector, float]:
    """From "DIR[:LABEL][:WEIGHT]", or a tuple of those. Where a vector has labels, the 1 of DIR:1 is a label."""
    guide = load_as(export or first, Vector, device=a.device)
    parts = [*(first.removeprefix(export).split(":")[1:] if export else ()), *rest]
    with suppress(ValueError):
        if len(parts) > bool(guide.spec.labels):
            parts[-1] = float(parts[-1])
    weight = parts.pop() if len(parts) > bool(guide.spec.labels) and isinstance(parts[-1], float) else 1.0
    return guide.toward(":".join(map(str, parts)) if parts else None), checked_weight(weight)


def sorted_one(choice: Any, a: Arguments) -> tuple[str, Any]:
    """The keyword that takes one of `guides`, and what to give it. Only a user's own stays under `guides`."""
    first = choice[0] if isinstance(choice, tuple) else choice
    first = os.fspath(first) if isinstance(first, os.PathLike) else first
    if names_a_gguf_file(first):
        file, weight = with_weight((first, *choice[1:]) if isinstance(choice, tuple) else first)
        return "guides", (ControlVector.from_gguf(file), weight)
    export = _export_in(first) if isinstance(first, str) else None
    if export or isinstance(first, Guide):
        kind = class_of(manifest_of(export), export, a.trust_remote_code) if export else type(first)
        if keyword := next((name for known, name in KEYWORDS.items() if issubclass(kind, known)), None):
            return keyword, choice
        if issubclass(kind, Vector):
            return "guides", _vector_of(first, export, choice[1:] if isinstance(choice, tuple) else (), a)
    given, weight = with_weight((first, *choice[1:]) if isinstance(choice, tuple) else first)
    if export:
        given = load_guide(given, device=a.device, trust_remote_code=a.trust_remote_code)
    elif isinstance(given, WordList) or _is_word_list(given):
        return "words", (given, weight)
    given = imported(given)
    if isinstance(given, LogitsProcessor | LogitsProcessorList):
        return "guides", (Processor(given), weight)
    if has(given, *DECODING, *SCORING):
        return "guides", (given, weight)
    if isinstance(given, str) or callable(given):
        return "scorer", (given, weight)
    raise UserError(f"{name_of(given)} is no guide: it has none of the methods {', '.join(DECODING + SCORING)}.")


def lm_name_of(guides: list[Guide]) -> str:
    """The LM of the first of these guides that names one. A control vector names none, and alone is refused."""
    naming_guides = [guide for guide in guides if not isinstance(guide, ControlVector)]
    if naming_guides:
        return naming_guides[0].lm_name
    return guides[0].lm_name


def banned(given: Any) -> tuple[str, ...]:
    """A string or a path alone is a file. In a list, a string is a word, unless it ends in .txt or .json."""
    if isinstance(given, str | os.PathLike):
        return read_ban(os.fspath(given))
    if isinstance(given, WordList):
        return given.words
    if not isinstance(given, list | tuple | set):
        raise UserError(f"ban must be a file or a list of words, not {given!r:.80}.")
    each = ((one,) if isinstance(one, str) and not one.endswith((".txt", ".json")) else banned(one) for one in given)
    return plain_words(sorted(word for words in each for word in words)).words


def sorted_arguments(a: Arguments) -> Arguments:
    a = replace(a, words=plain_words(a.words)) if are_plain_words(a.words) else a
    found = {name: [] if name == "guides" else list(a.listed(name)) for name in GUIDES}
    for keyword, choice in (sorted_one(choice, a) for choice in a.listed("guides")):
        found[keyword].append(choice)
    a = replace(a, **found)  # type: ignore[arg-type]
    a.check(any(has(guide, *SCORING) for guide, _ in a.guides), has_trained_steering(a))
    return a


def has_trained_steering(a: Arguments) -> bool:
    return any(isinstance(guide, LinearGuide) for guide, _ in a.guides)


def trained_steering(a: Arguments) -> list[LinearGuide]:
    """The linear guides of sorted arguments, with their weights and the strength folded in."""
    strength = 1.0 if a.strength is None else a.strength
    linear = [(guide, weight * strength) for guide, weight in a.guides if isinstance(guide, LinearGuide)]
    shifts = [(guide, weight) for guide, weight in linear if isinstance(guide, OutputShift)]
    others = [guide.times(weight) for guide, weight in linear if not isinstance(guide, OutputShift)]
    return [*others, *([OutputShift.summed(shifts)] if shifts else [])]
