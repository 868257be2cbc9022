"""Judges of steered text. None of them takes any part in the steering."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from steerlet.console import notice
from steerlet.errors import UserError
from steerlet.generation.contract import has
from steerlet.generation.prompts import conversation, in_plain
from steerlet.guide_base.saved import Guide, load_guide
from steerlet.lm.frozen import FrozenLM
from steerlet.networks.text_models import Classifier, Embedder
from steerlet.storage import is_export
from steerlet.tokenization.chat import template_of

SENTIMENT_JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TOPIC_JUDGE = "sentence-transformers/all-MiniLM-L6-v2"
_TOKENS_AT_ONCE = 2048
# What else a text may be about, so that being on topic means more than being the nearest of a few lists.
_OTHER_TOPICS = (
    *("art", "books", "business", "cars", "education", "family", "fashion", "films", "history", "housing"),
    *("language", "philosophy", "relationships", "society", "travel", "video games", "work", "writing"),
)


class Judge(Protocol):
    labels: list[str]

    def classify(self, texts: list[str]) -> list[str]:
        """The label of each text."""


class ClassifierJudge:
    def __init__(self, name: str, device: str | None) -> None:
        self.classifier = Classifier(name, device)
        self.labels = self.classifier.labels

    def classify(self, texts: list[str]) -> list[str]:
        return [self.labels[index] for index in self.classifier.logits(texts).argmax(-1).tolist()]


class TopicJudge:
    """The topic whose name is nearest to a text, by sentence embeddings. It never sees a list's words."""

    def __init__(self, name: str, topics: list[str], device: str | None) -> None:
        self.embedder = Embedder(name, device)
        self.labels = list(dict.fromkeys([*topics, *_OTHER_TOPICS]))
        self.anchors = self._embed([label.replace("_", " ") for label in self.labels])

    def _embed(self, texts: list[str]) -> torch.Tensor:
        return torch.nn.functional.normalize(self.embedder.pooled(texts), dim=-1)

    def classify(self, texts: list[str]) -> list[str]:
        return [self.labels[index] for index in (self._embed(texts) @ self.anchors.T).argmax(-1).tolist()]


def stays_on_subject(embedder: Embedder, prompts: list[str], texts: list[str]) -> list[bool]:
    """Whether each text is nearer to its own prompt than to nine tenths of the other prompts."""
    places = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
    asked, written = (torch.nn.functional.normalize(embedder.pooled(x), dim=-1) for x in (list(places), texts))
    nearness = written @ asked.T
    own = nearness.gather(1, torch.tensor([[places[prompt]] for prompt in prompts]))
    return ((nearness > own).sum(1) <= (len(places) - 1) / 10).tolist()


def class_judge(name: str, steering: Guide | None, device: str | None) -> Judge:
    """A Hugging Face classifier, or a guide that classifies and is not the `steering` one."""
    if not is_export(name):
        return ClassifierJudge(name, device)
    head: Any = load_guide(name, device=device)
    if not has(head, "classify"):
        raise UserError(f"{name} is no classifier. Give a Hugging Face classifier or another head as the judge.")
    if steering and head.fingerprint == steering.fingerprint:
        raise UserError("a head cannot judge its own steering. Give a classifier that was trained on other rows.")
    return head


def is_sentiment(label: str) -> bool:
    """Whether the default judge knows it."""
    return label.casefold().endswith(("positive", "negative"))


def judged_label(judge: Judge, label: str) -> str:
    """The judge's name for a head's label. It need not know grades: very_positive is positive."""
    names = {name.casefold(): name for name in judge.labels}
    for wanted in (label.casefold(), label.casefold().removeprefix("very").lstrip("_ -")):
        if wanted in names:
            return names[wanted]
    raise UserError(f"the judge has no label like {label!r}; it has {', '.join(judge.labels)}. Give another --judge.")


def label_hits(
    name: str | None, label: str, device: str | None, is_away: bool = False
) -> Callable[[list[str]], list[bool]]:
    """Which texts a classifier gives that label, or with `is_away` another. By default it judges sentiment."""
    judge = class_judge(name or SENTIMENT_JUDGE, None, device)
    wanted = judged_label(judge, label)
    return lambda texts: [(verdict == wanted) != is_away for verdict in judge.classify(texts)]


def refuse_own_fluency(fluency: FrozenLM | None, writer: FrozenLM) -> None:
    if fluency and fluency.fingerprint == writer.fingerprint:
        raise UserError(f"{fluency.name} cannot judge its own fluency. Give another LM with --fluency_lm.")


def surprise(
    lm: FrozenLM, prompts: list[str], texts: list[list[str]], is_chat: bool = False
) -> list[list[tuple[float, int]]]:
    """For each prompt's continuations: their nats under `lm`, and their tokens. `lm` never sees a system prompt."""
    tokens, found = lm.tokens, []
    template = template_of(tokens, bool(tokens.tokenizer.chat_template))
    contexts = [
        template.before_answer(conversation(one).turns) if is_chat else in_plain(tokens, one).context(tokens)
        for one in prompts
    ]
    groups = list(map(tokens.continuations, texts))
    for place, (context, rows) in enumerate(zip(contexts, groups, strict=True)):
        length = max(1, *map(len, rows))
        if lm.limit and len(context) + length > lm.limit:
            notice(f"The context of {lm.name} holds {lm.limit:,} tokens, so perplexity is of what fits in that.")
            contexts[place] = context[-max(lm.limit - length, lm.limit // 2) :]
            groups[place] = [ids[: lm.limit - len(contexts[place])] for ids in rows]
    lengths = [max(1, *map(len, rows)) for rows in groups]
    longest = max(map(len, contexts)) + max(lengths)
    size = 1 if longest > (lm.limit or longest) else max(_TOKENS_AT_ONCE // (longest * max(map(len, groups))), 1)
    for start in range(0, len(groups), size):
        some = groups[start : start + size]
        padded = torch.zeros(len(some), max(map(len, some)), max(lengths[start : start + size]), dtype=torch.long)
        for rows, own in zip(some, padded, strict=True):
            for ids, row in zip(rows, own, strict=False):
                row[: len(ids)] = torch.tensor(ids)
        log_probs = lm.teacher_force(contexts[start : start + size], padded.to(lm.device)).log_probs.cpu()
        for rows, own in zip(some, log_probs, strict=True):
            found.append([(-float(row[: len(ids)].sum()), len(ids)) for ids, row in zip(rows, own, strict=False)])
    return found
