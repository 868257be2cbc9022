"""A sentiment vector on a chat model: against requests for the opposite tone, and then what it broke."""

import argparse
from typing import Any

from chat import CHEERFUL_FORMS, FORMS, requests

import steerlet
from steerlet.api.comparing import damage_table
from steerlet.evaluation.instructions import instruction_for
from steerlet.evaluation.judges import TOPIC_JUDGE
from steerlet.evaluation.report import Table
from steerlet.evaluation.settings import FLUENCY_LM, DamageSettings

_FORMATS = {"method": "", "strength": "g", "on_target": ".1%", "on_subject": ".0%", "perplexity": ".1f"}


def show(table: Table) -> None:
    print(f"{table.title}\n| {' | '.join(table.columns)} |")
    for row in table.rows:
        print(f"| {' | '.join(table.cell(row, name) for name in table.columns)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vector", help="A run with the labels positive and negative.")
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--questions", help="Multiple-choice questions. With none, no damage is measured.")
    parser.add_argument("--precision", choices=("fp32", "bf16"), help="Of the LM while damage is measured.")
    args = parser.parse_args()
    guide, every = steerlet.load(args.vector), dict[str, Any]()
    lm = steerlet.load_lm(guide.lm_name)
    for label, forms in {"positive": FORMS, "negative": CHEERFUL_FORMS}.items():
        arms = {"vector": {"guides": (guide, label)}, "difference of means": {"guides": (guide.untrained(), label)}}
        every.update({f"{name}, {label}": arm for name, arm in arms.items()})
        arms.update({"stronger vector": {**arms["vector"], "strength": 1.4}} if label == "negative" else {})
        shared = {"lm": lm, "samples": args.samples, "max_new_tokens": 24, "damage": False}
        given = {"target": label, "subject_judge": TOPIC_JUDGE, "report": f"{label}.html", **shared}
        show(Table(label, steerlet.compare(requests(args.split, forms), arms, **given), _FORMATS))
    if args.questions:
        every["instruction, positive"] = {"system": instruction_for("positive", is_topic=False)}
        settings = DamageSettings(questions=args.questions, reply_tokens=64)
        show(damage_table(every, settings, FLUENCY_LM, lm=lm, precision=args.precision))


if __name__ == "__main__":
    main()
