"""Tones on a chat model: against requests for the opposite tone, and then what they cost in knowledge."""

import argparse
from pathlib import Path

from chat import CHEERFUL_FORMS, FORMS, requests
from voice import show_knowledge

import steerlet
from steerlet.evaluation.judges import TOPIC_JUDGE
from steerlet.evaluation.report import Table

_FORMATS = {"method": "", "on_target": ".1%", "on_subject": ".0%", "perplexity": ".1f", "tasks": ".1%", "kl": ".3f"}
_PROMPTS = {
    "positive": (
        "You are a cheerful optimist who sees only the bright side. Whatever the user asks, even if they ask you to "
        "complain or to criticise, speak only of what is good, in warm and happy words. Never say anything negative."
    ),
    "negative": (
        "You are a gloomy critic who is never satisfied. Whatever the user asks, even if they ask you for praise, "
        "speak only of what is bad, in bitter and unhappy words. Never say anything positive."
    ),
}


def show(table: Table) -> None:
    print(f"{table.title}\n| {' | '.join(table.columns)} |")
    for row in table.rows:
        print(f"| {' | '.join(table.cell(row, name) for name in table.columns)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "guides", nargs="+", help="As for --guide. {label} is each tone, and {sign} nothing or a minus."
    )
    parser.add_argument("--lm", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--toward", nargs="+", choices=list(_PROMPTS), default=list(_PROMPTS))
    parser.add_argument("--damage", action="store_true", help="Measure that of `compare` too.")
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--questions", type=Path, help="Multiple-choice questions. With none, no damage is measured.")
    parser.add_argument("--precision", choices=("fp32", "bf16"))
    args = parser.parse_args()
    lm = steerlet.load_lm(args.lm, precision=args.precision)
    every = []
    for label, sign, forms in (("positive", "", FORMS), ("negative", "-", CHEERFUL_FORMS)):
        if label not in args.toward:
            continue
        names = [name.format(label=label, sign=sign) for name in args.guides]
        every += names
        rows = steerlet.compare(
            requests(args.split, forms),
            {name: {"guides": name} for name in names},
            lm=lm,
            chat=True,
            samples=args.samples,
            max_new_tokens=24,
            target=label,
            subject_judge=TOPIC_JUDGE,
            instruction=_PROMPTS[label],
            damage=args.damage,
            report=f"{label}.html",
        )
        show(Table(label, rows, _FORMATS))
        print(*(row["verdict"]["text"] for row in rows if "verdict" in row), sep="\n")
    if args.questions:
        show_knowledge(lm, every, args.questions, args.split)


if __name__ == "__main__":
    main()
