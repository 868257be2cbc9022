"""PPLM's discriminator (Dathathri et al., ICLR 2020, arXiv 1912.02164): a linear layer on the LM's pooled states."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from steerlet.data.documents import Document
from steerlet.errors import UserError
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm
from steerlet.lm.tokens import Ids
from steerlet.models import export
from steerlet.models.cards import attribute_card


@dataclass(frozen=True)
class AttributeSpec:
    """What a head was trained on, as steerlet.json holds it. It reads a text's first `max_tokens`."""

    lm: str
    fingerprint: dict[str, str]
    labels: list[str]
    width: int
    max_tokens: int


def pooled_features(lm: FrozenLM, texts: list[Ids], max_tokens: int) -> Tensor:
    most = min(max_tokens, lm.limit - len(lm.tokens.start)) if lm.limit else max_tokens
    return lm.pool([lm.tokens.context(ids[:most]) for ids in texts])


class Attribute(export.Exported):
    kind = "attribute"

    def __init__(self, head: nn.Linear, spec: AttributeSpec, lm: FrozenLM | None = None, **loading: Any) -> None:
        self.head = head.requires_grad_(False)
        self.spec = spec
        self._lm, self._loading = lm, loading

    @property
    def lm(self) -> FrozenLM:
        """The LM that it was trained on, which is loaded only if no caller has brought it."""
        if self._lm is None:
            self.serve(load_lm(self.lm_name, **self._loading))
        assert self._lm is not None
        return self._lm

    def serve(self, lm: FrozenLM) -> None:
        if lm.fingerprint != self.spec.fingerprint:
            raise UserError(
                f"this head reads the states of {self.spec.lm}, and {lm.name} is another model. It can rank that one's "
                "text with --candidates 10. To steer, train a head on it: "
                f"steerlet train --config attribute --model.lm {lm.name} --data.source YOUR_TEXTS"
            )
        self._lm = lm
        self.head.to(lm.device)

    def index(self, label: str) -> int:
        wanted = " ".join(label.split()).casefold()
        for index, name in enumerate(self.spec.labels):
            if name.casefold() == wanted:
                return index
        raise UserError(f"this head has no label {label!r}. Its labels are: {', '.join(self.spec.labels)}.")

    def log_probs(self, texts: list[Ids]) -> Tensor:
        features = pooled_features(self.lm, texts, self.spec.max_tokens)
        return self.head(features).log_softmax(-1)

    def score_documents(self, documents: Sequence[Document]) -> list[dict[str, float] | None]:
        """Each label's probability. A text of no tokens has none."""
        encoded = self.lm.tokens.encode([d.text if d.text.strip() else "" for d in documents])
        rows = self.log_probs(encoded).exp().tolist()
        return [
            dict(zip(self.spec.labels, p, strict=True)) if ids else None for ids, p in zip(encoded, rows, strict=True)
        ]

    def save(self, folder: Path, training: dict[str, Any]) -> None:
        manifest = {"kind": self.kind, "attribute": asdict(self.spec), "training": training}
        export.write_export(folder, manifest, self.head.state_dict(), attribute_card(manifest), {})

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any], **loading: Any) -> Self:
        spec = cls.read_spec(AttributeSpec, folder, manifest)
        try:
            head = nn.Linear(spec.width, len(spec.labels), dtype=torch.float32)
        except (TypeError, RuntimeError) as error:
            raise export.damaged(folder / export.MANIFEST, error) from error
        export.load_weights(folder, head)
        return cls(head, spec, **loading)
