"""Distilled adapters beside their teacher, the plain LM, and plain LoRA fine-tuning, for a sentiment.

benchmarks/writing.py does the same for an energy, with the students as --tuned.
"""

import argparse
from pathlib import Path

from tone import show

import steerlet
from steerlet.data.prompts import read_prompts
from steerlet.evaluation.report import Table

_FORMATS = {"method": "", "on_target": ".1%", "perplexity": ".1f", "dist_2": ".2f", "seconds_per_sample": ".3f"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teacher", help="As --guide spells it.")
    parser.add_argument("lms", nargs="+", help="The student's run, and others.")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--count", type=int, default=200, help="So many prompts, from all over the file.")
    parser.add_argument("--target", default="positive")
    args = parser.parse_args()
    every = read_prompts(args.prompts)
    arms = {"teacher": {"guides": args.teacher}, **{name: {"lm": name} for name in args.lms}}
    prompts = every[:: max(len(every) // args.count, 1)][: args.count]
    rows = steerlet.compare(prompts, arms, target=args.target, max_new_tokens=24, damage=False)
    show(Table(args.target, rows, _FORMATS))
    plain, teacher, *others = rows
    for row in others:
        gain = (row["on_target"] - plain["on_target"]) / (teacher["on_target"] - plain["on_target"])
        print(
            f"{row['method']} keeps {gain:.0%} of the gain, at {row['perplexity'] / teacher['perplexity']:.2f} times."
        )


if __name__ == "__main__":
    main()
