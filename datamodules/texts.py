"""Documents as pieces of text for a language model to learn."""

from collections.abc import Iterable, Iterator
from typing import Any

import datasets
import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from steerlet.data.documents import Document, Tally
from steerlet.datamodules.base import CorpusDataModule
from steerlet.datamodules.feed import Batch
from steerlet.datamodules.order import Example
from steerlet.errors import require_at_least
from steerlet.keys import integer


class TextDataModule(CorpusDataModule):
    noun = "pieces of text"

    def __init__(self, max_tokens: int = 128, label: str | None = None, **kwargs: Any) -> None:
        """The corpus. Each document is followed by EOS and cut into pieces, and each piece starts with BOS.

        Args:
            max_tokens: The longest piece.
            label: Learn only the rows with this label.
        """
        require_at_least(2, "data", max_tokens=max_tokens)
        super().__init__(**kwargs)
        self.max_tokens, self.label = max_tokens, label and " ".join(label.split()).casefold()
        self.features = {"tokens": datasets.List(datasets.Value("int32"))}

    def cut_settings(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, "label": self.label}

    def fix_too_short(self) -> str:
        return "Check --data.label against what `steerlet inspect` shows." if self.label else "Give longer documents."

    def cut(self, documents: Iterable[Document], tally: Tally) -> Iterator[Example]:
        for document in documents:
            if self.label and (document.label or "").casefold() != self.label:
                tally["rows with another label skipped"] += 1
                continue
            ids = self.tokens.encode([document.text])[0] + ([] if self.tokens.eos is None else [self.tokens.eos])
            identity = document.identity()
            for start in range(0, len(ids), self.max_tokens):
                piece = self.tokens.context(ids[start : start + self.max_tokens])
                if len(piece) > 1:
                    yield {"id": integer(identity, start), "document": identity, "tokens": np.array(piece, np.int32)}

    def collate(self, examples: list[Example]) -> Batch:
        pieces = [torch.tensor(example["tokens"], dtype=torch.long) for example in examples]
        return {"tokens": pad_sequence(pieces, batch_first=True), "lengths": torch.tensor(list(map(len, pieces)))}
