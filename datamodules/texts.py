"""Documents as pieces of text for a language model to learn."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import datasets
import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from steerlet.data.documents import Document, SkipCounter
from steerlet.data.labels import label_key, named
from steerlet.datamodules.chats import ChatDataModule
from steerlet.datamodules.loaders import Batch
from steerlet.datamodules.order import Example
from steerlet.errors import require_at_least
from steerlet.keys import integer
from steerlet.tokenization.chat import template_of
from steerlet.tokenization.tokens import Ids

_TEXT_TOKENS, _CHAT_TOKENS = 128, 1024


class TextDataModule(ChatDataModule):
    noun = "pieces of text"

    def __init__(self, max_tokens: int | None = None, label: str | None = None, **kwargs: Any) -> None:
        """The corpus. Each document is followed by EOS and cut into pieces.

        Of a conversation, only the assistant's messages are learned.

        Args:
            max_tokens: The longest piece. By default 128, and for conversations 1,024 or all that the LM holds.
            label: Learn only the rows with this label.
        """
        require_at_least(2, "data", max_tokens=max_tokens)
        super().__init__(**kwargs)
        self.max_tokens = max_tokens or (None if self.has_chats else _TEXT_TOKENS)
        self.label = label and " ".join(label.split()).casefold()
        self.features = {"tokens": datasets.List(datasets.Value("int32"))}
        self.features.update({"unlearned": datasets.Value("int32")} if self.has_chats else {})

    def cut_settings(self) -> dict[str, Any]:
        return {"max_tokens": self._size, "label": self.label, **self.chat_settings()}

    def fix_too_short(self) -> str:
        return "Check --data.label against what `steerlet inspect` shows." if self.label else "Give longer documents."

    @property
    def _size(self) -> int:
        return self.max_tokens or min(_CHAT_TOKENS, (self.tokens.limit or math.inf) - 1)  # type: ignore[return-value]

    def _pieces(self, ids: Ids, start: int, tally: SkipCounter) -> Iterator[tuple[Ids, int]]:
        """The tokens from `start` on, each once. A piece comes with how many of its first tokens are context."""
        is_cut = False
        while start < len(ids):
            context = self.tokens.last(ids[:start], max(self._size - (len(ids) - start), self._size // 2))
            learned = ids[start : start + self._size + 1 - len(context)]
            yield context + learned, len(context)
            start, is_cut = start + len(learned), is_cut or len(context) < start
        tally[f"replies learned in only a part of their context, to fit {self._size} tokens"] += is_cut

    def _replies(self, document: Document, tally: SkipCounter) -> Iterator[Example]:
        """Each as the last message of a conversation, since a template may rewrite earlier turns."""
        chat, identity = self.chat_of(document), document.identity()
        template = template_of(self.tokens, self.uses_template(self.tokens), chat.variables)
        tally["rejected replies left out"] += document.is_pair
        for number, turn in enumerate(chat.turns):
            turns = chat.turns[: number + 1]
            if not number or turn["role"] != "assistant":
                continue
            if not turn.get("weight", 1):
                tally["replies of weight 0 read as context alone"] += 1
                continue
            if "tool_calls" in turn and not template.writes_calls(turns):
                tally["calls of tools left out, as the template does not write them"] += 1
                if not turn["content"].strip():
                    continue
            for place, (piece, context) in enumerate(self._pieces(*template.exchange(turns), tally)):
                own = {"tokens": np.array(piece, np.int32), "unlearned": max(context - 1, 0)}
                yield {"id": integer(identity, number, place), "document": identity, **own}

    def _before(self, ids: Ids, start: int, identity: int) -> Ids:
        """What predicts a piece's first token.

        Where the tokenizer adds no start, a prompt has none, and an empty prompt has one. So half of the documents do.
        """
        if self.tokens.start or start:
            return self.tokens.start or ids[start - 1 : start]
        return self.tokens.context([]) if identity % 2 else []

    def cut(self, documents: Iterable[Document], tally: SkipCounter) -> Iterator[Example]:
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
            for start in range(0, len(ids), self._size):
                if len(piece := self._before(ids, start, identity) + ids[start : start + self._size]) > 1:
                    yield {"id": integer(identity, start), "document": identity, "tokens": np.array(piece, np.int32)}

    def collate(self, examples: list[Example]) -> Batch:
        pieces = [torch.tensor(example["tokens"], dtype=torch.long) for example in examples]
        batch = {"tokens": pad_sequence(pieces, batch_first=True), "lengths": torch.tensor(list(map(len, pieces)))}
        return batch | ({"unlearned": torch.tensor([x["unlearned"] for x in examples])} if self.has_chats else {})
