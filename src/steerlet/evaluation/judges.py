"""Judges of steered text. None of them takes any part in the steering."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from steerlet.console import notice
from steerlet.errors import UserError
from steerlet.generation.contract import has
from steerlet.generation.prompts import conversation, in_plain
from steerlet.guide_base.saved import Guide, load_guide
from steerlet.lm.frozen import FrozenLM
from steerlet.networks.text_models import Classifier, Embedder
from steerlet.storage import is_export
from steerlet.tokenization.chat import template_of
from steerlet.tokenization.tokens import Ids

SENTIMENT_JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TOPIC_JUDGE = "sentence-transformers/all-MiniLM-L6-v2"
_TOKENS_AT_ONCE = 2048
# What else a text may be about, so that being on topic means more than being the nearest of a few lists.
_OTHER_TOPICS = (
    "art",
    "books",
    "business",
    "cars",
    "education",
    "family",
    "fashion",
    "films",
    "history",
    "housing",
    "language",
    "philosophy",
    "relationships",
    "society",
    "travel",
    "video games",
    "work",
    "writing",
)


def _unit_embeddings(embedder: Embedder, texts: list[str]) -> Tensor:
    """[texts, width], each of length 1, so that a dot product is a cosine."""
    return torch.nn.functional.normalize(embedder.pooled(texts), dim=-1)


class Judge(Protocol):
    """What gives each text one of its `labels`."""

    labels: list[str]

    def classify(self, texts: list[str]) -> list[str]:
        """The label of each text."""


class ClassifierJudge:
    """A Hugging Face classifier as a judge."""

    def __init__(self, name: str, device: str | None) -> None:
        self.classifier = Classifier(name, device)
        self.labels = self.classifier.labels

    def classify(self, texts: list[str]) -> list[str]:
        return [self.labels[index] for index in self.classifier.logits(texts).argmax(-1).tolist()]


class TopicJudge:
    """A judge that gives the topic whose name is nearest to a text, by embeddings. It never sees a list's words."""

    def __init__(self, name: str, topics: list[str], device: str | None) -> None:
        self.embedder = Embedder(name, device)
        self.labels = list(dict.fromkeys([*topics, *_OTHER_TOPICS]))
        names = [label.replace("_", " ") for label in self.labels]
        self.topic_embeddings = _unit_embeddings(self.embedder, names)

    def classify(self, texts: list[str]) -> list[str]:
        cosines = _unit_embeddings(self.embedder, texts) @ self.topic_embeddings.T  # [texts, topics]
        return [self.labels[index] for index in cosines.argmax(-1).tolist()]


def stays_on_subject(embedder: Embedder, prompts: list[str], texts: list[str]) -> list[bool]:
    """Whether each text is nearer to its own prompt than to nine tenths of the other prompts."""
    places = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
    prompt_embeddings = _unit_embeddings(embedder, list(places))
    cosines = _unit_embeddings(embedder, texts) @ prompt_embeddings.T  # [texts, different prompts]
    to_its_prompt = cosines.gather(1, torch.tensor([[places[prompt]] for prompt in prompts]))
    nearer_prompts = (cosines > to_its_prompt).count_nonzero(1)
    return (nearer_prompts <= (len(places) - 1) / 10).tolist()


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
    """Whether a label is one of sentiment, which the default judge knows."""
    return label.casefold().endswith(("positive", "negative"))


def judged_label(judge: Judge, label: str) -> str:
    """The judge's name for a head's label. It need not know grades: very_positive is positive."""
    names = {name.casefold(): name for name in judge.labels}
    ungraded = label.casefold().removeprefix("very").lstrip("_ -")
    for wanted in (label.casefold(), ungraded):
        if wanted in names:
            return names[wanted]
    raise UserError(f"the judge has no label like {label!r}; it has {', '.join(judge.labels)}. Give another --judge.")


def label_hits(
    name: str | None, label: str, device: str | None, is_away: bool = False
) -> Callable[[list[str]], list[bool]]:
    """A function that says which texts get that label, or with `is_away` another. By default it judges sentiment."""
    judge = class_judge(name or SENTIMENT_JUDGE, None, device)
    wanted = judged_label(judge, label)
    return hits_of(judge, wanted, is_away)


def hits_of(judge: Judge, label: str, is_away: bool = False) -> Callable[[list[str]], list[bool]]:
    """A function that says which texts the judge gives that label of its own, or with `is_away` another."""

    def hits(texts: list[str]) -> list[bool]:
        labels = judge.classify(texts)
        if is_away:
            return [judged != label for judged in labels]
        return [judged == label for judged in labels]

    return hits


def refuse_own_fluency(fluency: FrozenLM | None, writer: FrozenLM) -> None:
    """Refuse to measure perplexity under the LM that wrote the texts."""
    if fluency and fluency.fingerprint == writer.fingerprint:
        raise UserError(f"{fluency.name} cannot judge its own fluency. Give another LM with --fluency_lm.")


class Surprise(NamedTuple):
    """A text's negative log-likelihood in `nats`, and its number of `tokens`."""

    nats: float
    tokens: int


class _Group(NamedTuple):
    """A context, and the texts that continue it."""

    context: Ids
    texts: list[Ids]

    @property
    def length(self) -> int:
        """The tokens of the longest text, and at least 1."""
        return max(1, *map(len, self.texts))


def _cut_to_fit(lm: FrozenLM, group: _Group) -> _Group:
    """As much of a group as the LM's context holds. The prompt loses its start first, down to half of that room."""
    if not lm.limit or len(group.context) + group.length <= lm.limit:
        return group
    notice(f"The context of {lm.name} holds {lm.limit:,} tokens, so perplexity is of what fits in that.")
    context_tokens = max(lm.limit - group.length, lm.limit // 2)
    context = group.context[-context_tokens:]
    return _Group(context, [ids[: lm.limit - len(context)] for ids in group.texts])


def _groups_at_once(lm: FrozenLM, groups: list[_Group]) -> int:
    padded_length = max(len(group.context) for group in groups) + max(group.length for group in groups)
    if lm.limit and padded_length > lm.limit:  # Each fits alone, but not once it is padded to the others.
        return 1
    most_texts = max(len(group.texts) for group in groups)
    return max(_TOKENS_AT_ONCE // (padded_length * most_texts), 1)


def _surprise_of_batch(lm: FrozenLM, groups: list[_Group]) -> list[list[Surprise]]:
    most_texts = max(len(group.texts) for group in groups)
    longest = max(group.length for group in groups)
    padded = torch.zeros(len(groups), most_texts, longest, dtype=torch.long)
    for place, group in enumerate(groups):
        for row, ids in enumerate(group.texts):
            padded[place, row, : len(ids)] = torch.tensor(ids)
    contexts = [group.context for group in groups]
    log_probs = lm.teacher_force(contexts, padded.to(lm.device)).log_probs.cpu()  # [groups, texts, tokens]

    surprises = []
    for place, group in enumerate(groups):
        of_group = []
        for row, ids in enumerate(group.texts):
            nats = -float(log_probs[place, row, : len(ids)].sum())
            of_group.append(Surprise(nats, len(ids)))
        surprises.append(of_group)
    return surprises


def surprise(lm: FrozenLM, prompts: list[str], texts: list[list[str]], is_chat: bool = False) -> list[list[Surprise]]:
    """For each prompt, the surprise of `lm` at each of its continuations. `lm` never sees a system prompt."""
    tokens = lm.tokens
    template = template_of(tokens, bool(tokens.tokenizer.chat_template))
    groups = []
    for prompt, continuations in zip(prompts, texts, strict=True):
        if is_chat:
            context = template.before_answer(conversation(prompt).turns)
        else:
            context = in_plain(tokens, prompt).context(tokens)
        groups.append(_cut_to_fit(lm, _Group(context, tokens.continuations(continuations))))
    size = _groups_at_once(lm, groups)
    surprises = []
    for start in range(0, len(groups), size):
        surprises += _surprise_of_batch(lm, groups[start : start + size])
    return surprises
