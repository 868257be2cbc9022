"""Documents as windows of a prefix and its real continuation, or as prompts and their responses."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import datasets
import numpy as np

from steerlet.data.documents import Document, SkipCounter, in_runs
from steerlet.datamodules.chats import ChatDataModule
from steerlet.datamodules.loaders import Batch
from steerlet.datamodules.order import Example
from steerlet.errors import DataError, require_at_least
from steerlet.guides.energy.windows import Windows, is_conditional
from steerlet.keys import integer

_DOCUMENTS_AT_ONCE = 64


class WindowDataModule(ChatDataModule):
    noun = "windows"

    def __init__(self, prefix_tokens: int = 120, continuation_tokens: int = 40, **kwargs: Any) -> None:
        """The corpus, cut into windows.

        Args:
            prefix_tokens: Tokens that the LM is given.
            continuation_tokens: Tokens that it writes, and that the energy judges.
        """
        require_at_least(1, "data", prefix_tokens=prefix_tokens, continuation_tokens=continuation_tokens)
        super().__init__(**kwargs)
        self.prefix_tokens, self.continuation_tokens = prefix_tokens, continuation_tokens
        self.features = {"tokens": datasets.List(datasets.Value("int32")), "prefix": datasets.Value("int32")}
        self.is_conditional = is_conditional(self.corpus.first)

    def cut_settings(self) -> dict[str, Any]:
        sizes = {"prefix_tokens": self.prefix_tokens, "continuation_tokens": self.continuation_tokens}
        return {**sizes, "columns": list(self.features), **self.chat_settings()}

    def fix_too_short(self) -> str:
        is_text = ".txt" in self.corpus.splits["train"][0].name.lower()
        unit = " If each .txt file is one document, add --data.text_unit file." if is_text else ""
        return f"Give longer documents, or lower --data.prefix_tokens.{unit}"

    def cut(self, documents: Iterable[Document], tally: SkipCounter) -> Iterator[Example]:
        cutter = Windows(
            self.tokens,
            self.prefix_tokens,
            self.continuation_tokens,
            self.uses_template(self.tokens),
            self.chat_template_kwargs,
        )
        copies = Counter[int]()
        for some in in_runs(documents, _DOCUMENTS_AT_ONCE):
            if any(is_conditional(document) != self.is_conditional for document in some):
                raise DataError(f"{self.corpus.name} mixes plain texts with prompts and responses. Give one kind.")
            for document, windows in zip(some, cutter.of(some, tally), strict=True):
                identity = document.identity()
                # A duplicate gets ids, and so negatives, of its own. ShardedStream ones could be learned by heart.
                key = integer(identity, "copy", copies[identity]) if copies[identity] else identity
                copies[identity] += 1
                for start, prefix, real in windows:
                    window = {"tokens": np.array(prefix + real, np.int32), "prefix": len(prefix)}
                    yield {"id": integer(key, start), "document": identity, **window}

    def collate(self, examples: list[Example]) -> Batch:
        windows = [([int(token) for token in example["tokens"]], example["prefix"]) for example in examples]
        return {
            "ids": [example["id"] for example in examples],
            # Negatives are drawn anew in each epoch, and reused within it.
            "refreshes": [example["epoch"] for example in examples],
            "prefixes": [ids[:split] for ids, split in windows],
            "real": [ids[split:] for ids, split in windows],
            "is_templated": self.uses_template(self.tokens),
        }
