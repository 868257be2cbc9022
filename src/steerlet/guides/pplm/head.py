"""PPLM's discriminator (Dathathri et al., ICLR 2020, arXiv 1912.02164): a linear layer on the LM's pooled states."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from steerlet.data.documents import Document
from steerlet.data.labels import label_index
from steerlet.data.messages import Chat
from steerlet.errors import UserError
from steerlet.exports.cards import SCORE_COMMAND, card, generating, quoted
from steerlet.guide_base.saved import Guide, Spec, trained_on
from steerlet.guide_base.score import EMPTY, Score
from steerlet.guides.pplm.pooling import answer_given, pooled
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.identity import difference
from steerlet.tokenization.tokens import Ids

#: Those of a head that learned from preference pairs. Its reward is the second's logit less the first's.
PAIR_LABELS = ["rejected", "chosen"]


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
    """It becomes a guide once it is given a label: see steering.py."""

    kind, title, flag, spec_type = "attribute", "an attribute", "--attribute", AttributeSpec

    def __init__(self, head: nn.Linear, spec: AttributeSpec, lm: Any = None, **loading: Any) -> None:
        super().__init__(head.requires_grad_(False), spec)
        self.head, self.labels = head, spec.labels
        self._lm, self._loading = lm, loading

    @classmethod
    def build(cls, spec: AttributeSpec) -> nn.Linear:
        return nn.Linear(spec.width, len(spec.labels), dtype=torch.float32)

    @property
    def lm(self) -> FrozenLM:
        """The LM that it was trained on, which is loaded only if no caller has brought it."""
        self.serve(lm := trained_on(self.spec, self.manifest, self._lm, **self._loading))
        return lm

    def serve(self, lm: FrozenLM) -> None:
        if difference(self.spec.fingerprint, lm.fingerprint):
            raise UserError(
                f"this head reads the states of {self.spec.lm}, and {lm.name} is another model. It can rank that one's "
                "text with --candidates 10. To steer, train a head on it: "
                f"steerlet train --config attribute --model.lm {lm.name} --data.source YOUR_TEXTS"
            )
        self._lm = lm
        self.head.to(lm.device)

    def index(self, label: str) -> int:
        return label_index(label, self.spec.labels, self.spec.numbered, "head")

    def log_probs(self, texts: list[Ids]) -> Tensor:
        features = self.lm.features(texts, self.spec.max_tokens)
        return self.head(features).log_softmax(-1)

    def _logits(self, documents: Sequence[Document]) -> Tensor:
        lm, spec = self.lm, self.spec
        if not spec.context:
            return self.head(
                lm.features(lm.tokens.openings([one.text for one in documents], spec.max_tokens), spec.max_tokens)
            )
        alone = ([{"role": "user", "content": ""}, {"role": "assistant", "content": one.text}] for one in documents)
        chats = [Chat(one.turns or turns, one.variables) for one, turns in zip(documents, alone, strict=True)]
        return self.head(
            pooled(lm, [answer_given(lm, x, spec.context == "template", spec.max_tokens)[0] for x in chats])
        )

    def classify(self, texts: list[str]) -> list[str]:
        """The likeliest label of each text. With `labels`, it lets a head be a judge."""
        return [self.labels[index] for index in self._logits(list(map(Document, texts))).argmax(-1).tolist()]

    def score_documents(self, documents: Sequence[Document]) -> list[Score]:
        """Each label's probability, or the reward of a head that learned from pairs."""
        logits = self._logits(documents)
        shares = [dict(zip(self.labels, row, strict=True)) for row in logits.log_softmax(-1).exp().tolist()]
        scores = logits.diff()[:, 0].tolist() if self.spec.pairs else shares
        return [Score(score) if one.text.strip() else EMPTY for one, score in zip(documents, scores, strict=True)]

    def evaluate(self, request: Any) -> Any:
        from steerlet.guides.pplm.experiments import evaluate_steering  # That imports this module.

        return evaluate_steering(self, [], request)

    def arms(self, request: Any) -> dict[str, dict[str, Any]]:
        from steerlet.guides.pplm.experiments import steering_arms

        return steering_arms(self, [], request)

    def card(self, manifest: dict[str, Any]) -> str:
        about = "A linear classifier on an LM's pooled hidden states. It steers that LM, and can rank any other's text."
        facts = {"Labels": ", ".join(map(quoted, manifest["attribute"]["labels"]))}
        return card(
            manifest, "An attribute head", about, facts, [generating("--attribute THIS_FOLDER:LABEL"), SCORE_COMMAND]
        )

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any], **loading: Any) -> Self:
        spec = cls.read_spec(folder, manifest)
        return cls(cls.read_network(folder, spec), spec, **loading)
