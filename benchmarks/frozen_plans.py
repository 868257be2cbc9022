"""What an encoder's choice among a frozen LM's sentences gains, as paired differences over held-out documents.

coherence: it continues each first sentence to five. The judge is the cosine of neighbouring sentences under MiniLM.
infilling: it writes an inner sentence that was removed, and is held to that by ROUGE-1.
"""

import argparse
from itertools import islice
from typing import Any

import numpy as np
from torch.nn.functional import cosine_similarity
from torchmetrics.functional.text import rouge_score

import steerlet
from steerlet import spacing
from steerlet.evaluation.intervals import with_intervals
from steerlet.evaluation.judges import TOPIC_JUDGE
from steerlet.evaluation.source import Source
from steerlet.generation.diversity import dist
from steerlet.keys import integer
from steerlet.networks.text_models import Embedder


def show(measure: str, systems: dict[str, list[float]]) -> None:
    """The first system is the planned one."""
    planned = next(iter(systems.values()))
    for name, values in systems.items():
        counts = enumerate(np.stack([np.ones(len(values)), values, planned], axis=1))
        row = with_intervals(counts, lambda sums: {"mean": sums[1] / sums[0], "gain": (sums[2] - sums[1]) / sums[0]})
        figures = (row["mean"], *row["mean_interval"], row["gain"], *row["gain_interval"])
        print(
            "{}, {}: {:.4f} ({:.4f} to {:.4f}); planned less this {:+.4f} ({:+.4f} to {:+.4f})".format(
                measure, name, *figures
            )
        )


def coherence(documents: list[list[str]], encoder: Any, lm: Any) -> None:
    systems = {"planned": {}, "a random candidate": {"plan": (encoder, 0), "pick": "draw"}, "plain": {"candidates": 1}}
    openings, judge = [sentences[0] for sentences in documents], Embedder(TOPIC_JUDGE, None)
    written = {
        name: [
            x.sections[0]["sentences"]
            for x in steerlet.generate(openings, **{"plan": encoder, **own}, lm=lm, sentences=5)
        ]
        for name, own in systems.items()
    }
    written["real"] = [sentences[:5] for sentences in documents]

    def nearness(sentences: list[str]) -> float:
        embedded = judge.pooled(sentences)
        return float(cosine_similarity(embedded[1:], embedded[:-1]).mean())

    def repeats(sentences: list[str], n: int) -> float:
        return 1 - dist(lm.tokens.encode([spacing.joined(sentences)])[0], n)

    show("Coherence", {name: list(map(nearness, texts)) for name, texts in written.items()})
    for n in (2, 4):
        show(f"Repeated {n}-grams", {name: [repeats(one, n) for one in texts] for name, texts in written.items()})
    for name, texts in written.items():
        print(f"{name}: {spacing.joined(texts[0])}")


def infilling(documents: list[list[str]], encoder: Any, lm: Any) -> None:
    gaps = [1 + integer(0, "gap", number) % (len(sentences) - 2) for number, sentences in enumerate(documents)]
    texts = [spacing.joined([*one[:gap], "___", *one[gap + 1 :]]) for one, gap in zip(documents, gaps, strict=True)]
    systems = {"planned": {}, "prefix only, greedy": {"greedy": True}, "prefix only, sampled": {"candidates": 1}}

    def rouges(options: dict[str, Any]) -> list[float]:
        filled = zip(steerlet.infill(texts, plan=encoder, lm=lm, **options), documents, gaps, strict=True)
        return [float(rouge_score(x.text, one[gap], rouge_keys="rouge1")["rouge1_fmeasure"]) for x, one, gap in filled]

    show("ROUGE-1", {name: rouges(options) for name, options in systems.items()})


def main() -> None:
    measures = {one.__name__: one for one in (coherence, infilling)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("encoder")
    parser.add_argument("source")
    parser.add_argument("--lm", default="distilbert/distilgpt2")
    parser.add_argument("--split", default="test")
    parser.add_argument("--documents", type=int)
    args = parser.parse_args()
    encoder = steerlet.load(args.encoder)
    outlines = map(encoder.splitter, Source(args.source, None, {}).documents(args.split))
    documents = list(islice((outline.sentences for outline in outlines if len(outline) >= 3), args.documents))
    print(f"{len(documents)} documents")
    measures[args.measure](documents, encoder, steerlet.load_lm(args.lm))


if __name__ == "__main__":
    main()
