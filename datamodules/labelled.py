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
from steerlet.datamodules.featured import FeaturedDataModule, HoldsLM
from steerlet.datamodules.loaders import ExampleBatch
from steerlet.datamodules.order import Example
from steerlet.errors import require_at_least
from steerlet.guides.pplm.head import PAIR_LABELS
from steerlet.guides.pplm.pooling import HeadInput, answer_input, pooled
from steerlet.lm.frozen import FrozenLM
from steerlet.networks.feature_store import FeatureStore

_TEXTS_IN_A_PIECE = 128
# How many texts the features' mean and scale are taken from, and how many in a trial run
_TEXTS_FOR_MOMENTS = 4096
_TRIAL_TEXTS = 32
# The index in PAIR_LABELS of the chosen side, which every pair has as its label
_CHOSEN = 1


class LabelledDataModule(ChatDataModule, FeaturedDataModule):
    """A batch has `labels` [examples] and `features` [examples, width], or for pairs [examples, 2, width]."""

    noun = "labelled texts"
    default = Reviews()
    held_out_surplus = 1  # Each example is a document of its own.
    most_hashed = 1024
    lm: FrozenLM

    def __init__(self, max_tokens: int = 128, **kwargs: Any) -> None:
        """The labelled texts.

        Args:
            max_tokens: A head reads a text's first so many tokens.
        """
        require_at_least(1, "data", max_tokens=max_tokens)
        super().__init__(**kwargs)
        self.max_tokens = max_tokens
        self.has_pairs = self.corpus.first.is_pair
        number = datasets.Value("int32")
        self.features = {"label": number, "row": number, "piece": datasets.Value("string")}

    def check(self) -> None:
        _ = self.label_counts  # It raises if the labels will not do.

    @cached_property
    def label_counts(self) -> dict[str, int]:
        if self.has_pairs:
            return dict.fromkeys(PAIR_LABELS, 1)
        return super().label_counts

    def connect(self, module: HoldsLM) -> None:
        if module.lm is not getattr(self, "lm", None):
            self.lm = module.lm
            self.store = FeatureStore([module.lm.key, "pooled"], partial(pooled, module.lm))

    def cut_settings(self) -> dict[str, Any]:
        return {
            "limit": self.lm.limit,
            "max_tokens": self.max_tokens,
            "labels": list(self.label_counts),
            **self.chat_settings(),
        }

    def fix_too_short(self) -> str:
        if self.has_pairs:
            return "Raise --data.max_tokens, to where the replies differ."
        return "Give rows that have both a text and a label."

    def _lm_inputs(self, documents: list[Document], tally: SkipCounter) -> list[list[HeadInput]]:
        """What the LM reads of each document: one input, or for a pair the rejected side's and the chosen one's."""
        texts_cut = f"texts cut to their first {self.max_tokens} tokens"
        inputs = []
        if self.has_chats:
            for document in documents:
                sides = []
                for chat in self.sides_of(document):
                    side, is_cut = answer_input(self.lm, chat, self.uses_template(self.tokens), self.max_tokens)
                    sides.append(side)
                    if is_cut:
                        tally[texts_cut] += 1
                inputs.append(sides)
            return inputs

        texts = [document.text for document in documents]
        for ids in self.tokens.openings(texts, self.max_tokens + 1):  # One more shows whether a text is cut.
            if len(ids) > self.max_tokens:
                tally[texts_cut] += 1
            inputs.append([(self.tokens.after_bos(ids[: self.max_tokens]), 0)])  # It is pooled from token 0 on.
        return inputs

    def _piece_examples(self, documents: list[Document], tally: SkipCounter) -> Iterator[Example]:
        """The examples of some documents. Their inputs to the LM are stored together, as one piece of the store.

        A document has one input, or as a pair two sides. An example's `row` counts the piece's documents.
        """
        assert self.store
        labelled = []
        for document in documents:
            self.check_kind(document)
            if document.label or self.has_pairs:
                labelled.append(document)
            else:
                tally["rows with no label skipped"] += 1

        usable = []
        piece_inputs = []
        for document, sides in zip(labelled, self._lm_inputs(labelled, tally), strict=True):
            if self.has_pairs and sides[0] == sides[1]:
                tally[f"pairs whose replies agree in their first {self.max_tokens} tokens skipped"] += 1
                continue
            usable.append(document)
            piece_inputs += sides
        if not usable:
            return

        piece = self.store.put(piece_inputs)
        index_of = {label: index for index, label in enumerate(self.label_counts)}
        for row, document in enumerate(usable):
            identity = document.identity()
            label = _CHOSEN if self.has_pairs else index_of[self.label_of(document)]
            yield {"id": identity, "document": identity, "label": label, "piece": piece, "row": row}

    def cut(self, documents: Iterable[Document], tally: SkipCounter) -> Iterator[Example]:
        for run in in_runs(documents, _TEXTS_IN_A_PIECE):
            yield from self._piece_examples(run, tally)

    def collate(self, examples: list[Example]) -> ExampleBatch:
        assert self.store
        sides = 2 if self.has_pairs else 1
        wanted = []
        for example in examples:
            first = sides * example["row"]
            wanted.append((example["piece"], list(range(first, first + sides))))
        features = torch.from_numpy(np.stack(self.store.gather(wanted)))  # [examples, sides, width]
        if not self.has_pairs:
            features = features[:, 0]
        return {"features": features, "labels": torch.tensor([int(example["label"]) for example in examples])}

    def some_features(self) -> torch.Tensor:
        """The features of enough training texts to standardise by. They are the same on every rank."""
        count = _TRIAL_TEXTS if self.is_trial else _TEXTS_FOR_MOMENTS
        return self.collate(list(self.some_examples(count)))["features"]
