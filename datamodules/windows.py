"""Documents as windows of a prefix and its real continuation, or as prompts and their responses."""

from collections.abc import Iterable, Iterator
from typing import Any

import datasets
import numpy as np

from steerlet.data.documents import Document, SkipCounter, in_runs
from steerlet.datamodules.chats import ChatDataModule
from steerlet.datamodules.duplicates import DuplicateKeys
from steerlet.datamodules.loaders import ExampleBatch
from steerlet.datamodules.order import Example
from steerlet.errors import DataError, require_at_least
from steerlet.guides.energy.windows import Windows, is_conditional
from steerlet.keys import integer

_DOCUMENTS_AT_ONCE = 64


class WindowDataModule(ChatDataModule):
    """A batch has `prefixes` and their `real` continuations, and the `ids` and `epochs` that key negatives."""

    noun = "windows"

    def __init__(self, prefix_tokens: int = 120, continuation_tokens: int = 40, **kwargs: Any) -> None:
        """The corpus, cut into windows.

        Args:
            prefix_tokens: Tokens that the LM is given.
            continuation_tokens: Tokens that it writes, and that the energy judges.
        """
        require_at_least(1, "data", prefix_tokens=prefix_tokens, continuation_tokens=continuation_tokens)
        super().__init__(**kwargs)
        self.prefix_tokens = prefix_tokens
        self.continuation_tokens = continuation_tokens
        self.features = {"tokens": datasets.List(datasets.Value("int32")), "prefix": datasets.Value("int32")}
        self.is_conditional = is_conditional(self.corpus.first)

    def cut_settings(self) -> dict[str, Any]:
        return {
            "prefix_tokens": self.prefix_tokens,
            "continuation_tokens": self.continuation_tokens,
            "columns": list(self.features),
            **self.chat_settings(),
        }

    def fix_too_short(self) -> str:
        advice = "Give longer documents, or lower --data.prefix_tokens."
        if ".txt" in self.corpus.splits["train"][0].name.lower():
            advice += " If each .txt file is one document, add --data.text_unit file."
        return advice

    def cut(self, documents: Iterable[Document], tally: SkipCounter) -> Iterator[Example]:
        cutter = Windows(
            self.tokens,
            self.prefix_tokens,
            self.continuation_tokens,
            self.uses_template(self.tokens),
            self.chat_template_kwargs,
        )
        keys = DuplicateKeys()
        for run in in_runs(documents, _DOCUMENTS_AT_ONCE):
            if any(is_conditional(document) != self.is_conditional for document in run):
                raise DataError(f"{self.corpus.name} mixes plain texts with prompts and responses. Give one kind.")
            for document, windows in zip(run, cutter.of(run, tally), strict=True):
                identity = document.identity()
                key = keys.next_key(identity)
                for start, prefix, real in windows:
                    yield {
                        "id": integer(key, start),
                        "document": identity,
                        "tokens": np.array(prefix + real, np.int32),
                        "prefix": len(prefix),
                    }

    def collate(self, examples: list[Example]) -> ExampleBatch:
        prefixes = []
        continuations = []
        for example in examples:
            ids = [int(token) for token in example["tokens"]]
            prefix_length = example["prefix"]
            prefixes.append(ids[:prefix_length])
            continuations.append(ids[prefix_length:])
        return {
            "ids": [example["id"] for example in examples],
            # Negatives are drawn anew in each epoch, and reused within it.
            "epochs": [example["epoch"] for example in examples],
            "prefixes": prefixes,
            "real": continuations,
            "is_templated": self.uses_template(self.tokens),
        }
