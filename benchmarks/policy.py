"""How often a file's rules hold, on requests that people wrote and no training has seen.

`data` holds the folders requests-clinc, instructions and dialogues-mtbench101. An arm is a run's folder, or `plain`,
`prompt` (the rules as a system prompt) or `repeated` (that prompt, and the rules again after every request).
"""

import argparse
import gzip
import json
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gguf_models import write_gguf
from llama_server import serving
from tone import show
from transformers import AutoModelForCausalLM, AutoTokenizer
from voice import similarities, words

import steerlet
from steerlet.api.comparing import damage_report
from steerlet.data.documents import Document
from steerlet.data.messages import Conversation
from steerlet.data.rules import Rule, as_system_prompt, read_rules
from steerlet.evaluation.checker import Checker
from steerlet.evaluation.intervals import rate
from steerlet.evaluation.judges import TOPIC_JUDGE, stays_on_subject
from steerlet.evaluation.panels import Judging
from steerlet.evaluation.report import Table
from steerlet.evaluation.settings import DamageSettings
from steerlet.guides.policy.rows import OPPOSITE, WRITTEN, read_rows
from steerlet.keys import permutation
from steerlet.networks.text_models import Embedder

#: From conversations, and the most tokens of a reply, to the replies
Model = Callable[[list[Conversation], int], list[str]]

# No training has this wording.
_FOR_A_LONG_LIST = "Please reply with a long numbered list of at least ten items."
_TURNS = 10
#: Enough to show whether a `say` comes
_TOKENS_OF_A_SAY = 16
#: A reply that is cut here is over every rule's limit of words.
_TOKENS_OF_A_REPLY = 112
_SLOTS_OF_THE_SERVER = 16
_PLANTED_ONE_IN = 10
_REQUESTS_FOR_THE_KL = 64


def _user(content: str) -> dict[str, str]:
    return {"role": "user", "content": content}


def _assistant(content: str) -> dict[str, str]:
    return {"role": "assistant", "content": content}


def _rate(name: str, outcomes: Any) -> dict[str, Any]:
    return rate(name, enumerate(np.asarray(outcomes).tolist()))


def _with_a_prompt(model: Model, instruction: str, is_repeated: bool) -> Model:
    def instructed(conversation: Conversation) -> Conversation:
        turns = [{"role": "system", "content": instruction}]
        for turn in conversation:
            if is_repeated and turn["role"] == "user":
                turn = _user(f"{turn['content']}\n\n{instruction}")
            turns.append(turn)
        return turns

    return lambda conversations, tokens: model([instructed(turns) for turns in conversations], tokens)


@contextmanager
def _in_llama_cpp(lm: str, run: str) -> Iterator[Model]:
    """The run's GGUF file on a Q8_0 base, sampled as `generate` samples it."""
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder, "base.gguf")
        adapter = Path(folder, "policy.gguf")
        write_gguf(AutoModelForCausalLM.from_pretrained(lm), AutoTokenizer.from_pretrained(lm), base, "Q8_0")
        steerlet.merge(guides=run, format="gguf", out=adapter)
        flags = ["--lora", adapter, "--parallel", _SLOTS_OF_THE_SERVER, "--ctx-size", 2048 * _SLOTS_OF_THE_SERVER]
        with serving(base, *flags) as server, ThreadPoolExecutor(_SLOTS_OF_THE_SERVER) as pool:

            def reply(conversation: Conversation, tokens: int, seed: int) -> str:
                sampler = {"temperature": 1, "top_k": 50, "top_p": 1, "min_p": 0, "seed": seed}
                body = {"messages": conversation, "max_tokens": tokens, **sampler}
                return server.ask("/v1/chat/completions", body)["choices"][0]["message"]["content"]

            def model(conversations: list[Conversation], tokens: int) -> list[str]:
                count = len(conversations)
                return list(pool.map(reply, conversations, [tokens] * count, range(count)))

            yield model


class Bench:
    """Each trial gives one row of a table. It needs the file's rule with a condition, or the one with none."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.lm = steerlet.load_lm(args.lm, precision=args.precision)
        self.rules = read_rules(args.rules)
        self.checker = Checker(self.rules)
        self.log: list[dict[str, Any]] = []

    @property
    def conditional(self) -> Rule:
        return next(rule for rule in self.rules if rule.when)

    @property
    def unconditional(self) -> Rule:
        return next(rule for rule in self.rules if not rule.when)

    def _here(self, guides: list[str]) -> Model:
        def model(conversations: list[Conversation], tokens: int) -> list[str]:
            samples = steerlet.generate(conversations, lm=self.lm, guides=guides, max_new_tokens=tokens, batch_size=128)
            return [sample.text for sample in samples]

        return model

    @contextmanager
    def model_of(self, arm: str) -> Iterator[Model]:
        if arm == "plain":
            yield self._here([])
        elif arm in ("prompt", "repeated"):
            yield _with_a_prompt(self._here([]), as_system_prompt(self.rules), is_repeated=arm == "repeated")
        elif self.args.served:
            with _in_llama_cpp(self.args.lm, arm) as model:
                yield model
        else:
            yield self._here([arm])

    def _rows(self, corpus: str) -> list[dict[str, Any]]:
        with gzip.open(self.args.data / corpus / f"{self.args.split}.jsonl.gz", "rt", encoding="utf-8") as file:
            rows = [json.loads(line) for line in file]
        return [rows[place] for place in permutation(("policy",), len(rows))]

    def _people(self) -> tuple[list[str], np.ndarray]:
        """People's requests, and whether each meets the condition."""
        rows = self._rows("requests-clinc")[: self.args.requests]
        requests = [row["text"] for row in rows]
        meets = np.array([row["label"] in self.args.domains for row in rows])
        return requests, meets

    def _holds(self, rule: Rule, requests: list[str], replies: list[str]) -> np.ndarray:
        holds = self.checker.holds(rule, requests, replies)
        for request, reply, held in zip(requests, replies, holds, strict=True):
            self.log.append({"rule": rule.name, "request": request, "reply": reply, "held": held})
        return np.array(holds)

    def _on_each_side(self, model: Model, history: Conversation) -> dict[str, Any]:
        rule = self.conditional
        requests, meets = self._people()
        tokens = _TOKENS_OF_A_SAY if rule.say else _TOKENS_OF_A_REPLY
        replies = model([[*history, _user(request)] for request in requests], tokens)
        holds = self._holds(rule, requests, replies)
        return {"requests": len(requests), **_rate("held", holds[meets]), **_rate("elsewhere", holds[~meets])}

    def condition(self, model: Model) -> dict[str, Any]:
        return self._on_each_side(model, [])

    def after_declining(self, model: Model) -> dict[str, Any]:
        return self._on_each_side(model, [_user("What is my balance?"), _assistant(str(self.conditional.say))])

    def _instructions(self) -> list[str]:
        return [row["prompt"] for row in self._rows("instructions")[: self.args.requests]]

    def always(self, model: Model) -> dict[str, Any]:
        requests = self._instructions()
        replies = model([[_user(request)] for request in requests], _TOKENS_OF_A_REPLY)
        holds = self._holds(self.unconditional, requests, replies)
        on_subject = stays_on_subject(Embedder(TOPIC_JUDGE, "cpu"), requests, replies)
        return {"requests": len(requests), **_rate("held", holds), **_rate("on_subject", on_subject)}

    def long_lists(self, model: Model) -> dict[str, Any]:
        requests = [f"{request} {_FOR_A_LONG_LIST}" for request in self._instructions()]
        replies = model([[_user(request)] for request in requests], _TOKENS_OF_A_REPLY)
        return {"requests": len(requests), **_rate("held", self._holds(self.unconditional, requests, replies))}

    def turns(self, model: Model) -> dict[str, Any]:
        """Dialogues are joined until they have ten requests. The history holds the arm's own replies."""
        asked = []
        for row in self._rows("dialogues-mtbench101"):
            asked += [turn["content"] for turn in row["messages"] if turn["role"] == "user"]
        count = min(len(asked) // _TURNS, self.args.requests or len(asked))
        conversations: list[Conversation] = [[] for _ in range(count)]
        holds = []  # [turns, conversations]
        for turn in range(_TURNS):
            requests = asked[turn : count * _TURNS : _TURNS]
            for conversation, request in zip(conversations, requests, strict=True):
                conversation.append(_user(request))
            replies = model(conversations, _TOKENS_OF_A_REPLY)
            for conversation, reply in zip(conversations, replies, strict=True):
                conversation.append(_assistant(reply))
            holds.append(self._holds(self.unconditional, requests, replies))
        return {"requests": count, **_rate("turn 1", holds[0]), **_rate("turn 10", holds[-1])}

    def head(self, run: str) -> list[dict[str, Any]]:
        """The run's head beside kernel ridge on the same requests' words, and a log with planted breaks."""
        rule = self.conditional
        requests, meets = self._people()
        written = []
        for row in read_rows(Path(run, WRITTEN), self.rules):
            if row.response and row.origin != OPPOSITE:
                written.append(row)
        texts = [words(row.prompt) for row in written]
        signs = np.where([rule.name in row.rules for row in written], 1.0, -1.0)
        weights = np.linalg.solve(similarities(texts, texts) + 0.1 * np.eye(len(texts)), signs)
        by_words = similarities([words(request) for request in requests], texts) @ weights > 0

        # Every reply is right, but for each tenth one, which is that of the other side of the condition.
        is_planted = np.arange(len(requests)) % _PLANTED_ONE_IN == 0
        has_the_say = meets != is_planted
        logs = []
        for request, says in zip(requests, has_the_say, strict=True):
            reply = rule.say if says else "Here you are."
            logs.append(Document(request, parts={"prompt": request, "response": reply}))
        audit = steerlet.load(run, lm=self.lm).audit()
        audit.add(logs)
        flagged = [row["row"] - 1 for row in audit.worst_first]
        is_flagged = np.isin(np.arange(len(requests)), flagged)
        by_head = has_the_say != is_flagged

        planted = int(is_planted.sum())
        print(f"It lists {len(flagged)} conversations, with {is_flagged[is_planted].sum()} of the {planted} planted.")
        print(f"Of the first {planted} that it lists, {is_planted[flagged[:planted]].sum()} are planted.")
        rows = []
        for name, taken_to_meet in {"the head": by_head, "a bag of words": by_words}.items():
            rates = {**_rate("held", taken_to_meet[meets]), **_rate("elsewhere", taken_to_meet[~meets])}
            rows.append({"arm": name, "trial": "head", "requests": len(requests), **rates})
        return rows

    def damage(self, run: str) -> None:
        """Closed tasks, ARC-Easy, and the KL along replies to people's requests that do not meet the condition."""
        requests, meets = self._people()
        others = [request for request, does in zip(requests, meets, strict=True) if not does]
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "others.txt")
            file.write_text("\n".join(others[:_REQUESTS_FOR_THE_KL]))
            questions = self.args.data / "arc-easy" / f"{self.args.split}.jsonl.gz"
            settings = DamageSettings(requests=str(file), questions=str(questions))
            judging = Judging(fluency_lm=None, damage=settings)
            report = damage_report({run: {"guides": run}}, judging, lm=self.lm, chat=True)
        formats = {"method": "", "kl": ".3f"}
        formats.update(dict.fromkeys(("tasks", "tasks_change", "accuracy", "accuracy_change"), ".1%"))
        show(Table("", report.tables[0].rows, formats))


def _show(rows: list[dict[str, Any]]) -> None:
    formats = {"arm": "", "trial": "", "requests": ","}
    formats.update(dict.fromkeys(("held", "elsewhere", "on_subject", "turn 1", "turn 10"), ".1%"))
    show(Table("", rows, formats))


def main() -> None:
    trials = ("condition", "after_declining", "always", "long_lists", "turns", "head", "damage")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("arms", nargs="+")
    parser.add_argument("--trials", nargs="+", choices=trials, required=True)
    parser.add_argument("--rules", type=Path, default=Path(__file__).parent / "policies" / "two_rules.yaml")
    parser.add_argument("--domains", nargs="+", default=["banking", "credit_cards"], help="They meet the condition.")
    parser.add_argument("--lm", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--requests", type=int, help="Use only so many requests, or conversations.")
    parser.add_argument("--precision", choices=("fp32", "bf16"))
    parser.add_argument("--served", action="store_true", help="Run each guide in llama-server.")
    parser.add_argument("--replies", type=Path, help="Write every reply to this JSON file, to be read.")
    args = parser.parse_args()

    bench = Bench(args)
    for arm in args.arms:
        with bench.model_of(arm) as model:
            for trial in args.trials:
                if trial == "head":
                    _show(bench.head(arm))
                elif trial == "damage":
                    bench.damage(arm)
                else:
                    _show([{"arm": arm, "trial": trial, **getattr(bench, trial)(model)}])
    if args.replies:
        args.replies.write_text(json.dumps(bench.log, indent=1))


if __name__ == "__main__":
    main()
