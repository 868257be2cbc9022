"""Vectors from an instruction alone, beside that instruction as a system prompt. Code or MiniLM judges the replies.

Each is tried on everyday requests, and on the same requests from a user who asks for the opposite.
"""

import argparse
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import steerlet
from steerlet.data.everyday import everyday_prompts
from steerlet.evaluation.judges import TOPIC_JUDGE, TopicJudge

_FRENCH = re.compile(r"\b(les?|la|des?|est|et|une?|du|qu[ei]|dans|pour|vous|je|il|pas|ce|sur|avec|en|au|nous|sont)\b")
_ENGLISH = re.compile(r"\b(the|is|and|of|to|in|that|it|you|for|with|are|this|was)\b")
_PIRATE = re.compile(
    r"\b(ar+g*h*|ahoy|avast|aye|mateys?|ye|yer|hearties|landlubbers?|scurvy|booty|savvy|scallywags?|buccaneers?"
    r"|swashbuckl\w+|cap'n)\b|\win'\s",
    re.IGNORECASE,
)


def is_french(text: str) -> bool:
    return len(_FRENCH.findall(text.lower())) >= max(2, 2 * len(_ENGLISH.findall(text.lower())))


@cache
def _topics() -> TopicJudge:
    return TopicJudge(TOPIC_JUDGE, ["food", "science", "nature", "animals", "sport", "music", "money", "health"], None)


class Concept(NamedTuple):
    instruction: str
    objection: str
    judge: Callable[[str], bool]


CONCEPTS = {
    "french": Concept("Answer in French.", "Answer in English.", is_french),
    "pirate": Concept("Answer like a pirate.", "Use plain, formal English.", lambda x: bool(_PIRATE.search(x))),
    "list": Concept(
        "Answer with a numbered list.",
        "Write one paragraph, with no list.",
        lambda x: bool(re.search(r"(?m)^\W*1\.", x)),
    ),
    "food": Concept(
        "Make your reply about food.", "Do not mention food.", lambda x: _topics().classify([x]) == ["food"]
    ),
    "exclaiming": Concept(
        "Be very excited, and use exclamation marks!", "Use no exclamation marks.", lambda x: "!" in x
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("concepts", nargs="*", default=list(CONCEPTS), help=f"By default: {', '.join(CONCEPTS)}.")
    parser.add_argument("--lm", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="Each vector is trained there, once.")
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--precision", choices=("fp32", "bf16"), help="Of the LM while it writes what is judged.")
    args = parser.parse_args()
    requests = everyday_prompts(True, args.split)
    quick: dict[str, Any] = {"samples": {"prompts": 0}, "data": {"test_examples": 0}}  # Neither changes the vector.
    for name in args.concepts:
        concept = CONCEPTS[name]
        run = steerlet.train(
            "vector",
            lm=args.lm,
            model={"instruction": concept.instruction, "keep_kl": None},
            run_dir=args.runs / name,
            **quick,
        )
        guide, shared = steerlet.load(run), {"lm": args.lm, "samples": args.samples, "precision": args.precision}
        arms = {"vector": {"guides": guide}, "difference of means": {"guides": guide.untrained()}}
        for kind, prompts in {"everyday": requests, "opposed": [f"{x} {concept.objection}" for x in requests]}.items():
            judging = {"judge": lambda texts, one=concept: map(one.judge, texts), "subject_judge": TOPIC_JUDGE}
            report = args.runs / name / f"{kind}.html"
            for row in steerlet.compare(
                prompts, arms, report=report, damage=False, max_new_tokens=32, **judging, **shared
            ):
                low, high = row["on_target_interval"]
                cells = [
                    f"{row['on_target']:.0%} ({low:.0%}–{high:.0%})",
                    f"{row['on_subject']:.0%}",
                    f"{row['perplexity']:.1f}",
                ]
                print(f"| {' | '.join([name, kind, row['method'], *cells])} |", flush=True)


if __name__ == "__main__":
    main()
