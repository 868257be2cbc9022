"""Labelled texts or preference pairs, as the frozen LM's pooled features."""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import datasets
import numpy as np
import torch

from steerlet.data.default import Reviews
from steerlet.data.documents import Document, SkipCounter, in_runs
from steerlet.datamodules.chats import ChatDataModule
from steerlet.datamodules.featured import FeaturedDataModule
from steerlet.datamodules.loaders import Batch
from steerlet.datamodules.order import Example
from steerlet.errors import require_at_least
from steerlet.guides.pplm.head import PAIR_LABELS
from steerlet.guides.pplm.pooling import Given, answer_given, pooled
from steerlet.lm.frozen import FrozenLM
from steerlet.networks.feature_store import FeatureStore

_TEXTS_IN_A_PIECE = 128
_TEXTS_FOR_MOMENTS, _TRIAL_TEXTS = 4096, 32


class LabelledDataModule(ChatDataModule, FeaturedDataModule):
    noun = "labelled texts"
    default = Reviews()
    held_out_surplus, most_hashed = 1, 1024
    lm: FrozenLM

    def __init__(self, max_tokens: int = 128, **kwargs: Any) -> None:
        """The labelled texts.

        Args:
            max_tokens: A head reads a text's first so many tokens.
        """
        require_at_least(1, "data", max_tokens=max_tokens)
        super().__init__(**kwargs)
        self.max_tokens, self.has_pairs = max_tokens, self.corpus.first.is_pair
        numbers = dict.fromkeys(("label", "row"), datasets.Value("int32"))
        self.features = {**numbers, "piece": datasets.Value("string")}

    def check(self) -> None:
        assert self.label_counts

    @cached_property
    def label_counts(self) -> dict[str, int]:
        return dict.fromkeys(PAIR_LABELS, 1) if self.has_pairs else super().label_counts

    def connect(self, module: Any) -> None:
        if module.lm is not getattr(self, "lm", None):
            self.lm, self.store = module.lm, FeatureStore([module.lm.key, "pooled"], partial(pooled, module.lm))

    def cut_settings(self) -> dict[str, Any]:
        own = {"limit": self.lm.limit, "max_tokens": self.max_tokens, "labels": list(self.label_counts)}
        return {**own, **self.chat_settings()}

    def fix_too_short(self) -> str:
        return (
            "Raise --data.max_tokens, to where the replies differ."
            if self.has_pairs
            else "Give rows that have both a text and a label."
        )

    def _given(self, documents: list[Document], tally: SkipCounter) -> list[list[Given]]:
        """What the LM reads of each. A pair has the rejected reply's, and then the chosen one's."""
        most = self.max_tokens
        if self.has_chats:
            found = [
                [answer_given(self.lm, x, self.uses_template(self.tokens), most) for x in self.sides_of(one)]
                for one in documents
            ]
        else:
            texts = self.tokens.openings([one.text for one in documents], most + 1)
            found = [[((self.tokens.after_bos(ids[:most]), 0), len(ids) > most)] for ids in texts]
        tally[f"texts cut to their first {most} tokens"] += sum(is_cut for sides in found for _, is_cut in sides)
        return [[given for given, _ in sides] for sides in found]

    def cut(self, documents: Iterable[Document], tally: SkipCounter) -> Iterator[Example]:
        assert self.store
        places = {label: place for place, label in enumerate(self.label_counts)}
        for some in in_runs(documents, _TEXTS_IN_A_PIECE):
            for document in some:
                self.check_kind(document)
            labelled = [document for document in some if document.label or self.has_pairs]
            tally["rows with no label skipped"] += len(some) - len(labelled)
            pairs = zip(labelled, self._given(labelled, tally), strict=True)
            kept = [(document, sides) for document, sides in pairs if not (self.has_pairs and sides[0] == sides[1])]
            tally[f"pairs whose replies agree in their first {self.max_tokens} tokens skipped"] += len(labelled) - len(
                kept
            )
            piece = self.store.put([given for _, sides in kept for given in sides]) if kept else None
            for row, (document, _) in enumerate(kept):
                identity, label = document.identity(), 1 if self.has_pairs else places[self.label_of(document)]
                yield {"id": identity, "document": identity, "label": label, "piece": piece, "row": row}

    def collate(self, examples: list[Example]) -> Batch:
        assert self.store
        rows = ([2 * x["row"], 2 * x["row"] + 1] if self.has_pairs else [x["row"]] for x in examples)
        features = torch.from_numpy(np.stack(self.store.gather(zip((x["piece"] for x in examples), rows, strict=True))))
        return {
            "features": features if self.has_pairs else features[:, 0],
            "labels": torch.tensor([int(example["label"]) for example in examples]),
        }

    def some_features(self) -> torch.Tensor:
        """Of enough training texts to standardise by, which are the same on every rank."""
        count = _TRIAL_TEXTS if self.is_trial else _TEXTS_FOR_MOMENTS
        return self.collate(list(self.some_examples(count)))["features"]
