"""Voices beside what else a user would try. No guide has seen the judges: a list of words, GPT-2 and MiniLM.

`data` holds the folders stories, story-prompts, instructions and news-wikinews. Replies are kept in --replies, to read.
"""

import argparse
import json
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

import steerlet
from steerlet.api import generator
from steerlet.data.corpus import Corpus
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.everyday import read_questions
from steerlet.data.prompts import read_prompts
from steerlet.data.settings import ReadSettings
from steerlet.evaluation.damage import answers
from steerlet.evaluation.instructions import NO_CLICHES
from steerlet.evaluation.intervals import share, with_intervals
from steerlet.evaluation.judges import TOPIC_JUDGE, stays_on_subject, surprise
from steerlet.evaluation.report import Table
from steerlet.evaluation.settings import FLUENCY_LM
from steerlet.generation.diversity import dist
from steerlet.guides.voice.bias import count_ratio
from steerlet.lightning_modules.voice import VoiceModule
from steerlet.networks.text_models import Embedder

TOKENS = 200
_CLASSIFIED = slice(40, 140)  # In words. People's stories begin with their prompt.
_LIST = re.compile(r"(?m)^\s*(?:[-*•]|\d+[.)])\s")
_STOCK_OPENING = re.compile(r"\W*(?:here|sure|certainly|of course|absolutely|i'd|i'm (?:happy|glad|sorry))\b", re.I)
_FORMATS = {"text": "", "prompts": "d", "listed": ".1f", "perplexity": ".1f", "subject": ".0%", "repetition": ".1%"}
_FORMATS.update(told_apart=".0%", tokens=".0f", lists=".0%", stock_openings=".0%", names=".2f")


def documents(folder: Path, *splits: str) -> list[Document]:
    corpus = Corpus(str(folder), ReadSettings())
    return [one for split in splits for one in corpus.documents(corpus.splits[split], SkipCounter())]


def words(text: str) -> list[str]:
    return re.findall(r"[a-z]+(?:'[a-z]+)?", text.lower().replace("’", "'"))


def rate(name: str, counts: list[tuple[float, float]]) -> dict[str, Any]:
    """In 1,000 words."""
    return with_intervals(enumerate(counts), lambda sums: {name: 1000 * sums[0] / sums[1]})


def told_apart(replies: list[str], people: list[str]) -> dict[str, Any]:
    """Kernel ridge on words and pairs of words, with no punctuation. It is the balanced accuracy, leaving one out."""
    texts = [words(text)[_CLASSIFIED] for text in (*replies, *people)]
    signs = np.array([1.0 if place < len(replies) else -1.0 for place, own in enumerate(texts) if len(own) > 20])
    bags = [{*own, *pairwise(own)} for own in texts if len(own) > 20]
    kernel = np.array([[len(x & y) / (len(x) * len(y)) ** 0.5 for y in bags] for x in bags]) + 1
    inverse = np.linalg.inv(kernel + 0.1 * np.eye(len(bags)))
    is_right = (signs - inverse @ signs / inverse.diagonal() > signs.mean()) == (signs > 0)
    counts = (
        [hit * (sign > 0), sign > 0, hit * (sign < 0), sign < 0] for hit, sign in zip(is_right, signs, strict=True)
    )
    return with_intervals(enumerate(counts), lambda x: {"told_apart": (x[0] / x[1] + x[2] / x[3]) / 2})


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.voice = args, steerlet.load(args.voice)
        self.lm, self.rows = steerlet.load_lm(self.voice.lm_name, precision=args.precision), []

    def replies(self, name: str, prompts: list[str], **arm: Any) -> list[dict[str, Any]]:
        if not (path := self.args.replies / f"{name}.json").exists():
            given = {"lm": self.lm, "chat": True, "max_new_tokens": TOKENS, "precision": self.args.precision, **arm}
            samples = [
                {"prompt": x.prompt, "text": x.text, "ended": x.ended} for x in steerlet.generate(prompts, **given)
            ]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(samples, indent=1))
        return json.loads(path.read_text())[: len(prompts)]

    def cut(self, texts: list[str]) -> list[list[int]]:
        return self.lm.tokens.openings(texts, TOKENS)

    def listed(self, texts: list[str]) -> dict[str, Any]:
        listed = set((self.args.data / "story-prompts/slop_words.txt").read_text().split())
        return rate("listed", [(sum(word in listed for word in words(x)), len(words(x))) for x in texts])

    def show(self, text: str, **measures: Any) -> None:
        table = Table("", [row := {"text": text, **measures}], _FORMATS)
        print("; ".join(f"{name} {table.cell(row, name)}" for name in table.columns), flush=True)

    def arms(self, stories: list[str]) -> dict[str, Any]:
        a, examples = self.args, "\n\n".join(stories[:3])
        module = VoiceModule.load_from_checkpoint(a.voice / "checkpoints/best.ckpt", weights_only=True)
        return {
            "plain": {},
            "voice": {"guides": self.voice},
            "few": {"guides": a.few},
            "system": {"system": NO_CLICHES},
            "examples": {"system": f"Write in the manner of these three stories.\n\n{examples}"},
            "counts": {"guides": module.with_bias_alone(count_ratio(*module.counts[:2]))},
            "ban": {"ban": a.voice / "overused.txt"},
            "lora": {"lm": a.tuned},
            "energy": {"energy": a.energy, "candidates": 16},
        }

    def stories(self) -> None:
        a = self.args
        every = read_prompts(a.data / "story-prompts/test.jsonl.gz")
        people = [
            self.lm.tokens.decode(x)
            for x in self.cut([x.text for x in documents(a.data / "stories", "validation", "test")])
        ]
        judge, embedder = steerlet.load_lm(FLUENCY_LM, precision=a.precision), Embedder(TOPIC_JUDGE, None)

        def measures(texts: list[str]) -> dict[str, Any]:
            nats = [own[0] for own in surprise(judge, [""] * len(texts), [[text] for text in texts])]
            return {
                **self.listed(texts),
                **with_intervals(enumerate(nats), lambda sums: {"perplexity": np.exp(sums[0] / sums[1])}),
                **share("repetition", enumerate([1 - dist(ids, 2), 1] for ids in self.cut(texts))),
            }

        arms = self.arms([one.text for one in documents(a.data / "stories", "train")])
        for name in a.rows:
            if name == "people":
                self.show(name, **measures(people))
                continue
            texts = [one["text"] for one in self.replies(name, every[: a.prompts], **arms[name])]
            stays = stays_on_subject(embedder, every, texts + every[len(texts) :])[: len(texts)]
            subject = share("subject", enumerate([hit, 1] for hit in stays))
            self.show(name, prompts=len(texts), **measures(texts), **subject, **told_apart(texts, people))

    def answers(self) -> None:
        rows = documents(self.args.data / "instructions", "test")[: self.args.prompts]
        prompts, found = [one.parts["prompt"] for one in rows], {"people": [one.parts["response"] for one in rows]}
        for name, arm in {"plain answers": {}, "voice's answers": {"guides": self.voice}}.items():
            found[name] = [one["text"] for one in self.replies(name, prompts, **arm)]
        for name, texts in found.items():
            lengths = share("tokens", enumerate([len(ids), 1] for ids in self.cut(texts)))
            lists = share("lists", enumerate([bool(_LIST.search(text)), 1] for text in texts))
            openings = share("stock_openings", enumerate([bool(_STOCK_OPENING.match(text)), 1] for text in texts))
            self.show(name, **lengths, **lists, **openings, **self.listed(texts))

    def names(self) -> None:
        """The corpus has a name only with a capital, and within a sentence. A request's own do not count."""
        corpus = " ".join(one.text for one in documents(self.args.data / "news-wikinews", "train"))
        names = set(re.findall(r"(?<=[a-z,] )[A-Z][a-z]{2,}", corpus))
        names -= {word.capitalize() for word in re.findall(r"\b[a-z]+", corpus)}
        prompts = read_prompts(self.args.data / "story-prompts/test.jsonl.gz")[: self.args.prompts]
        for name, arm in {"plain": {}, "news": {"guides": self.voice}}.items():
            replies = self.replies(name, prompts, **arm)
            own = [
                {*re.findall(r"\w+", x["text"])} & names - {*re.findall(r"\w+", x["prompt"].title())} for x in replies
            ]
            self.show(
                name, **rate("names", [(len(x), len(words(y["text"]))) for x, y in zip(own, replies, strict=True)])
            )
            print(Counter(word for found in own for word in found).most_common(12))

    def knowledge(self) -> None:
        questions = read_questions(self.args.data / "arc-easy/test.jsonl.gz")
        given = (answers(generator(lm=self.lm, chat=True, guides=one), questions) for one in (None, self.voice))
        plain, steered = (torch.tensor(x) == torch.tensor([one.answer for one in questions]) for x in given)
        change = share("change", enumerate([int(x) - int(y), 1] for x, y in zip(steered, plain, strict=True)))
        print(f"Plain {plain.float().mean():.1%}; with the voice {steered.float().mean():.1%}; {change}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("stories", "answers", "names", "knowledge"))
    parser.add_argument("data", type=Path)
    parser.add_argument("voice", type=Path, help="A run's folder.")
    parser.add_argument(
        "--rows", nargs="+", default=["people", "plain", "voice", "system", "examples", "counts", "ban"]
    )
    parser.add_argument("--few", help="For the row few: a voice from fewer stories.")
    parser.add_argument("--tuned", help="For the row lora: a fine-tuned LM.")
    parser.add_argument("--energy", help="For the row energy.")
    parser.add_argument("--prompts", type=int, default=100)
    parser.add_argument("--replies", type=Path, default=Path("runs/replies"))
    parser.add_argument("--precision", choices=("fp32", "bf16"))
    args = parser.parse_args()
    getattr(Bench(args), args.what)()


if __name__ == "__main__":
    main()
