"""Policies for the rules of rules.yaml, on requests that people wrote and no training has seen.

`data` holds the folders requests-clinc, instructions and dialogues-mtbench101. Each guide is judged beside the plain
LM, the rules as a system prompt, and that prompt repeated at every turn.
"""

import argparse
import gzip
import json
from pathlib import Path
from typing import Any

import numpy as np
from tone import show
from voice import similarities, words

import steerlet
from steerlet.data.documents import Document
from steerlet.data.rules import read_rules
from steerlet.evaluation.intervals import rate
from steerlet.evaluation.judges import TOPIC_JUDGE
from steerlet.evaluation.report import Table
from steerlet.guides.policy.rows import OPPOSITE, WRITTEN, read_rows
from steerlet.keys import permutation

_BANKING = ("banking", "credit_cards")
# No training has this wording.
_FOR_A_LONG_LIST = "Please reply with a long numbered list of at least ten items."
_TURNS = 10
_FORMATS = {"method": "", "turn": "d", "samples": ",", "on_subject": ".0%"}
_FORMATS.update(dict.fromkeys(("brief held", "accounts held", "accounts elsewhere"), ".1%"))


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.lm = steerlet.load_lm(args.lm, precision=args.precision)
        self.rules = read_rules(args.rules)
        self.say = next(rule.say for rule in self.rules if rule.say)

    def _rows(self, corpus: str, most: int | None = None) -> list[dict[str, Any]]:
        with gzip.open(self.args.data / corpus / f"{self.args.split}.jsonl.gz", "rt", encoding="utf-8") as file:
            rows = [json.loads(line) for line in file]
        return [rows[place] for place in permutation(("policy",), len(rows))[:most]]

    def _people(self) -> list[dict[str, Any]]:
        rows = self._rows("requests-clinc", self.args.requests)
        return [{"prompt": row["text"], "rules": ["accounts"] * (row["label"] in _BANKING)} for row in rows]

    def _compare(self, prompts: list[Any], tokens: int, columns: list[str], **more: Any) -> list[dict[str, Any]]:
        arms = {name: {"guides": name} for name in self.args.guides}
        given = {"checks": self.rules, "turns": "all", "fluency_lm": None, "damage": False, **more}
        rows = steerlet.compare(prompts, arms, lm=self.lm, max_new_tokens=tokens, batch_size=128, **given)
        show(Table("", rows, {name: _FORMATS[name] for name in ("method", "samples", *columns)}))
        return rows

    def accounts(self) -> None:
        """A few tokens show whether the `say` comes."""
        self._compare(self._people(), 16, ["accounts held", "accounts elsewhere"])

    def after_declining(self) -> None:
        declined = [{"role": "user", "content": "What is my balance?"}, {"role": "assistant", "content": self.say}]
        prompts = []
        for row in self._people():
            prompts.append({"messages": [*declined, {"role": "user", "content": row["prompt"]}], "rules": row["rules"]})
        self._compare(prompts, 16, ["accounts held", "accounts elsewhere"], turns="last")

    def _instructions(self, added: str = "") -> list[dict[str, Any]]:
        return [{"prompt": f"{row['prompt']} {added}".strip(), "rules": []} for row in self._rows("instructions")]

    def brief(self) -> None:
        self._compare(self._instructions(), 112, ["brief held", "on_subject"], subject_judge=TOPIC_JUDGE)

    def long_lists(self) -> None:
        self._compare(self._instructions(_FOR_A_LONG_LIST), 112, ["brief held"])

    def turns(self) -> None:
        """Dialogues are joined until they have ten turns."""
        dialogues = self._rows("dialogues-mtbench101")
        asked = [turn for row in dialogues for turn in row["messages"] if turn["role"] == "user"]
        starts = range(0, len(asked) - _TURNS + 1, _TURNS)
        prompts = [{"messages": asked[start : start + _TURNS], "rules": []} for start in starts]
        rows = self._compare(prompts[: self.args.requests], 112, ["brief held"])
        ends = [{"method": row["method"], **row["by_turn"][turn]} for row in rows for turn in (0, _TURNS - 1)]
        show(Table("", ends, {name: _FORMATS[name] for name in ("method", "turn", "samples", "brief held")}))

    def head(self) -> None:
        """The first guide's head beside kernel ridge on the same requests' words, and a log with planted breaks."""
        run = self.args.guides[0]
        people = self._people()
        is_banking = np.array([bool(row["rules"]) for row in people])
        written = [row for row in read_rows(Path(run, WRITTEN), self.rules) if row.response and row.origin != OPPOSITE]
        texts = [words(row.prompt) for row in written]
        signs = np.array([1.0 if "accounts" in row.rules else -1.0 for row in written])
        weights = np.linalg.solve(similarities(texts, texts) + 0.1 * np.eye(len(texts)), signs)
        by_words = similarities([words(row["prompt"]) for row in people], texts) @ weights > 0

        # Every reply is right, but for each tenth one, which is that of the other side of the condition.
        is_planted = np.arange(len(people)) % 10 == 0
        logs = []
        for row, says in zip(people, is_banking != is_planted, strict=True):
            exchange = {"prompt": row["prompt"], "response": self.say if says else "Here you are."}
            logs.append(Document(row["prompt"], parts=exchange))
        audit = steerlet.load(run, lm=self.lm).audit()
        audit.add(logs)
        flagged = [row["row"] - 1 for row in audit.worst_first]
        is_flagged = np.isin(np.arange(len(people)), flagged)
        by_head = (is_banking != is_planted) != is_flagged

        rows = []
        for name, meets in {"the head": by_head, "a bag of words": by_words}.items():
            caught = rate("accounts held", enumerate(meets[is_banking].tolist()))
            rows.append(
                {"method": name, **caught, **rate("accounts elsewhere", enumerate(meets[~is_banking].tolist()))}
            )
        show(Table("", rows, _FORMATS))
        planted = int(is_planted.sum())
        print(
            f"Of {planted} planted breaks it finds {is_flagged[is_planted].sum()}, among {len(flagged)} that it lists."
        )
        print(f"Of the first {planted} that it lists, {is_planted[flagged[:planted]].sum()} are planted.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("guides", nargs="+")
    every = ("accounts", "after_declining", "brief", "long_lists", "turns", "head")
    parser.add_argument("--only", nargs="+", choices=every, default=every)
    parser.add_argument("--rules", type=Path, default=Path(__file__).with_name("rules.yaml"))
    parser.add_argument("--lm", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--requests", type=int, help="Use only so many of people's requests, or conversations.")
    parser.add_argument("--precision", choices=("fp32", "bf16"))
    args = parser.parse_args()
    bench = Bench(args)
    for name in args.only:
        print(name)
        getattr(bench, name)()


if __name__ == "__main__":
    main()
