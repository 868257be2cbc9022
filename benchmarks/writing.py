"""Does an energy write better text than what a user would try first? One row for each system, on held-out windows.

Energies choose among the same 32 samples, as `generate` does by default. For repetition each candidate counts by its
chance of being drawn; the judges read one draw. Samples and scores are cached.
"""

import argparse
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

import steerlet
from steerlet.api import generator
from steerlet.evaluation.intervals import with_intervals
from steerlet.evaluation.judges import TOPIC_JUDGE
from steerlet.evaluation.source import Source
from steerlet.generation.options import PAPERS_SAMPLING
from steerlet.generation.prompts import Prompt
from steerlet.guides.energy.analyses import accuracy, repeated
from steerlet.guides.energy.pools import Pools, choose_windows, token_log_probs
from steerlet.keys import uniforms
from steerlet.models.settings import DEFAULT_LM
from steerlet.networks.text_models import Embedder

CANDIDATES, SAMPLES = 32, 6  # Of an energy, and of each other system
USUAL_WINDOWS = SimpleNamespace(prefix_tokens=120, continuation_tokens=40, chat=False)
FIRST_TRIES = {"top-p 0.9": {"top_k": 0, "top_p": 0.9}, "repetition penalty 1.2": {"repetition_penalty": 1.2}}


def measures(sums: Any) -> dict[str, Any]:
    """The counts are a system's, and then the human text's, the plain LM's and the first energy's, if any."""
    own, human, plain, first = (
        {"repeated": x[0] / x[1], "perplexity": np.exp(x[2] / x[3]), "closeness": x[4] / x[5]}
        for x in np.split(sums, 4)
    )
    closed = (plain["repeated"] - own["repeated"]) / (plain["repeated"] - human["repeated"])
    ratio = own["perplexity"] / plain["perplexity"]
    differences = {f"{name} less the reference's": own[name] - first[name] for name in own}
    return {**own, "gap closed": closed, "perplexity over plain's": ratio, **differences}


def shown(row: dict[str, Any]) -> str:
    names = [name for name in row if isinstance(row[name], float)]
    return "".join("\n  {}: {:.4g} ({:.4g} to {:.4g})".format(x, row[x], *row[f"{x}_interval"]) for x in names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("energies", nargs="*")
    parser.add_argument("--tuned", nargs="*", default=[], help="Adapters, or fine-tuned LMs.")
    parser.add_argument("--lm", default=DEFAULT_LM, help="With no energy, whose LM would be taken.")
    parser.add_argument("--first_tries", nargs="*", choices=FIRST_TRIES, default=FIRST_TRIES)
    parser.add_argument("--split", default="test")
    parser.add_argument("--prefixes", type=int, default=190)
    parser.add_argument("--fluency_lm", default="openai-community/gpt2")
    args = parser.parse_args()

    energies = {name: steerlet.load(name) for name in args.energies}
    first = next(iter(energies.values()), None)
    lm = steerlet.load_lm(first.lm_name if first else args.lm)
    cutting = first or SimpleNamespace(tokens=lm.tokens, spec=USUAL_WINDOWS)
    length = cutting.spec.continuation_tokens
    windows = choose_windows(cutting, Source(args.source, None, {}), args)  # It reads the split and the prefixes.
    print(f"{len(windows)} prefixes, from {len({window.document for window in windows})} documents.")

    systems = {"human": [([window.real], torch.zeros(1)) for window in windows]}
    for name, energy in energies.items():
        found = [Pools(lm, energy, 0).pool(window, CANDIDATES, PAPERS_SAMPLING) for window in windows]
        systems["plain"] = [(texts, torch.zeros(CANDIDATES)) for texts, _ in found]
        systems[name] = [(texts, scores[1:]) for texts, scores in found]
    for row in accuracy(Pools(lm, first, 0), windows, CANDIDATES).rows if first else ():
        print(row["judge"], shown(row))
    others = {**{name: FIRST_TRIES[name] for name in args.first_tries}, **{name: {"lm": name} for name in args.tuned}}
    if not energies:
        others = {"plain": {}, **others}
    for name, options in others.items():
        writer = generator(**{"lm": lm, **options}, max_new_tokens=length, samples=SAMPLES)
        samples = writer.generate_encoded([Prompt("", window.prefix) for window in windows])
        texts = [x.token_ids + [lm.tokens.eos] * x.ended for x in samples]
        systems[name] = [
            (texts[start : start + SAMPLES], torch.zeros(SAMPLES)) for start in range(0, len(texts), SAMPLES)
        ]

    fluency, embedder = steerlet.load_lm(args.fluency_lm), Embedder(TOPIC_JUDGE, None)
    assert fluency.tokens.fingerprint == lm.tokens.fingerprint, "The judge of fluency needs the LM's tokenizer."
    counts = {name: [] for name in systems}
    for place, (window, uniform) in enumerate(zip(windows, uniforms(("writing",), len(windows)), strict=True)):
        pools = [(texts, scores.double().softmax(0).numpy()) for texts, scores in (x[place] for x in systems.values())]
        drawn = [texts[np.searchsorted(chances.cumsum(), uniform)] for texts, chances in pools]
        log_probs = token_log_probs(fluency, window, drawn)
        embedded = normalize(embedder.pooled([lm.tokens.decode(ids, window.prefix) for ids in drawn]), dim=-1)
        for name, (texts, chances), row, near in zip(systems, pools, log_probs, embedded @ embedded[0], strict=True):
            repeats = chances @ [[repeated(window.prefix, ids), len(ids)] for ids in texts]
            counts[name].append([*repeats, -float(row.sum()), len(row), float(near), 1])
    reference = next(iter(energies), "plain")
    for name in systems:
        beside = np.hstack([counts[one] for one in (name, "human", "plain", reference)])
        print(name, shown(with_intervals(zip((window.document for window in windows), beside, strict=True), measures)))


if __name__ == "__main__":
    main()
