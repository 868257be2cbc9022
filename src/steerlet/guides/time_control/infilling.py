"""Can a decoder fill a gap? One inner sentence of each document is removed, and written again, greedily."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torchmetrics.functional.text import rouge_score
from torchmetrics.text import SacreBLEUScore

from steerlet import spacing
from steerlet.data.outline import Outline
from steerlet.evaluation.intervals import with_intervals
from steerlet.evaluation.report import Passage, Table, Texts
from steerlet.guides.time_control.decoder import Decoder
from steerlet.guides.time_control.overlap import bare_words
from steerlet.guides.time_control.planner import planning
from steerlet.keys import integer

_NEIGHBOURS = 4  # The most sentences that are given on each side of a gap
_BLEU_ORDER = 4
_GAPS_SHOWN = 4


class _Gap(NamedTuple):
    """A removed sentence, and those around it."""

    before: Outline
    real: str
    after: Outline


def _counts(written: str, real: str) -> list[float]:
    """One filling's counts, in the order in which `_overlap` reads them."""
    bleu = SacreBLEUScore(n_gram=_BLEU_ORDER, lowercase=True)
    bleu.update([" ".join(spacing.words(written))], [[" ".join(spacing.words(real))]])
    rouge = rouge_score(written, real, normalizer=str, tokenizer=bare_words, rouge_keys=("rouge1", "rougeL"))
    return [
        1,
        float(bleu.preds_len),
        float(bleu.target_len),
        float(rouge["rouge1_fmeasure"]),
        float(rouge["rougeL_fmeasure"]),
        *bleu.numerator.tolist(),
        *bleu.denominator.tolist(),
    ]


def _overlap(totals: Any) -> dict[str, Any]:
    """Corpus BLEU from its counts, so that it can be resampled, and the mean ROUGE F-measures."""
    fillings, written_words, real_words, rouge_1, rouge_l, *gram_counts = totals
    matched_grams, written_grams = np.split(np.array(gram_counts), 2)  # Each for n = 1 to 4
    # BLEU: the n-gram precisions' geometric mean, times min(1, exp(1 − real / written)) (Papineni et al., 2002).
    precision = (matched_grams / np.maximum(written_grams, 1)).prod(0) ** (1 / _BLEU_ORDER)
    brevity = np.exp(np.minimum(1 - real_words / np.maximum(written_words, 1), 0))
    return {"bleu": 100 * brevity * precision, "rouge_1": 100 * rouge_1 / fillings, "rouge_l": 100 * rouge_l / fillings}


def overlap(written: list[str], real: list[str]) -> dict[str, Any]:
    """BLEU and ROUGE of fillings against the removed sentences, with intervals."""
    return with_intervals(enumerate(map(_counts, written, real)), _overlap)


def _gap(outline: Outline, place: int) -> _Gap:
    first = max(place - _NEIGHBOURS, 0)
    end = min(place + 1 + _NEIGHBOURS, len(outline))
    return _Gap(outline.only(range(first, place)), outline.sentences[place], outline.only(range(place + 1, end)))


def _fillings(name: str, decoder: Decoder, gaps: list[_Gap]) -> dict[str, list[str]]:
    """A decoder's sentence for each gap, by the name of its row. A bridge decoder has a second row, its ceiling."""
    planner, generator = planning(decoder, infill=True, greedy=True, plan_noise=0.0)
    prompts = [planner.between("", gap.before, gap.after) for gap in gaps]
    fillings = {name: [sample.text for sample in generator.generate_encoded(prompts)]}
    if decoder.encoder:
        latents = decoder.encoder.encode([gap.real for gap in gaps])
        prompts = [replace(prompt, missing=latent[None]) for prompt, latent in zip(prompts, latents, strict=True)]
        fillings[f"{name}, given the true latent"] = [sample.text for sample in generator.generate_encoded(prompts)]
    return fillings


def infilling(decoders: dict[str, Decoder], documents: list[Outline], seed: int) -> list[Table | Texts]:
    """The table of each method's overlap with the removed sentences, and the first fillings."""
    gaps = []
    for number, outline in enumerate(documents):
        inner_sentences = len(outline) - 2
        gaps.append(_gap(outline, 1 + integer(seed, "gap", number) % inner_sentences))
    fillings = {}
    for name, decoder in decoders.items():
        fillings.update(_fillings(name, decoder, gaps))
    copies = {
        "A copy of the sentence before": [gap.before.sentences[-1] for gap in gaps],
        "A copy of the sentence after": [gap.after.sentences[0] for gap in gaps],
    }

    real = [gap.real for gap in gaps]
    rows = []
    for name, written in (fillings | copies).items():
        rows.append({"method": name, "samples": len(real), **overlap(written, real)})
    table = Table(
        "Infilling",
        rows,
        {"method": "", "samples": ",", "bleu": ".1f", "rouge_1": ".1f", "rouge_l": ".1f"},
        "Overlap with the removed sentence. A bridge decoder gets the midpoint of the neighbours' latents; the true "
        "latent is a ceiling. A decoder with no conditioning sees only what comes before.",
    )

    groups = []
    for index, gap in enumerate(gaps[:_GAPS_SHOWN]):
        passages = [Passage("Real", f"{gap.before.sentences[-1]} ", [(gap.real, 0)])]
        for name, written in fillings.items():
            passages.append(Passage(name, "", [(written[index], 0)]))
        groups.append(passages)
    return [table, Texts("First fillings", groups)]
