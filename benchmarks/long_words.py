"""How often a list of words of several tokens is written, plainly and steered. The list is model-written."""

import argparse
import statistics

import steerlet
from steerlet.data.words import WordList
from steerlet.evaluation.intervals import with_intervals
from steerlet.generation.diversity import dist
from steerlet.guides.pplm.prefixes import SENTIMENT, TOPIC

WORDS = (
    *("thunderstorm", "drizzle", "blizzard", "hailstorm", "downpour", "overcast", "heatwave", "snowstorm", "sleet"),
    *("cloudburst", "frosty", "gale", "misty", "muggy", "rainstorm", "snowdrift", "heavy rain", "cold front"),
    *("strong winds", "blue sky", "bad weather", "dark clouds", "high pressure", "morning fog"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lm", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=32)
    args = parser.parse_args()
    lm = steerlet.load_lm(args.lm)
    listed = WordList("weather", tuple(word for word in WORDS if len(lm.tokens.word(word)) > 1))
    print(f"{len(listed.words)} words of several tokens")
    for name, how in {"plain": {"strength": 0}, "weighted": {"method": "weighted"}, "PPLM": {}}.items():
        samples = steerlet.generate([*SENTIMENT, *TOPIC], lm=lm, words=listed, max_new_tokens=args.tokens, **how)
        counts = [[1, len(listed.pattern.findall(sample.text))] for sample in samples]
        found = with_intervals(enumerate(counts), lambda totals: {"each": totals[1] / totals[0]})
        low, high = found["each_interval"]
        variety = statistics.mean(dist(sample.token_ids, 2) for sample in samples)
        print(f"{name}: {found['each']:.2f} ({low:.2f}–{high:.2f}) in a sample, Dist-2 {variety:.3f}")
        print(f"  {samples[6].prompt + samples[6].text!r}", flush=True)


if __name__ == "__main__":
    main()
