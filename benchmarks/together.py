"""What a plan, a topic and an energy each do alone, and what is left of it when all three are used.

Without a plan, the writer is a decoder that was trained as long with no conditioning. The topic is judged for each
sentence by a sentence encoder, and the energy's effect by a second energy. Neither takes any part in the writing.
"""

import argparse
from typing import Any

import steerlet
from steerlet.evaluation.energy_analyses import repeated
from steerlet.evaluation.intervals import share
from steerlet.evaluation.judges import TOPIC_JUDGE, TopicJudge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("plan", "no_plan", "topic", "energy", "judge"):
        parser.add_argument(f"--{name}", required=True)
    for name, default in {"documents": 16, "sentences": 8, "candidates": 4, "max_new_tokens": 300}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    plan = {"plan": steerlet.load(args.plan), "sentences": args.sentences}
    plain, topic = {"plan": steerlet.load(args.no_plan)}, {"words": args.topic}
    energy = {"energy": steerlet.load(args.energy), "candidates": args.candidates}
    arms: dict[str, dict[str, Any]] = {
        "None": plain,
        "Plan": plan,
        "Topic": plain | topic,
        "Energy": plain | energy,
        "Plan and topic": plan | topic,
        "All three": plan | topic | energy,
    }
    by_topic, judge = TopicJudge(TOPIC_JUDGE, [args.topic], None), steerlet.load(args.judge)

    def cell(counts: list[list[float]], form: str) -> str:
        found = share("mean", enumerate(counts))
        return "{:{f}} ({:{f}} to {:{f}})".format(found["mean"], *found["mean_interval"], f=form)

    columns = [f"Ends after {args.sentences} sentences", "Sentences on topic", "The energy's s", "The judge's s"]
    print(f"| Guides | {' | '.join(columns)} | Repeated 4-grams |\n{'|---' * 6}|")
    for name, guides in arms.items():
        samples: Any = steerlet.generate(
            samples=args.documents, max_new_tokens=args.max_new_tokens, batch_size=32, **guides
        )
        texts = [[text for section in sample.sections for text in section["sentences"]] for sample in samples]
        ends = [[sample.ended and len(own) == args.sentences, 1] for sample, own in zip(samples, texts, strict=True)]
        on_topic = [[by_topic(own).count(args.topic), len(own)] for own in texts]
        whole = [" ".join(own) for own in texts]
        real = [cell([[one.score, 1] for one in steerlet.score(by, whole)], ".1f") for by in (energy["energy"], judge)]
        repeats = [[repeated([], sample.token_ids), len(sample.token_ids)] for sample in samples]
        cells = [name, cell(ends, ".0%"), cell(on_topic, ".0%"), *real, cell(repeats, ".1%")]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
