"""Labelled texts or preference pairs, as the frozen LM's pooled features. They are computed once, and cached."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import datasets
import numpy as np
import torch

from steerlet.console import notice
from steerlet.data.corpus import describe
from steerlet.data.default import Reviews
from steerlet.data.documents import Document, Tally
from steerlet.datamodules.chats import ChatDataModule
from steerlet.datamodules.feed import Batch
from steerlet.datamodules.order import Example
from steerlet.errors import DataError, UserError, require_at_least
from steerlet.guides.pplm.head import PAIR_LABELS
from steerlet.guides.pplm.pooling import reply_features
from steerlet.lm.frozen import FrozenLM

MAX_LABELS = 1000
_TEXTS_AT_ONCE = 512
_TEXTS_FOR_MOMENTS = 4096


class LabelledDataModule(ChatDataModule):
    noun = "labelled texts"
    default = Reviews()
    lm: FrozenLM

    def __init__(self, max_tokens: int = 128, **kwargs: Any) -> None:
        """The labelled texts.

        Args:
            max_tokens: A head reads a text's first so many tokens.
        """
        require_at_least(1, "data", max_tokens=max_tokens)
        if kwargs.pop("streaming", None):
            raise UserError("labelled texts are not streamed, as their features are cached. Use --data.max_documents.")
        super().__init__(streaming=False, **kwargs)
        self.max_tokens = max_tokens
        self.features = {"label": datasets.Value("int32"), "features": datasets.List(datasets.Value("float32"))}
        self.has_pairs = self.corpus.first.is_pair
        self.label_counts = dict.fromkeys(PAIR_LABELS, 1) if self.has_pairs else self._count_labels()

    def _count_labels(self) -> dict[str, int]:
        """The training split's labels, in order. It needs no model, so a wrong column is told at once."""
        found = {}
        for split, shards in self.corpus.splits.items():
            found[split] = Counter[str]()
            for document in islice(self.corpus.documents(shards, Tally()), self.max_documents):
                found[split].update(filter(None, [document.label]))
                if len(found[split]) > MAX_LABELS:
                    raise DataError(f"{self.corpus.name} has over {MAX_LABELS:,} labels. Check --data.label_column.")
        counts = dict(sorted(found["train"].items()))
        if len(counts) < 2:
            cut = (
                " If they are sorted by label, raise --data.max_documents."
                if found["train"].total() == self.max_documents
                else ""
            )
            raise DataError(
                f"a head needs two labels or more, and the training rows of {self.corpus.name} have "
                f"{f'only {next(iter(counts))!r}' if counts else 'none'}. Check --data.label_column.{cut}"
            )
        if found["train"].total() == self.max_documents:
            notice(
                f"Only the first {self.max_documents:,} training rows are read: {describe(counts)}. "
                "If the rows are sorted by label, shuffle them or raise --data.max_documents."
            )
        for split, labels in found.items():
            if unknown := sorted(labels.keys() - counts.keys()):
                raise DataError(
                    f"the {split} rows of {self.corpus.name} have the label {unknown[0]!r}, which no training row has. "
                    f"Fix its spelling, or move such rows. The training labels are: {', '.join(counts)}."
                )
        return counts

    def connect(self, module: Any) -> None:
        self.lm = module.lm

    def cut_settings(self) -> dict[str, Any]:
        lm = {"lm": self.lm.key, "dtype": str(self.lm.model.dtype)}
        return {**lm, "max_tokens": self.max_tokens, "labels": list(self.label_counts), **self.chat_settings()}

    def fix_too_short(self) -> str:
        return "Give rows that have both a text and a label."

    def _features(self, documents: list[Document], tally: Tally) -> torch.Tensor:
        """A pair has the rejected reply's, and then the chosen one's."""
        chats = [document.turns for document in documents] if self.has_chats else []
        if self.has_pairs:
            replies = ({"role": "assistant", "content": (one.parts or {})["rejected"]} for one in documents)
            chats = [both for x, reply in zip(chats, replies, strict=True) for both in ([*x[:-1], reply], x)]
        texts = self.tokens.encode([turns[-1]["content"] for turns in chats] or [one.text for one in documents])
        tally[f"texts cut to their first {self.max_tokens} tokens"] += sum(len(ids) > self.max_tokens for ids in texts)
        if not chats:
            return self.lm.features(texts, self.max_tokens)
        return reply_features(self.lm, chats, self.uses_template(self.tokens), self.max_tokens).view(len(documents), -1)

    def cut(self, documents: Iterable[Document], tally: Tally) -> Iterator[Example]:
        index = {label: number for number, label in enumerate(self.label_counts)}
        remaining = iter(documents)
        while some := list(islice(remaining, _TEXTS_AT_ONCE)):
            for document in some:
                self.check_kind(document)
            labelled = [document for document in some if document.label or self.has_pairs]
            tally["rows with no label skipped"] += len(some) - len(labelled)
            features: Any = self._features(labelled, tally).cpu().numpy() if labelled else []
            for document, row in zip(labelled, features, strict=True):
                identity, label = document.identity(), 1 if self.has_pairs else index[document.label or ""]
                yield {"id": identity, "document": identity, "label": label, "features": row}

    def collate(self, examples: list[Example]) -> Batch:
        features = torch.from_numpy(np.array([example["features"] for example in examples], np.float32))
        return {
            "features": features.unflatten(1, (2, -1)) if self.has_pairs else features,
            "labels": torch.tensor([int(example["label"]) for example in examples]),
        }

    def some_features(self) -> torch.Tensor:
        """Of enough training texts to standardise by."""
        block = next(self._blocks(None))
        return self.collate([block.examples[int(row)] for row in block.order[:_TEXTS_FOR_MOMENTS]])["features"]
