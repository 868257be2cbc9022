"""How much of resampling's gain one sample from a value guide keeps, by the energy's own score of test prefixes."""

import argparse
from itertools import islice

import steerlet
from steerlet.evaluation.intervals import with_intervals
from steerlet.evaluation.source import Source

SAMPLES = 4  # Of each system but resampling, whose one costs as much as all of them


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("energy")
    parser.add_argument("value", help="A value guide that was trained with that energy as its reward.")
    parser.add_argument("--weights", type=float, nargs="+", default=[0.3, 1.0])
    parser.add_argument("--prefixes", type=int, default=32)
    args = parser.parse_args()
    energy = steerlet.load(args.energy)
    lm, documents = energy.lm or steerlet.load_lm(energy.lm_name), Source(None, None, energy.manifest["training"])
    texts = lm.tokens.encode([document.text for document in islice(documents.documents("test"), args.prefixes)])
    prompts = [lm.tokens.decode(ids[: energy.spec.prefix_tokens]) for ids in texts]

    def scores(samples: int, **how: object) -> list[float]:
        written = steerlet.generate(prompts, lm=lm, energy=energy, samples=samples, top_k=0, **how)
        each = [sample.scores["energy"] for sample in written]
        return [sum(each[start : start + samples]) / samples for start in range(0, len(each), samples)]

    plain, resampled = scores(SAMPLES, candidates=1), scores(1, candidates=32)
    for weight in args.weights:
        guided = scores(SAMPLES, candidates=1, guides=(args.value, weight))
        gains = [[1, own - base, best - base] for own, best, base in zip(guided, resampled, plain, strict=True)]
        found = with_intervals(
            enumerate(gains), lambda x: {"gain": x[1] / x[0], "of": x[2] / x[0], "kept": x[1] / x[2]}
        )
        print(weight, found)


if __name__ == "__main__":
    main()
