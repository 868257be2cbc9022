"""PPLM's discriminator (Dathathri et al., ICLR 2020, arXiv 1912.02164): a linear layer on the LM's pooled states."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch import Tensor, nn

from steerlet.data.documents import Document
from steerlet.data.labels import label_index
from steerlet.data.messages import Chat
from steerlet.errors import UserError
from steerlet.exports.cards import SCORE_COMMAND, card, generating, quoted
from steerlet.guide_base.saved import Guide, Spec, trained_on
from steerlet.guide_base.score import EMPTY, Score
from steerlet.guides.pplm.pooling import answer_input, pooled
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.identity import difference
from steerlet.lm.loading import Model
from steerlet.tokenization.tokens import Ids

if TYPE_CHECKING:
    from steerlet.evaluation.report import Report
    from steerlet.evaluation.request import Request

#: The labels of a head that learned from preference pairs
PAIR_LABELS = ["rejected", "chosen"]


def reward_of(logits: Tensor) -> Tensor:
    """The reward of a head that learned from pairs, from its logits [..., 2]: that of chosen less that of rejected."""
    return logits.diff()[..., 0]


def _as_chat(document: Document) -> Chat:
    """A document's conversation. A bare text becomes the reply to an empty request."""
    turns = document.turns
    if not turns:
        turns = [{"role": "user", "content": ""}, {"role": "assistant", "content": document.text}]
    return Chat(turns, document.variables)


@dataclass(frozen=True)
class AttributeSpec(Spec):
    """What a head was trained on, as steerlet.json holds it. It reads a text's first `max_tokens`.

    Attributes:
        context: Where it learned from replies, how the turns before them were given. It then pools the reply alone.
        pairs: It learned from preference pairs, and its score is a reward.
        numbered: The labels by the numbers that its corpus stored them as, which name them too.
    """

    labels: list[str]
    width: int
    max_tokens: int
    context: Literal["template", "text"] | None = None
    pairs: bool = False
    numbered: list[str] | None = None


class Attribute(Guide):
    """A trained head, which classifies an LM's texts. It becomes a guide once it is given a label: see steering.py."""

    kind = "attribute"
    title = "an attribute"
    flag = "--attribute"
    spec_type = AttributeSpec

    def __init__(self, head: nn.Linear, spec: AttributeSpec, lm: Model | None = None, **loading: Any) -> None:
        super().__init__(head.requires_grad_(False), spec)
        self.head = head
        self.labels = spec.labels
        self._lm = lm
        self._loading = loading

    @classmethod
    def build(cls, spec: AttributeSpec) -> nn.Linear:  # type: ignore[override]
        return nn.Linear(spec.width, len(spec.labels), dtype=torch.float32)

    @property
    def context(self) -> Literal["template", "text"] | None:
        """Where it learned from replies, how the turns before them were given."""
        return self.spec.context

    @property
    def lm(self) -> FrozenLM:
        """The LM that it was trained on, which is loaded only if no caller has brought it."""
        lm = trained_on(self.spec, self.manifest, self._lm, **self._loading)
        self.serve(lm)
        return lm

    def serve(self, lm: FrozenLM) -> None:
        """Read this LM's states from now on, on its device. Any other than the head's own LM is refused."""
        if difference(self.spec.fingerprint, lm.fingerprint):
            raise UserError(
                f"this head reads the states of {self.spec.lm}, and {lm.name} is another model. It can rank that one's "
                "text with --candidates 10. To steer, train a head on it: "
                f"steerlet train --config attribute --model.lm {lm.name} --data.source YOUR_TEXTS"
            )
        self._lm = lm
        self.head.to(lm.device)

    def index(self, label: str) -> int:
        """The place of a label among the head's logits."""
        return label_index(label, self.spec.labels, self.spec.numbered, "head")

    def log_probs(self, texts: list[Ids]) -> Tensor:
        """[texts, labels]: log p(label | text)."""
        features = self.lm.features(texts, self.spec.max_tokens)
        return self.head(features).log_softmax(-1)

    def _logits(self, documents: Sequence[Document]) -> Tensor:
        """[documents, labels], with each document read as in training."""
        lm = self.lm
        max_tokens = self.spec.max_tokens
        if not self.spec.context:
            openings = lm.tokens.openings([document.text for document in documents], max_tokens)
            return self.head(lm.features(openings, max_tokens))
        uses_template = self.spec.context == "template"
        inputs = []
        for document in documents:
            head_input, _ = answer_input(lm, _as_chat(document), uses_template, max_tokens)
            inputs.append(head_input)
        return self.head(pooled(lm, inputs))

    def classify(self, texts: list[str]) -> list[str]:
        """The likeliest label of each text. With `labels`, it lets a head be a judge."""
        logits = self._logits([Document(text) for text in texts])
        return [self.labels[index] for index in logits.argmax(-1).tolist()]

    def score_documents(self, documents: Sequence[Document]) -> list[Score]:
        """For each document: each label's probability, or the reward of a head that learned from pairs."""
        logits = self._logits(documents)
        if self.spec.pairs:
            scores = [Score(reward) for reward in reward_of(logits).tolist()]
        else:
            probabilities = logits.log_softmax(-1).exp().tolist()
            scores = [Score(dict(zip(self.labels, row, strict=True))) for row in probabilities]
        for place, document in enumerate(documents):
            if not document.text.strip():
                scores[place] = EMPTY
        return scores

    def evaluate(self, request: "Request") -> "Report":
        from steerlet.guides.pplm.experiments import evaluate_steering  # That imports this module.

        return evaluate_steering(self, [], request)

    def arms(self, request: "Request") -> dict[str, dict[str, Any]]:
        """For each of the request's targets, the keywords of `generate` that steer toward it."""
        from steerlet.guides.pplm.experiments import steering_arms

        return steering_arms(self, [], request)

    def card(self, manifest: dict[str, Any]) -> str:
        about = "A linear classifier on an LM's pooled hidden states. It steers that LM, and can rank any other's text."
        facts = {"Labels": ", ".join(map(quoted, manifest["attribute"]["labels"]))}
        commands = [generating("--attribute THIS_FOLDER:LABEL"), SCORE_COMMAND]
        return card(manifest, "An attribute head", about, facts, commands)

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any], **loading: Any) -> Self:
        spec = cls.read_spec(folder, manifest)
        return cls(cls.read_network(folder, spec), spec, **loading)
