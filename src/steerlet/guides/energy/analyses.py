"""What resampling does to text: the energy paper's analyses, on the first few held-out windows.

Where a figure is of resampled text, each candidate counts by its chance of being drawn, which is exact and less noisy
than drawing.
"""

from collections import Counter
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from steerlet.console import counted
from steerlet.evaluation import plots
from steerlet.evaluation.intervals import share, with_intervals
from steerlet.evaluation.report import Passage, Plot, Table, Texts
from steerlet.generation.contract import Weighted
from steerlet.generation.diversity import dist
from steerlet.generation.options import PAPERS_SAMPLING
from steerlet.generation.prompts import of_prefix
from steerlet.generation.resampling import Resampler
from steerlet.guides.energy.formatting import marks, unformatted
from steerlet.guides.energy.pools import Pools, Window, cached, token_log_probs
from steerlet.models.settings import Sampling
from steerlet.tokenization.tokens import Ids

_TOP_K = PAPERS_SAMPLING
_PHRASES = 12
_SHOWN = 4
_OUTPUTS = 4


def _grams(ids: Ids, n: int) -> list[tuple[int, ...]]:
    return [tuple(ids[start : start + n]) for start in range(len(ids) - n + 1)]


def repeated(prefix: Ids, ids: Ids, n: int = 4) -> int:
    """How many of a continuation's tokens end an n-gram that came before, in it or in its prefix."""
    whole, before = _grams(prefix + ids, n), _grams(prefix, n)
    return len(whole) - len(before) - (len(set(whole)) - len(set(before)))


def accuracy(pools: Pools, windows: list[Window], count: int) -> Table:
    """The control's odds for a window are counted on the other half of the documents."""
    spec, tokens = pools.energy.spec, pools.energy.tokens
    found, seen = [], [[Counter[frozenset[str]]() for _ in ("real", "sampled")] for _ in range(2)]
    for window in windows:
        texts, scores = pools.pool(window, count, Sampling(**spec.negatives))  # type: ignore[arg-type]
        group = [window.real, *texts]
        group = unformatted(tokens, [window.prefix], [group])[1][0] if spec.for_writing else group
        own = [marks(tokens, ids, spec.continuation_tokens) for ids in group]
        seen[window.document % 2][0][own[0]] += count
        seen[window.document % 2][1].update(own[1:])
        found.append((window.document, scores.numpy(), own))

    def control(document: int, own: list[frozenset[str]]) -> Any:
        real, sampled = seen[1 - document % 2]
        return np.array([(real[one] + count) / (sampled[one] + count) for one in own])

    def ranked(judged: Any) -> dict[str, Any]:
        return share("pair_accuracy", ((x, [(np.sign(s[0] - s[1:]) + 1).sum() / 2, count]) for x, s in judged))

    rows = [
        {"judge": "The energy", **ranked((document, scores) for document, scores, _ in found)},
        {"judge": "Formatting alone", **ranked((document, control(document, own)) for document, _, own in found)},
    ]
    note = (
        f"How often the real continuation ranks above one of {count} samples, drawn as the negatives were, on "
        f"{counted(len(windows), 'prefixes')}. The control sees only line breaks, straight quotes, non-ASCII "
        f"characters, EOS and whether a text is short.{' Both judges read normalised text.' * spec.for_writing}"
    )
    return Table("Accuracy", rows, {"judge": "", "pair_accuracy": ".1%"}, note)


def _for_text(pools: Pools) -> Sampling:
    return pools.energy.preferences.sampling or _TOP_K


def _weighted_texts(pools: Pools, window: Window, count: int) -> dict[str, list[tuple[Ids, float]]]:
    texts, scores = pools.pool(window, count, _for_text(pools))
    return {
        "Human": [(window.real, 1.0)],
        "Base LM": [(ids, 1 / count) for ids in texts],
        "Resampled": list(zip(texts, scores[1:].softmax(0).tolist(), strict=True)),
        "Best of n": [(texts[int(scores[1:].argmax())], 1.0)],
    }


def repetition(pools: Pools, windows: list[Window], count: int) -> list[Table]:
    found = [_weighted_texts(pools, window, count) for window in windows]

    def counts(window: Window, texts: list[tuple[Ids, float]]) -> Any:
        rows = [[1, len(ids), repeated(window.prefix, ids), *(dist(ids, n) for n in (1, 2, 3, 4))] for ids, _ in texts]
        return np.array([weight for _, weight in texts]) @ np.array(rows)

    def measures(sums: Any) -> dict[str, Any]:
        return {"repeated_4grams": sums[2] / sums[1], **{f"unique_{n}": sums[2 + n] / sums[0] for n in (1, 2, 3, 4)}}

    rows = []
    for name in found[0]:
        own = ((window.document, counts(window, texts[name])) for window, texts in zip(windows, found, strict=True))
        rows.append({"text": name, **with_intervals(own, measures)})
    human, base = (row["repeated_4grams"] for row in rows[:2])
    for row in rows[2:] if base > human else ():
        row["gap_closed"] = (base - row["repeated_4grams"]) / (base - human)
    formats = {
        "text": "",
        "repeated_4grams": ".1%",
        "gap_closed": ".0%",
        **{f"unique_{n}": ".0%" for n in (1, 2, 3, 4)},
    }
    note = (
        f"Samples are drawn as by `generate`, on {counted(len(windows), 'prefixes')}. A 4-gram is repeated if it "
        "came before, in the continuation or its prefix. Unique n-grams are counted within each continuation."
    )

    rates = {name: Counter[tuple[int, ...]]() for name in found[0]}
    for texts in found:
        for name, weighted in texts.items():
            for ids, weight in weighted:
                rates[name].update(dict.fromkeys(_grams(ids, 3), weight / len(windows)))
    phrases = [
        {"phrase": repr(pools.lm.tokens.decode(list(gram)))}
        | {
            column: rates[name][gram]
            for column, name in (("base", "Base LM"), ("human", "Human"), ("resampled", "Resampled"))
        }
        for gram, _ in (rates["Base LM"] - rates["Human"]).most_common(_PHRASES)
    ]
    shares = {"phrase": "", "base": ".1%", "human": ".1%", "resampled": ".1%"}
    about = (
        "The share of continuations that hold each. The energy suppresses those whose last column is below the first."
    )
    return [
        Table("Repetition", rows, formats, note),
        Table("Phrases that the LM overuses", phrases, shares, about, True),
    ]


def likelihoods(pools: Pools, windows: list[Window], count: int) -> list[Plot | Texts]:
    real, sampled, weights, groups = list[float](), list[float](), list[float](), []
    for window in windows:
        texts, scores = pools.pool(window, count)

        def means(window: Window = window, texts: list[Ids] = texts) -> list[float]:
            return [float(row.mean()) for row in token_log_probs(pools.lm, window, [window.real, *texts])]

        first, *rest = cached([pools.lm_key, "likelihoods", window.prefix, window.real, texts], means)
        real, sampled, weights = [*real, first], sampled + rest, weights + scores[1:].softmax(0).tolist()
        decode, every = pools.lm.tokens.decode, [window.real, *texts]
        shown = {"Real": 0, "Best": 1 + int(scores[1:].argmax()), "Worst": 1 + int(scores[1:].argmin())}
        prompt = decode(window.prefix[-16:])
        groups.append(
            [
                Passage(f"{k}, s = {scores[i]:.1f}", prompt, [(decode(every[i], window.prefix), 0)])
                for k, i in shown.items()
            ]
        )
    spread = {"Real": (real, None), "Base LM": (sampled, None), "Joint": (sampled, weights)}
    figure = plots.histograms(spread, "Log-likelihood for each token, under the base LM")
    return [
        Plot("Log-likelihoods", figure, f"Continuations of {counted(len(windows), 'prefixes')}, with no top-k."),
        Texts("Best and worst candidates", groups[:_SHOWN], "By the energy, with no top-k."),
    ]


def positions(pools: Pools, windows: list[Window], count: int) -> list[Table | Plot]:
    base = [token_log_probs(pools.lm, window, [window.real])[0] for window in windows]
    joint = [row + pools.token_gains(window, count) for row, window in zip(base, windows, strict=True)]

    def curve(rows: list[torch.Tensor]) -> tuple[list[float], list[float]]:
        padded = torch.nn.utils.rnn.pad_sequence(rows, True, torch.nan)
        return list(range(1, padded.shape[1] + 1)), (-padded.nanmean(0)).exp().tolist()

    prefixes = counted(len(windows), "prefixes")
    note = f"From {count} completions at each position of {prefixes}. The estimate flatters the joint model."
    figure = plots.lines({"Base LM": curve(base), "Joint": curve(joint)}, "Position", "Perplexity")
    figure.axes[0].set_yscale("log")
    tokens = [
        {"token": repr(pools.lm.tokens.tokenizer.decode([token])), "base": p, "joint": q}
        for token, p, q in zip(windows[0].real, base[0].exp().tolist(), joint[0].exp().tolist(), strict=True)
    ]
    formats = {"token": "", "base": ".3g", "joint": ".3g"}
    about = "The first real continuation. A noisy estimate can pass 1."
    return [
        Plot("Perplexity by position", figure, note),
        Table("Per-token probabilities", tokens, formats, about, True),
    ]


def diversity(pools: Pools, windows: list[Window], count: int, block: int) -> Table:
    size = pools.energy.spec.continuation_tokens
    plain = Resampler(pools.lm, [], _TOP_K, size, _OUTPUTS, 1, 64, pools.seed, block_tokens=block)
    whole = replace(plain, scorers=[Weighted(pools.energy)], candidates=count)
    samplers = {"Base LM": plain, "Whole": whole}
    samplers.update({"Blocks": replace(whole, method="blocks"), "SMC": replace(whole, method="smc")})
    rows = []
    for name, sampler in samplers.items():
        counts = []
        for window in windows:

            def write(sampler: Resampler = sampler, window: Window = window) -> list[Ids]:
                return [winner.ids for winner in next(sampler.run([of_prefix(window.prefix, window.is_templated)]))]

            texts = cached([pools.lm_key, pools.energy_key, name, count, block, asdict(_TOP_K), window.prefix], write)
            grams = [gram for ids in texts for gram in _grams(ids, 2)]
            counts.append((window.document, [len(set(grams)), max(len(grams), 1)]))
        rows.append({"sampler": name, **with_intervals(counts, lambda sums: {"distinct_2grams": sums[0] / sums[1]})})
    note = (
        f"Over {_OUTPUTS} outputs together, for each of {counted(len(windows), 'prefixes')}, with top-k {_TOP_K.top_k}."
    )
    return Table("Diversity", rows, {"sampler": "", "distinct_2grams": ".1%"}, note)
