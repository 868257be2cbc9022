"""Judges of steered text. None of them takes any part in the steering."""

from typing import Any, Protocol

import torch

from steerlet.errors import UserError
from steerlet.generation.contract import has
from steerlet.generation.prompts import conversation, in_plain
from steerlet.generation.saved import Guide, load_guide
from steerlet.lm.frozen import FrozenLM
from steerlet.networks.text_models import Classifier, Embedder
from steerlet.storage import is_export
from steerlet.tokenization.chat import template_of

SENTIMENT_JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TOPIC_JUDGE = "sentence-transformers/all-MiniLM-L6-v2"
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


def judged_label(judge: Judge, label: str) -> str:
    """The judge's name for a head's label. It need not know grades: very_positive is positive."""
    names = {name.casefold(): name for name in judge.labels}
    for wanted in (label.casefold(), label.casefold().removeprefix("very").lstrip("_ -")):
        if wanted in names:
            return names[wanted]
    raise UserError(f"the judge has no label like {label!r}; it has {', '.join(judge.labels)}. Give another --judge.")


def surprise(lm: FrozenLM, prompt: str, texts: list[str], is_chat: bool = False) -> list[tuple[float, int]]:
    """Each continuation's nats under `lm`, and its number of tokens. `lm` never sees a system prompt."""
    tokens = lm.tokens
    template = template_of(tokens, bool(tokens.tokenizer.chat_template))
    context = (
        template.before_answer(conversation(prompt).turns) if is_chat else in_plain(tokens, prompt).context(tokens)
    )
    rows = tokens.continuations(texts)
    longest = max(1, *map(len, rows))
    lm.check_room(len(context), longest, "a prompt", "Lower max_new_tokens, or give another --fluency_lm.")
    padded = torch.tensor([[ids + [0] * (longest - len(ids)) for ids in rows]], device=lm.device)
    log_probs = lm.teacher_force([context], padded).log_probs[0]
    return [(-float(row[: len(ids)].sum()), len(ids)) for row, ids in zip(log_probs, rows, strict=True)]
