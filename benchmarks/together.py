"""What a plan, a topic and an energy each do alone, and what is left of it when all three are used.

Without a plan, the writer is a decoder that was trained as long with no conditioning. The topic is judged for each
sentence by a sentence encoder, and the energy's effect by a second energy. Neither takes any part in the writing.
An energy's gain is the chosen document's s less the mean of its candidates', which is what a blind choice would expect.
"""

import argparse
from statistics import fmean
from typing import Any

import steerlet
from steerlet.evaluation.intervals import share
from steerlet.evaluation.judges import TOPIC_JUDGE, TopicJudge
from steerlet.guides.energy.analyses import repeated


class Witness:
    """A scorer that favours nothing, and keeps the candidates in the order they were written."""

    def __init__(self) -> None:
        self.texts: list[str] = []

    def score(self, prompt: str, texts: list[str]) -> list[float]:
        self.texts += texts
        return [0.0] * len(texts)


def realism(energy: Any, texts: list[str]) -> list[float]:
    """Each text's s for a continuation's worth of tokens. Unlike `steerlet.score`, it reads every token."""
    encoded = energy.tokens.encode([" ".join(text.split()) for text in texts])
    totals = energy.weigh(energy.tokens, [[]], [encoded])[0].tolist()
    return [s / max(len(ids) / energy.spec.continuation_tokens, 1) for s, ids in zip(totals, encoded, strict=True)]


def cell(counts: list[list[float]], form: str) -> str:
    found = share("mean", enumerate(counts))
    return "{:{f}} ({:{f}} to {:{f}})".format(found["mean"], *found["mean_interval"], f=form)


def realism_cells(energy: Any, chosen: list[str], candidates: list[str]) -> list[str]:
    """s, and where there was a choice, its gain."""
    scores = realism(energy, chosen)
    level = cell([[s, 1] for s in scores], ".2f")
    if not candidates:
        return [level, ""]
    pool, size = realism(energy, candidates), len(candidates) // len(chosen)
    return [level, cell([[s - fmean(pool[i * size : (i + 1) * size]), 1] for i, s in enumerate(scores)], "+.2f")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("plan", "no_plan", "topic", "energy", "judge"):
        parser.add_argument(f"--{name}", required=True)
    for name, default in {"documents": 32, "sentences": 6, "candidates": 8, "max_new_tokens": 220}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--strength", type=float, help="The topic's.")
    parser.add_argument("--rows", nargs="+", help="By default, all.")
    args = parser.parse_args()
    plan = {"plan": steerlet.load(args.plan), "sentences": args.sentences}
    plain, topic = {"plan": steerlet.load(args.no_plan)}, {"words": args.topic, "strength": args.strength}
    energy = {"energy": steerlet.load(args.energy), "candidates": args.candidates}
    arms: dict[str, dict[str, Any]] = {
        "None": plain,
        "Plan": plan,
        "Topic": plain | topic,
        "Energy": plain | energy,
        "Plan and topic": plan | topic,
        "All three": plan | topic | energy,
    }
    if unknown := set(args.rows or []) - arms.keys():
        parser.error(f"there is no row {min(unknown)!r}. The rows are: {', '.join(arms)}.")
    by_topic, judge = TopicJudge(TOPIC_JUDGE, [args.topic], None), steerlet.load(args.judge)

    columns = [f"Ends after {args.sentences} sentences", "Sentences on topic"]
    columns += ["The energy's s", "Its gain", "The judge's s", "Its gain", "Repeated 4-grams"]
    print(f"| Guides | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    sizes = {"samples": args.documents, "max_new_tokens": args.max_new_tokens, "batch_size": 32}
    for name in args.rows or arms:
        guides, witness = arms[name], Witness()
        samples: Any = steerlet.generate(scorer=witness if "energy" in guides else None, **sizes, **guides)
        texts = [[text for section in sample.sections for text in section["sentences"]] for sample in samples]
        ends = [[sample.ended and len(own) == args.sentences, 1] for sample, own in zip(samples, texts, strict=True)]
        on_topic = [[by_topic.classify(own).count(args.topic), len(own)] for own in texts]
        # As the witness is shown them
        whole = [guides["plan"].lm.tokens.decode(sample.token_ids) for sample in samples]
        real = [part for by in (energy["energy"], judge) for part in realism_cells(by, whole, witness.texts)]
        repeats = [[repeated([], sample.token_ids), len(sample.token_ids)] for sample in samples]
        cells = [name, cell(ends, ".0%"), cell(on_topic, ".0%"), *real, cell(repeats, ".1%")]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
