"""Documents as pieces of text for a language model to learn."""

from collections.abc import Iterable, Iterator
from typing import Any

import datasets
import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from steerlet.data.documents import Document, Tally
from steerlet.data.labels import label_key, named
from steerlet.datamodules.chats import ChatDataModule
from steerlet.datamodules.feed import Batch
from steerlet.datamodules.order import Example
from steerlet.errors import require_at_least
from steerlet.keys import integer
from steerlet.lm.chat import before_reply, end_of_turn


class TextDataModule(ChatDataModule):
    noun = "pieces of text"

    def __init__(self, max_tokens: int = 128, label: str | None = None, **kwargs: Any) -> None:
        """The corpus. Each document is followed by EOS and cut into pieces, and each piece starts with BOS.

        Of a conversation, only the assistant's messages are learned.

        Args:
            max_tokens: The longest piece.
            label: Learn only the rows with this label.
        """
        require_at_least(2, "data", max_tokens=max_tokens)
        super().__init__(**kwargs)
        self.max_tokens, self.label = max_tokens, label and " ".join(label.split()).casefold()
        self.features = {"tokens": datasets.List(datasets.Value("int32"))}
        self.features.update({"unlearned": datasets.Value("int32")} if self.has_chats else {})

    def cut_settings(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, "label": self.label, **self.chat_settings()}

    def fix_too_short(self) -> str:
        return "Check --data.label against what `steerlet inspect` shows." if self.label else "Give longer documents."

    def _replies(self, document: Document, tally: Tally) -> Iterator[Example]:
        """Each in the context that the LM would be given for it, since a template may rewrite earlier turns."""
        tokens, turns, size, identity = self.tokens, document.turns, self.max_tokens, document.identity()
        uses_template = self.uses_template(tokens)
        ending = (uses_template and end_of_turn(tokens)) or tokens.ending
        tally["rejected replies left out"] += document.is_pair
        for number in (number for number in range(1, len(turns)) if turns[number]["role"] == "assistant"):
            before = before_reply(tokens, turns[:number], uses_template)
            reply = tokens.encode([turns[number]["content"]])[0] + ending
            kept = before[-max(size - len(reply), size // 2) :]
            tally[f"contexts of replies cut at their start, to fit {size} tokens"] += len(kept) < len(before)
            for start in range(0, len(kept + reply), size):
                piece = tokens.context((kept + reply)[start : start + size])
                unlearned = max(len(tokens.start + kept) - 1, 0) if start == 0 else 0
                if len(piece) > unlearned + 1:
                    own = {"tokens": np.array(piece, np.int32), "unlearned": unlearned}
                    yield {"id": integer(identity, number, start), "document": identity, **own}

    def cut(self, documents: Iterable[Document], tally: Tally) -> Iterator[Example]:
        wanted = self.label and label_key(named(self.label, self.corpus.class_names))
        for document in documents:
            if wanted and label_key(document.label or "") != wanted:
                tally["rows with another label skipped"] += 1
                continue
            self.check_kind(document)
            if self.has_chats:
                yield from self._replies(document, tally)
                continue
            ids = self.tokens.encode([document.text])[0] + self.tokens.ending
            identity = document.identity()
            for start in range(0, len(ids), self.max_tokens):
                piece = self.tokens.context(ids[start : start + self.max_tokens])
                if len(piece) > 1:
                    yield {"id": integer(identity, start), "document": identity, "tokens": np.array(piece, np.int32)}

    def collate(self, examples: list[Example]) -> Batch:
        pieces = [torch.tensor(example["tokens"], dtype=torch.long) for example in examples]
        batch = {"tokens": pad_sequence(pieces, batch_first=True), "lengths": torch.tensor(list(map(len, pieces)))}
        return batch | ({"unlearned": torch.tensor([x["unlearned"] for x in examples])} if self.has_chats else {})
