"""Voices beside what else a user would try. No guide has seen the judges: a list of words, GPT-2 and MiniLM.

`data` holds the folders stories, story-prompts, arc-easy, author-twain and author-wells. Each row is `plain`, `people`,
`system`, `twain_system`, `examples` or a run's folder. Replies are kept in --replies, to read.
"""

import argparse
import json
import re
from collections import Counter
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

import steerlet
from steerlet.api import generator
from steerlet.calibration.anchor import Anchor
from steerlet.data.corpus import Corpus
from steerlet.data.documents import SkipCounter
from steerlet.data.everyday import read_questions
from steerlet.data.prompts import read_prompts
from steerlet.data.settings import ReadSettings
from steerlet.evaluation.baselines import NO_CLICHES
from steerlet.evaluation.damage import answers
from steerlet.evaluation.intervals import share, with_intervals
from steerlet.evaluation.judges import TOPIC_JUDGE, stays_on_subject, surprise
from steerlet.evaluation.report import Table
from steerlet.evaluation.settings import FLUENCY_LM
from steerlet.generation.diversity import dist
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import next_log_probs, summed_by_reply
from steerlet.networks.text_models import Embedder

TOKENS = 200
AUTHORS = ("twain", "wells")
_CLASSIFIED = slice(40, 140)  # In words. People's stories begin with their prompt.
_FORMATS = {"text": "", "listed": ".1f", "perplexity": ".1f", "subject": ".0%", "repetition": ".1%", "tokens": ".0f"}
_FORMATS.update(told_apart=".0%", names=".2f", right_author=".0%", longest_copy="d", change=".1%", kl=".3f")


def texts_of(folder: Path, *splits: str) -> list[str]:
    corpus = Corpus(str(folder), ReadSettings())
    return [document.text for split in splits for document in corpus.documents(corpus.splits[split], SkipCounter())]


def words(text: str) -> list[str]:
    return re.findall(r"[a-z]+(?:'[a-z]+)?", text.lower().replace("’", "'"))


def show(text: str, **measures: Any) -> None:
    row = {"text": text, **measures}
    table = Table("", [row], _FORMATS)
    print("; ".join(f"{name} {table.cell(row, name)}" for name in table.columns), flush=True)


def rate(name: str, counts: list[tuple[float, float]]) -> dict[str, Any]:
    """In 1,000 words."""
    return with_intervals(enumerate(counts), lambda sums: {name: 1000 * sums[0] / sums[1]})


def similarities(first: list[list[str]], second: list[list[str]]) -> np.ndarray:
    """The cosine of sets of words and pairs of words, and 1 for a bias."""
    rows, columns = ([{*text, *pairwise(text)} for text in texts] for texts in (first, second))
    return np.array([[len(x & y) / max(len(x) * len(y), 1) ** 0.5 for y in columns] for x in rows]) + 1


def told_apart(replies: list[str], people: list[str]) -> dict[str, Any]:
    """Kernel ridge on words, with no punctuation. It is the balanced accuracy, leaving one out."""
    every = [words(text)[_CLASSIFIED] for text in (*replies, *people)]
    signs = np.array([1.0 if place < len(replies) else -1.0 for place, text in enumerate(every) if len(text) > 20])
    texts = [text for text in every if len(text) > 20]
    inverse = np.linalg.inv(similarities(texts, texts) + 0.1 * np.eye(len(texts)))
    is_right = (signs - inverse @ signs / inverse.diagonal() > signs.mean()) == (signs > 0)
    counts = []
    for hit, sign in zip(is_right, signs, strict=True):
        counts.append([hit * (sign > 0), sign > 0, hit * (sign < 0), sign < 0])
    return with_intervals(enumerate(counts), lambda x: {"told_apart": (x[0] / x[1] + x[2] / x[3]) / 2})


def names_in(corpus: str) -> set[str]:
    """Words that it has only with a capital, and within a sentence."""
    capitalised = set(re.findall(r"(?<=[a-z,] )[A-Z][a-z]{2,}", corpus))
    return capitalised - {word.capitalize() for word in re.findall(r"\b[a-z]+", corpus)}


def longest_copy(replies: list[str], corpus: list[str]) -> int:
    """The longest run of words that a reply shares with a text of the corpus."""

    def runs(texts: list[str], length: int) -> set[tuple[str, ...]]:
        return {tuple(text[i : i + length]) for text in map(words, texts) for i in range(len(text) - length + 1)}

    length = 0
    while runs(replies, length + 1) & runs(corpus, length + 1):
        length += 1
    return length


def closed_kl(lm: FrozenLM, guide: Any, split: str) -> dict[str, Any]:
    """KL(plain ‖ guided) over the whole vocabulary, along plain replies to held-out closed tasks."""
    replies = [row.reply for row in Anchor(lm, [], True).built_in[split].first()]
    with lm.running():
        log_p = next_log_probs(lm, replies)
        with guide.hook(lm.model):
            log_q = next_log_probs(lm, replies)
    nats = summed_by_reply((log_p.exp() * (log_p - log_q)).sum(-1), replies).tolist()
    return share("kl", enumerate([total, len(reply.ids)] for total, reply in zip(nats, replies, strict=True)))


def show_knowledge(lm: FrozenLM, guides: list[str], path: Path, split: str) -> None:
    questions = read_questions(path)
    right = np.array([question.answer for question in questions])
    plain = np.array(answers(generator(lm=lm, chat=True), questions)) == right
    print(f"The plain LM gets {plain.mean():.1%} of {len(questions)}.")
    for name in guides:
        steered = generator(lm=lm, chat=True, guides=name)
        hits = np.array(answers(steered, questions)) == right
        change = share("change", enumerate([int(x) - int(y), 1] for x, y in zip(hits, plain, strict=True)))
        show(name, **change, **closed_kl(lm, steered.guides[0].guide, split))


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.lm = steerlet.load_lm(args.lm, precision=args.precision)
        # For tuning, the training requests join the few of validation. No voice learns from either.
        splits = ["test"] if args.split == "test" else ["validation", "train"]
        every = [x for split in splits for x in read_prompts(args.data / f"story-prompts/{split}.jsonl.gz")]
        self.prompts = every[: args.prompts]

    def _arm(self, row: str) -> dict[str, Any]:
        if row == "examples":
            examples = "\n\n".join(texts_of(self.args.data / "stories", "train")[:3])
            return {"system": f"Write in the manner of these three stories.\n\n{examples}"}
        like_twain = (
            "You are Mark Twain. Write as he did: in the first person, with dry humour, plain American words and long, "
            f"easy sentences. {NO_CLICHES}"
        )
        return {"plain": {}, "system": {"system": NO_CLICHES}, "twain_system": {"system": like_twain}}.get(
            row, {"guides": row}
        )

    def replies(self, row: str) -> list[str]:
        path = self.args.replies / f"{Path(self.args.lm).name}-{self.args.split}-{Path(row).name}.json"
        if not path.exists():
            samples = steerlet.generate(
                self.prompts, lm=self.lm, chat=True, max_new_tokens=TOKENS, batch_size=128, **self._arm(row)
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps([[sample.prompt, sample.text] for sample in samples], indent=1))
        return [text for _, text in json.loads(path.read_text())][: len(self.prompts)]

    @cached_property
    def fluency_lm(self) -> FrozenLM:
        return steerlet.load_lm(FLUENCY_LM, precision=self.args.precision)

    def _measures(self, texts: list[str]) -> dict[str, Any]:
        listed = set((self.args.data / "story-prompts/slop_words.txt").read_text().split())
        counts = [(sum(word in listed for word in words(text)), len(words(text))) for text in texts]
        nats = [of_text[0] for of_text in surprise(self.fluency_lm, [""] * len(texts), [[text] for text in texts])]
        cut = self.lm.tokens.openings(texts, TOKENS)
        return {
            **rate("listed", counts),
            **with_intervals(enumerate(nats), lambda sums: {"perplexity": np.exp(sums[0] / sums[1])}),
            **share("repetition", enumerate([1 - dist(ids, 2), 1] for ids in cut)),
            **share("tokens", enumerate([len(ids), 1] for ids in cut)),
        }

    def stories(self) -> None:
        splits = ("validation", "test") if self.args.split == "test" else ("validation", "train")
        whole = texts_of(self.args.data / "stories", *splits)[:80]
        people = [self.lm.tokens.decode(ids) for ids in self.lm.tokens.openings(whole, TOKENS)]
        embedder = Embedder(TOPIC_JUDGE, None)
        for row in self.args.rows:
            if row == "people":
                show(row, **self._measures(people))
                continue
            texts = self.replies(row)
            stays = stays_on_subject(embedder, self.prompts, texts)
            subject = share("subject", enumerate([hit, 1] for hit in stays))
            show(row, **self._measures(texts), **subject, **told_apart(texts, people))

    def authors(self) -> None:
        """A row's author is the one that its name holds. The classifier has read only their other books."""
        books = [texts_of(self.args.data / f"author-{author}", self.args.split) for author in AUTHORS]
        passages = [words(text) for book in books for text in book]
        signs = np.array([1.0] * len(books[0]) + [-1.0] * len(books[1]))
        weights = np.linalg.solve(similarities(passages, passages) + 0.1 * np.eye(len(passages)), signs)
        for row in self.args.rows:
            if row == "people":  # What a perfect voice could get: the passages that the voices learn from
                for author in AUTHORS:
                    real = [words(text)[:150] for text in texts_of(self.args.data / f"author-{author}", "train")]
                    is_right = (similarities(real, passages) @ weights > 0) == (author == AUTHORS[0])
                    show(f"{author}'s own passages", **share("right_author", enumerate([hit, 1] for hit in is_right)))
                continue
            texts = self.replies(row)
            is_first = similarities([words(text) for text in texts], passages) @ weights > 0
            for author in [author for author in AUTHORS if author in row] or AUTHORS:
                trained_on = texts_of(self.args.data / f"author-{author}", "train")
                names = names_in(" ".join(trained_on))
                used = []
                for prompt, text in zip(self.prompts, texts, strict=True):
                    asked_for = set(re.findall(r"\w+", prompt.title()))
                    used.append([word for word in re.findall(r"\w+", text) if word in names - asked_for])
                show(
                    f"{row}, as {author}",
                    **share("right_author", enumerate([hit == (author == AUTHORS[0]), 1] for hit in is_first)),
                    **rate("names", [(len(own), len(words(text))) for own, text in zip(used, texts, strict=True)]),
                    longest_copy=longest_copy(texts, trained_on),
                )
                print("   ", Counter(word for own in used for word in own).most_common(8))

    def knowledge(self) -> None:
        show_knowledge(
            self.lm, self.args.rows, self.args.data / f"arc-easy/{self.args.split}.jsonl.gz", self.args.split
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("stories", "authors", "knowledge"))
    parser.add_argument("data", type=Path)
    parser.add_argument("rows", nargs="+")
    parser.add_argument("--lm", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--prompts", type=int, default=100)
    parser.add_argument("--replies", type=Path, default=Path("runs/replies"))
    parser.add_argument("--precision", choices=("fp32", "bf16"))
    args = parser.parse_args()
    getattr(Bench(args), args.what)()


if __name__ == "__main__":
    main()
