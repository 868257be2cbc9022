"""Can a decoder fill a gap? One inner sentence of each document is removed, and written again, greedily."""

from dataclasses import replace
from typing import Any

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

_NEIGHBOURS = 4
_ROUGES = ("rouge1", "rougeL")
_SHOWN = 4


def _counts(written: str, real: str) -> list[float]:
    bleu = SacreBLEUScore(lowercase=True)
    bleu.update([" ".join(spacing.words(written))], [[" ".join(spacing.words(real))]])
    rouge = rouge_score(written, real, normalizer=str, tokenizer=bare_words, rouge_keys=_ROUGES)
    lengths = [1, float(bleu.preds_len), float(bleu.target_len)]
    return [
        *lengths,
        *bleu.numerator.tolist(),
        *bleu.denominator.tolist(),
        *(float(rouge[f"{x}_fmeasure"]) for x in _ROUGES),
    ]


def _overlap(sums: Any) -> dict[str, Any]:
    """Corpus BLEU from its counts, so that it can be resampled, and the mean ROUGE F-measures."""
    count, written, real = sums[:3]
    precision = (sums[3:7] / np.maximum(sums[7:11], 1)).prod(0) ** 0.25
    brevity = np.exp(np.minimum(1 - real / np.maximum(written, 1), 0))
    return {"bleu": 100 * brevity * precision, "rouge_1": 100 * sums[11] / count, "rouge_l": 100 * sums[12] / count}


def overlap(written: list[str], real: list[str]) -> dict[str, Any]:
    return with_intervals(enumerate(map(_counts, written, real)), _overlap)


def infilling(decoders: dict[str, Decoder], documents: list[Outline], seed: int) -> list[Table | Texts]:
    gaps = [1 + integer(seed, "gap", number) % (len(outline) - 2) for number, outline in enumerate(documents)]
    sides = [
        (
            one.only(range(max(gap - _NEIGHBOURS, 0), gap)),
            one.only(range(gap + 1, min(gap + 1 + _NEIGHBOURS, len(one)))),
        )
        for one, gap in zip(documents, gaps, strict=True)
    ]
    real = [outline.sentences[gap] for outline, gap in zip(documents, gaps, strict=True)]
    found = {}
    for name, decoder in decoders.items():
        planner, generator = planning(decoder, infill=True, greedy=True, plan_noise=0.0)
        prompts = [planner.between("", *pair) for pair in sides]
        found[name] = [sample.text for sample in generator.generate_encoded(prompts)]
        if decoder.encoder:
            true = decoder.encoder.encode(real)
            told = [replace(prompt, missing=latent[None]) for prompt, latent in zip(prompts, true, strict=True)]
            found[f"{name}, given the true latent"] = [sample.text for sample in generator.generate_encoded(told)]
    found["A copy of the sentence before"] = [before.sentences[-1] for before, _ in sides]
    found["A copy of the sentence after"] = [after.sentences[0] for _, after in sides]
    table = Table(
        "Infilling",
        [{"method": name, "samples": len(real), **overlap(written, real)} for name, written in found.items()],
        {"method": "", "samples": ",", "bleu": ".1f", "rouge_1": ".1f", "rouge_l": ".1f"},
        "Overlap with the removed sentence. A bridge decoder gets the midpoint of the neighbours' latents; the true "
        "latent is a ceiling. A decoder with no conditioning sees only what comes before.",
    )
    groups = [
        [Passage("Real", f"{before.sentences[-1]} ", [(real[row], 0)])]
        + [Passage(name, "", [(written[row], 0)]) for name, written in list(found.items())[:-2]]
        for row, (before, _) in enumerate(sides[:_SHOWN])
    ]
    return [table, Texts("First fillings", groups)]
