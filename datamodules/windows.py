"""Documents as windows of a prefix and its real continuation."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import datasets
import numpy as np

from steerlet.data.documents import Document, Tally
from steerlet.datamodules.base import CorpusDataModule
from steerlet.datamodules.feed import Batch
from steerlet.datamodules.order import Example
from steerlet.errors import DataError, require_at_least
from steerlet.keys import integer

_DOCUMENTS_AT_ONCE = 64


class WindowDataModule(CorpusDataModule):
    """Windows tile each document. Whether one is kept depends on its prefix alone, so real continuations meet the
    document's end, and its EOS, as often as they truly do. Were they never to, an energy would learn that EOS is fake.
    """

    noun = "windows"

    def __init__(self, prefix_tokens: int = 120, continuation_tokens: int = 40, **kwargs: Any) -> None:
        """The corpus, cut into windows.

        Args:
            prefix_tokens: Tokens that the LM is given, after its BOS.
            continuation_tokens: Tokens that it writes, and that the energy judges.
        """
        require_at_least(1, "data", prefix_tokens=prefix_tokens, continuation_tokens=continuation_tokens)
        super().__init__(**kwargs)
        self.prefix_tokens, self.continuation_tokens = prefix_tokens, continuation_tokens
        self.features = {"tokens": datasets.List(datasets.Value("int32"))}

    def cut_settings(self) -> dict[str, Any]:
        return {"prefix_tokens": self.prefix_tokens, "continuation_tokens": self.continuation_tokens}

    def mend_too_short(self) -> str:
        is_text = ".txt" in self.corpus.splits["train"][0].name.lower()
        unit = " If each .txt file is one document, add --data.text_unit file." if is_text else ""
        return f"Give longer documents, or lower --data.prefix_tokens.{unit}"

    def cut(self, documents: Iterable[Document], tally: Tally) -> Iterator[Example]:
        size = self.prefix_tokens + self.continuation_tokens
        ending = [] if self.tokens.eos is None else [self.tokens.eos]
        shortest = self.prefix_tokens + 1 if ending else size
        remaining, copies = iter(documents), Counter[int]()
        while some := list(islice(remaining, _DOCUMENTS_AT_ONCE)):
            if any("prompt" in (document.parts or {}) for document in some):
                raise DataError("windows are cut from plain text, not prompts and responses. Add --data.text_column.")
            for document, ids in zip(some, self.tokens.encode([document.text for document in some]), strict=True):
                ids = ids + ending
                if len(ids) < shortest:
                    tally[f"documents too short for a window (under {shortest - len(ending)} tokens) skipped"] += 1
                    continue
                identity = document.identity()
                # A duplicate gets ids, and so negatives, of its own. Shared ones could be learned by heart.
                key = integer(identity, "copy", copies[identity]) if copies[identity] else identity
                copies[identity] += 1
                for start in range(0, len(ids), size):
                    window = ids[start : start + size]
                    if len(window) < shortest:
                        tally["tokens left over after documents' last windows"] += len(window) - len(ending)
                    else:
                        yield {"id": integer(key, start), "document": identity, "tokens": np.array(window, np.int32)}

    def collate(self, examples: list[Example]) -> Batch:
        windows = [[int(token) for token in example["tokens"]] for example in examples]
        return {
            "ids": [example["id"] for example in examples],
            # Negatives are drawn anew in each epoch, and reused within it.
            "refreshes": [example["epoch"] for example in examples],
            "prefixes": [window[: self.prefix_tokens] for window in windows],
            "real": [window[self.prefix_tokens :] for window in windows],
        }
