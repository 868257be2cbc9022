"""What resampling does to text: the analyses of Deng et al. (ICLR 2020), on the first few held-out windows.

Where a figure is of resampled text, each candidate counts by its chance of being drawn, which is exact and less noisy
than drawing.
"""

from collections import Counter
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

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
from steerlet.guides.energy.pools import Pool, Pools, Window, cached, token_log_probs
from steerlet.lm.frozen import FrozenLM
from steerlet.models.settings import Sampling
from steerlet.tokenization.tokens import Ids

_UNIQUE_LENGTHS = (1, 2, 3, 4)  # Of the n-grams whose unique share is reported
_PHRASE_TOKENS = 3
_PHRASES_SHOWN = 12
_WINDOWS_SHOWN = 4
_PREFIX_TOKENS_SHOWN = 16
_OUTPUTS_FOR_DIVERSITY = 4
_ROWS_AT_ONCE = 64

Gram = tuple[int, ...]
Formatting = frozenset[str]


class _Judged(NamedTuple):
    """A window's real continuation and then its samples: the energy's score of each, and each one's formatting."""

    document: int
    scores: np.ndarray
    formattings: list[Formatting]


class _Chance(NamedTuple):
    """A text, and the probability that a way of choosing gives it."""

    ids: Ids
    probability: float


def _grams(ids: Ids, n: int) -> list[Gram]:
    return [tuple(ids[start : start + n]) for start in range(len(ids) - n + 1)]


def repeated(prefix: Ids, ids: Ids, n: int = 4) -> int:
    """How many of a continuation's tokens end an n-gram that came before, in it or in its prefix."""
    all_grams = _grams(prefix + ids, n)
    prefix_grams = _grams(prefix, n)
    added = len(all_grams) - len(prefix_grams)
    new = len(set(all_grams)) - len(set(prefix_grams))
    return added - new


def _judged(pools: Pools, window: Window, count: int) -> _Judged:
    spec = pools.energy.spec
    tokens = pools.energy.tokens
    pool = pools.pool(window, count, Sampling(**spec.negatives))  # type: ignore[arg-type]
    group = [window.real, *pool.texts]
    if spec.for_writing:
        _, (group,) = unformatted(tokens, [window.prefix], [group])
    formattings = [marks(tokens, ids, spec.continuation_tokens) for ids in group]
    return _Judged(window.document, pool.scores.numpy(), formattings)


def _formatting_odds(windows: list[_Judged], count: int) -> list[np.ndarray]:
    """The control's score of each text: the odds that one with its formatting is real, with add-one smoothing.

    The odds for a window are counted on the other half of the documents, which are parted by their identity's parity.
    """
    real_counts = [Counter[Formatting](), Counter[Formatting]()]
    sampled_counts = [Counter[Formatting](), Counter[Formatting]()]
    for window in windows:
        half = window.document % 2
        real_counts[half][window.formattings[0]] += count  # As much as all of its samples
        sampled_counts[half].update(window.formattings[1:])
    odds = []
    for window in windows:
        other_half = 1 - window.document % 2
        real = np.array([real_counts[other_half][formatting] for formatting in window.formattings])
        sampled = np.array([sampled_counts[other_half][formatting] for formatting in window.formattings])
        odds.append((real + count) / (sampled + count))
    return odds


def accuracy(pools: Pools, windows: list[Window], count: int) -> Table:
    """How often the energy ranks real text above a sample, beside a control that sees only formatting."""
    judged = [_judged(pools, window, count) for window in windows]
    judges = {"The energy": [window.scores for window in judged], "Formatting alone": _formatting_odds(judged, count)}
    rows = []
    for judge, all_scores in judges.items():
        counts = []
        for window, scores in zip(windows, all_scores, strict=True):
            wins = (np.sign(scores[0] - scores[1:]) + 1).sum() / 2  # A tie counts half.
            counts.append((window.document, [wins, count]))
        rows.append({"judge": judge, **share("pair_accuracy", counts)})
    note = (
        f"How often the real continuation ranks above one of {count} samples, drawn as the negatives were, on "
        f"{counted(len(windows), 'prefixes')}. The control sees only line breaks, straight quotes, non-ASCII "
        "characters, EOS and whether a text is short."
    )
    if pools.energy.spec.for_writing:
        note += " Both judges read normalised text."
    return Table("Accuracy", rows, {"judge": "", "pair_accuracy": ".1%"}, note)


def _texts_by_writer(pools: Pools, windows: list[Window], count: int) -> dict[str, list[list[_Chance]]]:
    """For each way of writing, and then for each window, the continuations that it may give."""
    sampling = pools.energy.preferences.sampling
    if sampling is None:
        sampling = PAPERS_SAMPLING
    writers: dict[str, list[list[_Chance]]] = {"Human": [], "Base LM": [], "Resampled": [], "Best of n": []}
    for window in windows:
        texts, scores = pools.pool(window, count, sampling)
        probabilities = scores[1:].softmax(0).tolist()
        best = texts[int(scores[1:].argmax())]
        writers["Human"].append([_Chance(window.real, 1.0)])
        writers["Base LM"].append([_Chance(ids, 1 / count) for ids in texts])
        writers["Resampled"].append(list(map(_Chance, texts, probabilities)))
        writers["Best of n"].append([_Chance(best, 1.0)])
    return writers


def _repetition_counts(window: Window, texts: list[_Chance]) -> Any:
    """The expected counts of a window's continuation, in the order in which `_repetition_measures` reads them."""
    counts = []
    for ids, _ in texts:
        unique_shares = [dist(ids, n) for n in _UNIQUE_LENGTHS]
        counts.append([1, len(ids), repeated(window.prefix, ids), *unique_shares])
    probabilities = np.array([text.probability for text in texts])
    return probabilities @ np.array(counts)


def _repetition_measures(totals: Any) -> dict[str, Any]:
    texts, tokens, repeats, *unique_shares = totals
    measures = {"repeated_4grams": repeats / tokens}
    for n, total in zip(_UNIQUE_LENGTHS, unique_shares, strict=True):
        measures[f"unique_{n}"] = total / texts
    return measures


def _repetition_table(windows: list[Window], writers: dict[str, list[list[_Chance]]]) -> Table:
    rows = {}
    for name, by_window in writers.items():
        counts = []
        for window, texts in zip(windows, by_window, strict=True):
            counts.append((window.document, _repetition_counts(window, texts)))
        rows[name] = {"text": name, **with_intervals(counts, _repetition_measures)}
    human = rows["Human"]["repeated_4grams"]
    base = rows["Base LM"]["repeated_4grams"]
    if base > human:
        for name in ("Resampled", "Best of n"):
            rows[name]["gap_closed"] = (base - rows[name]["repeated_4grams"]) / (base - human)
    formats = {"text": "", "repeated_4grams": ".1%", "gap_closed": ".0%"}
    for n in _UNIQUE_LENGTHS:
        formats[f"unique_{n}"] = ".0%"
    note = (
        f"Samples are drawn as by `generate`, on {counted(len(windows), 'prefixes')}. A 4-gram is repeated if it "
        "came before, in the continuation or its prefix. Unique n-grams are counted within each continuation."
    )
    return Table("Repetition", list(rows.values()), formats, note)


def _phrase_shares(by_window: list[list[_Chance]]) -> Counter[Gram]:
    """For each phrase, the expected share of continuations that hold it."""
    shares = Counter[Gram]()
    for texts in by_window:
        for ids, probability in texts:
            shares.update(dict.fromkeys(_grams(ids, _PHRASE_TOKENS), probability / len(by_window)))
    return shares


def _overused_phrases(lm: FrozenLM, writers: dict[str, list[list[_Chance]]]) -> Table:
    base = _phrase_shares(writers["Base LM"])
    human = _phrase_shares(writers["Human"])
    resampled = _phrase_shares(writers["Resampled"])
    rows = []
    for gram, _ in (base - human).most_common(_PHRASES_SHOWN):
        phrase = repr(lm.tokens.decode(list(gram)))
        rows.append({"phrase": phrase, "base": base[gram], "human": human[gram], "resampled": resampled[gram]})
    formats = {"phrase": "", "base": ".1%", "human": ".1%", "resampled": ".1%"}
    note = (
        "The share of continuations that hold each. The energy suppresses those whose last column is below the first."
    )
    return Table("Phrases that the LM overuses", rows, formats, note, is_detail=True)


def repetition(pools: Pools, windows: list[Window], count: int) -> list[Table]:
    """How much human, plain and resampled text repeats itself, and the phrases that the LM overuses."""
    writers = _texts_by_writer(pools, windows, count)
    return [_repetition_table(windows, writers), _overused_phrases(pools.lm, writers)]


def _mean_log_probs(lm: FrozenLM, window: Window, texts: list[Ids]) -> list[float]:
    return [float(log_probs.mean()) for log_probs in token_log_probs(lm, window, texts)]


def _best_and_worst(lm: FrozenLM, window: Window, pool: Pool) -> list[Passage]:
    """The real continuation, and the samples that the energy likes most and least."""
    texts = [window.real, *pool.texts]
    sampled = pool.scores[1:]
    prompt = lm.tokens.decode(window.prefix[-_PREFIX_TOKENS_SHOWN:])
    passages = []
    for name, index in {"Real": 0, "Best": 1 + int(sampled.argmax()), "Worst": 1 + int(sampled.argmin())}.items():
        text = lm.tokens.decode(texts[index], window.prefix)
        passages.append(Passage(f"{name}, s = {pool.scores[index]:.1f}", prompt, [(text, 0)]))
    return passages


def likelihoods(pools: Pools, windows: list[Window], count: int) -> list[Plot | Texts]:
    """How likely the LM finds real, plain and resampled text, and the first windows' best and worst candidates."""
    real = []
    sampled = []
    chances = []
    passages = []
    for window in windows:
        pool = pools.pool(window, count)
        key = [pools.lm_key, "likelihoods", window.prefix, window.real, pool.texts]
        means = cached(key, partial(_mean_log_probs, pools.lm, window, [window.real, *pool.texts]))
        real.append(means[0])
        sampled += means[1:]
        chances += pool.scores[1:].softmax(0).tolist()
        passages.append(_best_and_worst(pools.lm, window, pool))
    distributions = {"Real": (real, None), "Base LM": (sampled, None), "Joint": (sampled, chances)}
    figure = plots.histograms(distributions, "Log-likelihood for each token, under the base LM")
    return [
        Plot("Log-likelihoods", figure, f"Continuations of {counted(len(windows), 'prefixes')}, with no top-k."),
        Texts("Best and worst candidates", passages[:_WINDOWS_SHOWN], "By the energy, with no top-k."),
    ]


def _perplexity_curve(log_probs: list[torch.Tensor]) -> tuple[list[float], list[float]]:
    """The positions, from 1, and the perplexity at each, over the continuations that reach it."""
    padded = torch.nn.utils.rnn.pad_sequence(log_probs, batch_first=True, padding_value=torch.nan)
    perplexities = (-padded.nanmean(0)).exp()
    return list(range(1, len(perplexities) + 1)), perplexities.tolist()


def positions(pools: Pools, windows: list[Window], count: int) -> list[Table | Plot]:
    """The probability of each real token under the LM and under the joint model."""
    base = [token_log_probs(pools.lm, window, [window.real])[0] for window in windows]
    joint = [log_probs + pools.token_gains(window, count) for log_probs, window in zip(base, windows, strict=True)]

    curves: dict[str, Any] = {"Base LM": _perplexity_curve(base), "Joint": _perplexity_curve(joint)}
    figure = plots.lines(curves, "Position", "Perplexity")
    figure.axes[0].set_yscale("log")
    prefixes = counted(len(windows), "prefixes")
    note = f"From {count} completions at each position of {prefixes}. The estimate flatters the joint model."
    plot = Plot("Perplexity by position", figure, note)

    rows = []
    for token, by_lm, by_joint in zip(windows[0].real, base[0].exp().tolist(), joint[0].exp().tolist(), strict=True):
        rows.append({"token": repr(pools.lm.tokens.tokenizer.decode([token])), "base": by_lm, "joint": by_joint})
    formats = {"token": "", "base": ".3g", "joint": ".3g"}
    note = "The first real continuation. A noisy estimate can pass 1."
    return [plot, Table("Per-token probabilities", rows, formats, note, is_detail=True)]


def _outputs(sampler: Resampler, window: Window) -> list[Ids]:
    winners = next(sampler.run([of_prefix(window.prefix, window.is_templated)]))
    return [winner.ids for winner in winners]


def _distinct_share(totals: Any) -> dict[str, Any]:
    distinct, grams = totals
    return {"distinct_2grams": distinct / grams}


def diversity(pools: Pools, windows: list[Window], count: int, block: int) -> Table:
    """How much several outputs for one prefix differ, under each way of resampling."""
    plain = Resampler(
        lm=pools.lm,
        scorers=[],
        sampling=PAPERS_SAMPLING,
        new_tokens=pools.energy.spec.continuation_tokens,
        samples=_OUTPUTS_FOR_DIVERSITY,
        candidates=1,
        batch_size=_ROWS_AT_ONCE,
        seed=pools.seed,
        block_tokens=block,
    )
    whole = replace(plain, scorers=[Weighted(pools.energy)], candidates=count)
    samplers = {
        "Base LM": plain,
        "Whole": whole,
        "Blocks": replace(whole, method="blocks"),
        "SMC": replace(whole, method="smc"),
    }
    rows = []
    for name, sampler in samplers.items():
        counts = []
        for window in windows:
            key = [pools.lm_key, pools.energy_key, name, count, block, asdict(PAPERS_SAMPLING), window.prefix]
            grams = []
            for ids in cached(key, partial(_outputs, sampler, window)):
                grams += _grams(ids, 2)
            counts.append((window.document, [len(set(grams)), max(len(grams), 1)]))
        rows.append({"sampler": name, **with_intervals(counts, _distinct_share)})
    note = (
        f"Over {_OUTPUTS_FOR_DIVERSITY} outputs together, for each of {counted(len(windows), 'prefixes')}, with top-k "
        f"{PAPERS_SAMPLING.top_k}."
    )
    return Table("Diversity", rows, {"sampler": "", "distinct_2grams": ".1%"}, note)
