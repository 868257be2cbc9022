"""Evaluation from Python: the experiments of the paper that a guide's kind comes from."""

import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch

from steerlet.console import notice, quiet_repeats
from steerlet.data.settings import ReadSettings
from steerlet.errors import UserError
from steerlet.evaluation.order import evaluate_encoders
from steerlet.evaluation.perplexity import Entry, evaluate_energy
from steerlet.evaluation.report import Report
from steerlet.evaluation.settings import DecoderProtocol, EncoderProtocol, EnergyProtocol, Protocol
from steerlet.evaluation.source import Source
from steerlet.evaluation.steering import evaluate_steering
from steerlet.evaluation.structure import evaluate_decoders
from steerlet.generation.guides import Name
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm, sharing_lms
from steerlet.lm.settings import held_in
from steerlet.models.attribute import Attribute
from steerlet.models.decoder import Decoder
from steerlet.models.encoder import Encoder
from steerlet.models.energy import Energy
from steerlet.models.guides import Guide, load, load_as, manifest_of
from steerlet.models.residual_lm import ResidualLM
from steerlet.storage import is_export, local_path

_PROTOCOLS: dict[type, Any] = {Energy: EnergyProtocol, Encoder: EncoderProtocol, Decoder: DecoderProtocol}


def _protocol(kind: Any, settings: dict[str, Any], unused: dict[str, Any]) -> Any:
    known = {field.name for field in fields(kind)}
    if strays := [*(settings.keys() - known), *(name for name, value in unused.items() if value)]:
        raise UserError(
            f"{min(strays)} is no setting for this kind of guide. Its settings are: {', '.join(sorted(known))}."
        )
    return kind(**settings)


def _entry(name: str, given: Any, **loading: Any) -> Entry:
    manifest = manifest_of(given) if isinstance(given, Guide) or is_export(given) else {}
    is_lm = not isinstance(given, Guide) and manifest.get("kind", "language_model") == "language_model"
    model: Any = given if isinstance(given, Guide | FrozenLM) else (load_lm if is_lm else load)(given, **loading)
    model = model if isinstance(model, FrozenLM | ResidualLM) else load_as(model, Energy)
    return Entry(name, model, manifest.get("training", {}).get("best_step"))


@sharing_lms()
def run_evaluation(
    guide: Name | Guide | None = None,
    *,
    words: Sequence[Any] = (),
    targets: Sequence[str] = (),
    fine_tuned: Sequence[Name] = (),
    compare: Sequence[Any] = (),
    prompts: Sequence[str] | None = None,
    source: str | None = None,
    reading: ReadSettings | None = None,
    lm: Name | FrozenLM | None = None,
    device: str | None = None,
    **settings: Any,
) -> Report | None:
    """None on every rank but the first."""
    if (guide is None) == (not words):
        raise UserError("give either a guide's folder or --words.")
    if device is None and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    loading: dict[str, Any] = {"device": device}
    if guide is not None and manifest_of(guide).get("kind", getattr(guide, "kind", None)) == Energy.kind:
        loading["precision"] = held_in(settings.get("precision", EnergyProtocol.precision))
    loaded = guide if guide is None or isinstance(guide, Guide) else load(guide, **loading)
    if isinstance(loaded, ResidualLM):
        raise UserError(f"a residual LM is measured beside an energy: steerlet evaluate ENERGY --compare {guide}")
    is_rank_of_many = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if is_rank_of_many and not isinstance(loaded, Energy):
        raise UserError("only an energy's evaluation is spread over ranks. Start this one without torchrun.")
    if loaded is None or isinstance(loaded, Attribute):
        protocol = _protocol(Protocol, settings, {"compare": compare})
        corpus = (
            None if source is None else Source(source, reading, loaded.manifest.get("training", {}) if loaded else {})
        )
        return evaluate_steering(loaded, words, targets, fine_tuned, prompts, corpus, lm, device, protocol)

    unused = {
        "target": targets,
        "fine_tuned": fine_tuned,
        "prompts": prompts,
        "lm": not isinstance(loaded, Energy) and lm,
    }
    protocol = _protocol(_PROTOCOLS[type(loaded)], settings, unused)
    corpus = Source(source, reading, loaded.manifest.get("training", {}))
    names = [
        str(one) if isinstance(one, str | os.PathLike) else f"guide {number}"
        for number, one in enumerate([guide, *compare], 1)
    ]
    named = dict(zip(names, [loaded, *compare], strict=True))
    if isinstance(loaded, Encoder):
        encoders = {name: load_as(one, Encoder, device=device) for name, one in named.items()}
        return evaluate_encoders(encoders, corpus, protocol, device)
    if isinstance(loaded, Decoder):
        return evaluate_decoders(
            {k: load_as(one, Decoder, device=device) for k, one in named.items()}, corpus, protocol
        )
    own = lm if lm is None or isinstance(lm, FrozenLM) else load_lm(lm, **loading)
    return evaluate_energy([_entry(name, one, **loading) for name, one in named.items()], corpus, protocol, own, device)


def evaluate(
    guide: Name | Guide | None = None, *, report: str | os.PathLike[str] | None = None, **arguments: Any
) -> list[dict[str, Any]]:
    """Give the rows of every table, each with its `table`'s name.

    Args:
        guide: A head, an energy, an encoder or a decoder. Or give `words`, a list of word lists.
        report: Where to write an HTML report.
        compare: Other guides of the same kind for the same tables; beside an energy, LMs and residual LMs too.
        source: The corpus, which `reading` says how to read. By default the guide's own, or for a head none.
        targets: A head's "LABEL[:WEIGHT]" to steer to. By default both poles of a sentiment, or away from toxic.
        fine_tuned: An LM for each target, fine-tuned on it.
        prompts: For steering. By default the paper's prefixes.
        lm: The LM to steer or resample. By default the guide's.
        arguments: The command's other flags, such as samples, judge or candidates.
    """
    with quiet_repeats():
        found = run_evaluation(guide, **arguments)
    if found is None:
        return []
    for warning in found.warnings:
        notice(warning)
    if report is not None:
        found.write(local_path(report, "report"))
    return found.rows
