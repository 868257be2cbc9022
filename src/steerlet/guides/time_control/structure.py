"""Time Control's experiments on decoders: section lengths, the number of sentences, forced length, and infilling."""

from collections import Counter
from dataclasses import replace
from itertools import islice
from typing import Any, get_args

import numpy as np

from steerlet import spacing
from steerlet.console import notice
from steerlet.data.outline import Outline
from steerlet.data.settings import Split
from steerlet.errors import UserError
from steerlet.evaluation.intervals import share, with_intervals
from steerlet.evaluation.report import Passage, Plot, Report, Table, Texts
from steerlet.evaluation.request import Request
from steerlet.guide_base.saved import load_as
from steerlet.guides.time_control.decoder import Decoder
from steerlet.guides.time_control.documents import PlannedSample
from steerlet.guides.time_control.infilling import infilling
from steerlet.guides.time_control.latent_use import latent_use
from steerlet.guides.time_control.planner import planning
from steerlet.guides.time_control.settings import DecoderProtocol, PlanShape
from steerlet.keys import uniforms
from steerlet.locations import without_path

_TRAINING_DOCUMENTS = 10_000
_KINDS = {
    "bridge": "latents",
    "none": "no conditioning",
    "progress": "t/T alone",
    "section_start": "section start",
    "ilm": "ILM",
}

Sections = list[tuple[str | None, int]]  # A document, as each section's name and number of words


def _of_outline(outline: Outline) -> Sections:
    return [(name, sum(len(spacing.words(outline.sentences[i])) for i in span)) for name, span in outline.spans()]


def _of_sample(sample: PlannedSample) -> Sections:
    return [(section["name"], len(spacing.words(" ".join(section["sentences"])))) for section in sample.sections]


class Structure:
    """The sections of the training documents: how long each is, and their order, where most documents share one."""

    def __init__(self, training: list[Sections], names: list[str]) -> None:
        self.names = [name for name in names if any(name == own for document in training for own, _ in document)]
        totals = np.array([self._counts(document) for document in training]).sum(0)
        self.lengths, self.words = self._means(totals), totals[1] / totals[0]
        ((order, count),) = Counter(tuple(name for name, _ in document) for document in training).most_common(1)
        self.order = order if self.names and count > len(training) / 2 else None

    def _counts(self, document: Sections) -> list[float]:
        words = [sum(size for own, size in document if own == name) for name in self.names]
        times = [sum(own == name for own, _ in document) for name in self.names]
        return [1, sum(size for _, size in document), *words, *times]

    def _means(self, totals: Any) -> Any:
        return (totals[2 : 2 + len(self.names)] / np.maximum(totals[2 + len(self.names) :], 1)).T

    def measure(self, documents: list[Sections], is_forced: bool = False) -> dict[str, Any]:
        """A section that never comes has a length of 0. Forced documents are first scaled to the training length."""

        def mismatch(totals: Any) -> dict[str, Any]:
            words = totals[1] / totals[0]
            scale = np.expand_dims(self.words / np.maximum(words, 1), -1) if is_forced else 1
            gaps = np.abs(self._means(totals) * scale - self.lengths) / self.lengths
            return {"words": words, **({"mismatch": gaps.mean(-1)} if self.names else {})}

        row = {"samples": len(documents), **with_intervals(enumerate(map(self._counts, documents)), mismatch)}
        if self.order:
            hits = ([tuple(name for name, _ in document) == self.order, 1] for document in documents)
            row.update(share("in_order", enumerate(hits)))
        return row


def _write(decoder: Decoder, counts: list[int | None], **options: Any) -> list[Any]:
    planner, generator = planning(decoder, **options)
    prompt = planner.prompt("", 1)
    return list(generator.generate_encoded([replace(prompt, count=count) for count in counts]))


def _shapes(decoder: Decoder, shapes: tuple[str, ...]) -> list[str | None]:
    """An outline on the plain LM is the control that shows what the latents add to it."""
    outline = ["outline"] if decoder.outlines and decoder.spec.conditioning in ("bridge", "none") else []
    return [*outline, *(shape for shape in shapes if shape != "outline")] if decoder.encoder else [None, *outline]


def _with_shapes(decoders: dict[str, Decoder], shapes: tuple[str, ...]) -> list[tuple[str, Decoder, str | None]]:
    return [
        (f"{name}, {shape} plan" if shape else name, decoder, shape)
        for name, decoder in decoders.items()
        for shape in _shapes(decoder, shapes)
    ]


def _free(decoders: dict[str, Decoder], structure: Structure, real: list[Sections], p: DecoderProtocol) -> list[Any]:
    rows, passages = [], []
    for name, decoder, shape in _with_shapes(decoders, ("empirical", "bridge")):
        notice(f"Writing documents: {name}")
        asked = [decoder.dynamics.length(uniform) for uniform in uniforms((p.seed, "asked"), p.documents)]
        samples = _write(
            decoder, list(asked), seed=p.seed, top_k=0, top_p=p.nucleus, plan_noise=p.plan_noise, plan_shape=shape
        )
        row = {"decoder": name, **structure.measure(list(map(_of_sample, samples)))}
        if decoder.conditioning.has_plan or shape:
            written = [sum(len(section["sentences"]) for section in sample.sections) for sample in samples]
            hits = ([s.ended and abs(n - m) <= m / 10, 1] for s, n, m in zip(samples, written, asked, strict=True))
            row.update(share("ends_as_asked", enumerate(hits)))
        rows.append(row)
        passages.append(Passage(name, "", [(samples[0].document, 0)]))
    table = Table(
        "Section lengths",
        [*rows, {"decoder": "Real held-out text", **structure.measure(real)}],
        {"decoder": "", "samples": ",", "words": ".0f", "mismatch": ".1%", "in_order": ".0%", "ends_as_asked": ".0%"},
        "Mismatch is the mean over sections of |mean length − training mean| / training mean, in words. In order means "
        "every section once, in the usual order. A decoder with a plan is asked for N sentences, and ends as asked if "
        "it writes EOS by itself within 10% of N. An outline enforces both the sections and the end.",
    )
    return [table, Texts("First documents", [passages])]


def _forced(decoders: dict[str, Decoder], structure: Structure, real: list[Sections], p: DecoderProtocol) -> Table:
    rows, tokens = [], p.forced_tokens or min(decoder.spec.max_tokens for decoder in decoders.values())
    options = {"seed": p.seed, "top_k": 0, "top_p": p.nucleus, "force_length": True, "max_new_tokens": tokens}
    for name, decoder, shape in _with_shapes(decoders, get_args(PlanShape)):
        notice(f"Writing forced documents: {name}")
        samples = _write(decoder, [None] * p.forced_documents, **options, plan_shape=shape, plan_noise=p.plan_noise)
        rows.append({"decoder": name, **structure.measure(list(map(_of_sample, samples)), is_forced=True)})
    return Table(
        "Forced long generation",
        [*rows, {"decoder": "Real held-out text", **structure.measure(real, is_forced=True)}],
        {"decoder": "", "samples": ",", "words": ".0f", "mismatch": ".1%", "in_order": ".0%"},
        f"EOS is banned for {tokens} tokens, and plans are stretched over them. Lengths are scaled to the training "
        "documents' before their mismatch is taken.",
    )


def evaluate_decoders(first: Decoder, request: Request) -> Report:
    protocol, source = request.protocol(DecoderProtocol, "compare", "lm"), request.corpus(first)
    given = {
        name: load_as(one, Decoder, device=request.device, lm=request.lm)
        for name, one in request.compared(first).items()
    }
    for name, other in given.items():
        if (other.splitter, other.spec.keep_share) != (first.splitter, first.spec.keep_share):
            raise UserError(f"{name} learned documents that were split or shortened otherwise. Evaluate it by itself.")
    decoders = {f"{_KINDS.get(d.spec.conditioning, d.spec.conditioning)} ({name})": d for name, d in given.items()}
    writers = {name: decoder for name, decoder in decoders.items() if decoder.spec.conditioning != "ilm"}

    def outlines(split: Split, most: int, least: int = 1) -> list[Outline]:
        whole = map(first.splitter, source.documents(split))
        kept = (one for outline in whole if len(one := outline.only(outline.kept(first.spec.keep_share))) >= least)
        if found := list(islice(kept, most)):
            return found
        raise source.lacks(split, f"document of {least} {first.spec.unit}s")

    usual = ("lengths", "forced") if first.spec.sections else ("lengths", "infilling")
    experiments = protocol.experiments or (usual if writers else ("infilling",))
    parts: list[Table | Plot | Texts] = []
    if writers and {"lengths", "forced"} & set(experiments):
        structure = Structure(list(map(_of_outline, outlines("train", _TRAINING_DOCUMENTS))), first.spec.sections)
        real = list(map(_of_outline, outlines(protocol.split, _TRAINING_DOCUMENTS)))
        parts += _free(writers, structure, real, protocol) if "lengths" in experiments else []
        parts += [_forced(writers, structure, real, protocol)] if "forced" in experiments else []
    if "infilling" in experiments:
        parts += infilling(decoders, outlines(protocol.split, protocol.documents, 3), protocol.seed)
    if "latents" in experiments:
        parts.append(latent_use(decoders, outlines(protocol.split, protocol.documents, 2), protocol.seed))
    facts = {
        "Corpus": without_path(source.name),
        "Split": protocol.split,
        "Share of each section kept": first.spec.keep_share,
    }
    return Report("Time Control: decoders", facts, parts)
