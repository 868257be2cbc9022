"""Time Control's experiments on decoders: section lengths, the number of sentences, forced length, and infilling."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, get_args

import numpy as np

from steerlet import spacing
from steerlet.console import notice
from steerlet.data.outline import Outline
from steerlet.data.settings import Split
from steerlet.errors import UserError
from steerlet.evaluation.intervals import share, with_intervals
from steerlet.evaluation.report import Passage, Plot, Report, Table, Texts
from steerlet.evaluation.request import Request
from steerlet.evaluation.source import Source
from steerlet.guide_base.saved import load_as
from steerlet.guides.time_control.decoder import Decoder
from steerlet.guides.time_control.documents import PlannedSample
from steerlet.guides.time_control.infilling import infilling
from steerlet.guides.time_control.latent_use import latent_use
from steerlet.guides.time_control.planner import planning
from steerlet.guides.time_control.settings import DecoderProtocol, PlanShape
from steerlet.keys import uniforms
from steerlet.locations import without_path

_MOST_REAL_DOCUMENTS = 10_000  # Of a split, for its sections' lengths
# What the tables call a kind of conditioning, where that is not its own name
_KINDS = {
    "bridge": "latents",
    "none": "no conditioning",
    "progress": "t/T alone",
    "section_start": "section start",
    "ilm": "ILM",
}

Sections = list[tuple[str | None, int]]  # A document, as each section's name and number of words


class _Writer(NamedTuple):
    """A row of a table: a decoder, and the shape of the plans that it follows, if it is given one."""

    name: str
    decoder: Decoder
    shape: str | None


def _of_outline(outline: Outline) -> Sections:
    sections = []
    for name, span in outline.spans():
        words = sum(len(spacing.words(outline.sentences[index])) for index in span)
        sections.append((name, words))
    return sections


def _of_sample(sample: PlannedSample) -> Sections:
    sections = []
    for section in sample.sections:
        words = len(spacing.words(" ".join(section["sentences"])))
        sections.append((section["name"], words))
    return sections


def _order(document: Sections) -> tuple[str | None, ...]:
    return tuple(name for name, _ in document)


class Structure:
    """The sections of the training documents: how long each is, and their order, where most documents share one."""

    def __init__(self, training: list[Sections], names: list[str]) -> None:
        orders = Counter(map(_order, training))
        used_names = set().union(*orders)
        self.names = [name for name in names if name in used_names]
        totals = np.array([self._counts(document) for document in training]).sum(0)
        self.document_words, self.section_words = self._mean_words(totals)
        ((commonest, count),) = orders.most_common(1)
        self.order = commonest if self.names and count > len(training) / 2 else None

    def _counts(self, document: Sections) -> list[float]:
        """A document's counts, in the order in which `_mean_words` reads them."""
        words = Counter[str | None]()
        for name, size in document:
            words[name] += size
        occurrences = Counter(_order(document))
        words_by_name = [words[name] for name in self.names]
        occurrences_by_name = [occurrences[name] for name in self.names]
        return [1, words.total(), *words_by_name, *occurrences_by_name]

    def _mean_words(self, totals: Any) -> tuple[Any, Any]:
        """The mean words of a document [...], and of each section [..., sections], from totals [counts, ...]."""
        documents, words = totals[:2]
        words_by_name, occurrences_by_name = np.split(totals[2:], 2)
        return words / documents, (words_by_name / np.maximum(occurrences_by_name, 1)).T

    def _length_measures(self, totals: Any, is_forced: bool) -> dict[str, Any]:
        """Mismatch is the mean over sections of |mean length − training mean| / training mean (Wang et al., 2022)."""
        document_words, section_words = self._mean_words(totals)
        if not self.names:
            return {"words": document_words}
        if is_forced:
            scale = self.document_words / np.maximum(document_words, 1)
            section_words = section_words * np.expand_dims(scale, -1)
        deviations = np.abs(section_words - self.section_words) / self.section_words
        return {"words": document_words, "mismatch": deviations.mean(-1)}

    def measure(self, documents: list[Sections], is_forced: bool = False) -> dict[str, Any]:
        """The columns that compare documents with the training ones.

        A section that never comes has a length of 0. Forced documents are first scaled to the training length.
        """
        row: dict[str, Any] = {"samples": len(documents)}
        counts = [self._counts(document) for document in documents]
        row.update(with_intervals(enumerate(counts), partial(self._length_measures, is_forced=is_forced)))
        if self.order:
            hits = [[_order(document) == self.order, 1] for document in documents]
            row.update(share("in_order", enumerate(hits)))
        return row


def _write(decoder: Decoder, counts: Sequence[int | None], **options: Any) -> list[Any]:
    """A `PlannedSample` from an empty prompt for each of `counts`, which is the number of sentences asked for."""
    planner, generator = planning(decoder, **options)
    prompt = planner.prompt("", 1)
    return list(generator.generate_encoded([replace(prompt, count=count) for count in counts]))


def _shapes(decoder: Decoder, shapes: tuple[str, ...]) -> list[str | None]:
    """The shapes of plan that a decoder is tried with. Only one with an encoder can follow `shapes`."""
    # An outline on the plain LM is the control that shows what the latents add to it.
    outline = ["outline"] if decoder.outlines and decoder.spec.conditioning in ("bridge", "none") else []
    if not decoder.encoder:
        return [None, *outline]
    others = [shape for shape in shapes if shape != "outline"]
    return [*outline, *others]


def _writers(decoders: dict[str, Decoder], shapes: tuple[str, ...]) -> list[_Writer]:
    writers = []
    for name, decoder in decoders.items():
        for shape in _shapes(decoder, shapes):
            writers.append(_Writer(f"{name}, {shape} plan" if shape else name, decoder, shape))
    return writers


def _ends_as_asked(sample: PlannedSample, asked: int) -> bool:
    """Whether a document ended by itself, within 10% of the asked number of sentences."""
    written = sum(len(section["sentences"]) for section in sample.sections)
    return sample.ended and abs(written - asked) <= asked / 10


def _section_lengths(
    decoders: dict[str, Decoder], structure: Structure, real: list[Sections], protocol: DecoderProtocol
) -> list[Table | Texts]:
    """The experiment in which decoders write whole documents, and may end them."""
    options = {"seed": protocol.seed, "top_k": 0, "top_p": protocol.nucleus, "plan_noise": protocol.plan_noise}
    rows = []
    passages = []
    for name, decoder, shape in _writers(decoders, ("empirical", "bridge")):
        notice(f"Writing documents: {name}")
        asked = [decoder.dynamics.length(uniform) for uniform in uniforms((protocol.seed, "asked"), protocol.documents)]
        samples = _write(decoder, asked, plan_shape=shape, **options)
        row = {"decoder": name, **structure.measure([_of_sample(sample) for sample in samples])}
        if decoder.conditioning.has_plan or shape:
            hits = [[_ends_as_asked(sample, count), 1] for sample, count in zip(samples, asked, strict=True)]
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


def _forced_length(
    decoders: dict[str, Decoder], structure: Structure, real: list[Sections], protocol: DecoderProtocol
) -> Table:
    """The experiment in which EOS is banned."""
    tokens = protocol.forced_tokens
    if tokens is None:
        tokens = min(decoder.spec.max_tokens for decoder in decoders.values())
    options = {"seed": protocol.seed, "top_k": 0, "top_p": protocol.nucleus, "plan_noise": protocol.plan_noise}
    no_counts = [None] * protocol.forced_documents
    rows = []
    for name, decoder, shape in _writers(decoders, get_args(PlanShape)):
        notice(f"Writing forced documents: {name}")
        samples = _write(decoder, no_counts, force_length=True, max_new_tokens=tokens, plan_shape=shape, **options)
        documents = [_of_sample(sample) for sample in samples]
        rows.append({"decoder": name, **structure.measure(documents, is_forced=True)})
    return Table(
        "Forced long generation",
        [*rows, {"decoder": "Real held-out text", **structure.measure(real, is_forced=True)}],
        {"decoder": "", "samples": ",", "words": ".0f", "mismatch": ".1%", "in_order": ".0%"},
        f"EOS is banned for {tokens} tokens, and plans are stretched over them. Lengths are scaled to the training "
        "documents' before their mismatch is taken.",
    )


def _comparable_decoders(first: Decoder, request: Request) -> dict[str, Decoder]:
    """The request's decoders by the names of their rows. All must have learned documents in the first one's form."""
    decoders = {}
    for name, guide in request.compared(first).items():
        decoder = load_as(guide, Decoder, device=request.device, lm=request.lm)
        if decoder.splitter != first.splitter or decoder.spec.keep_share != first.spec.keep_share:
            raise UserError(f"{name} learned documents that were split or shortened otherwise. Evaluate it by itself.")
        kind = decoder.spec.conditioning
        decoders[f"{_KINDS.get(kind, kind)} ({name})"] = decoder
    return decoders


def _read_outlines(decoder: Decoder, source: Source, split: Split, most: int, least_sentences: int) -> list[Outline]:
    """The split's first documents that are long enough, shortened as in the decoder's training."""
    outlines = []
    for document in source.documents(split):
        whole = decoder.splitter(document)
        shortened = whole.only(whole.kept(decoder.spec.keep_share))
        if len(shortened) >= least_sentences:
            outlines.append(shortened)
        if len(outlines) == most:
            break
    if not outlines:
        raise source.lacks(split, f"document of {least_sentences} {decoder.spec.unit}s")
    return outlines


def evaluate_decoders(first: Decoder, request: Request) -> Report:
    """The report on a decoder, and on those that it is compared with."""
    protocol = request.protocol(DecoderProtocol, "compare", "lm")
    source = request.corpus(first)
    decoders = _comparable_decoders(first, request)
    # An ILM decoder only fills blanks.
    writing = {name: decoder for name, decoder in decoders.items() if decoder.spec.conditioning != "ilm"}
    if protocol.experiments:
        experiments = set(protocol.experiments)
    elif not writing:
        experiments = {"infilling"}
    elif first.spec.sections:
        experiments = {"lengths", "forced"}
    else:
        experiments = {"lengths", "infilling"}

    parts: list[Table | Plot | Texts] = []
    if writing and experiments & {"lengths", "forced"}:
        training = _read_outlines(first, source, "train", _MOST_REAL_DOCUMENTS, least_sentences=1)
        held_out = _read_outlines(first, source, protocol.split, _MOST_REAL_DOCUMENTS, least_sentences=1)
        structure = Structure([_of_outline(outline) for outline in training], first.spec.sections)
        real = [_of_outline(outline) for outline in held_out]
        if "lengths" in experiments:
            parts += _section_lengths(writing, structure, real, protocol)
        if "forced" in experiments:
            parts.append(_forced_length(writing, structure, real, protocol))
    if "infilling" in experiments:
        documents = _read_outlines(first, source, protocol.split, protocol.documents, least_sentences=3)
        parts += infilling(decoders, documents, protocol.seed)
    if "latents" in experiments:
        documents = _read_outlines(first, source, protocol.split, protocol.documents, least_sentences=2)
        parts.append(latent_use(decoders, documents, protocol.seed))
    facts = {
        "Corpus": without_path(source.name),
        "Split": protocol.split,
        "Share of each section kept": first.spec.keep_share,
    }
    return Report("Time Control: decoders", facts, parts)
