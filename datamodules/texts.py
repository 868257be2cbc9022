"""Documents as pieces of text for a language model to learn."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import datasets
import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from steerlet.data.documents import Document, SkipCounter
from steerlet.data.labels import label_key, named
from steerlet.datamodules.chats import ChatDataModule
from steerlet.datamodules.loaders import ExampleBatch
from steerlet.datamodules.order import Example
from steerlet.errors import require_at_least
from steerlet.keys import integer
from steerlet.tokenization.chat import template_of
from steerlet.tokenization.tokens import Ids

# The defaults of `max_tokens`
_TEXT_TOKENS = 128
_CHAT_TOKENS = 1024


class _ReplyPiece(NamedTuple):
    """Tokens of a reply that are `learned`, and the `context` that the LM reads before them."""

    context: Ids
    learned: Ids


class TextDataModule(ChatDataModule):
    """A batch has padded `tokens` and their `lengths`. One of chats also has how many targets are `unlearned`."""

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
        if max_tokens is None and not self.has_chats:
            max_tokens = _TEXT_TOKENS
        self.max_tokens = max_tokens
        self.label = " ".join(label.split()).casefold() if label else label
        self.features = {"tokens": datasets.List(datasets.Value("int32"))}
        if self.has_chats:
            self.features["unlearned"] = datasets.Value("int32")

    def cut_settings(self) -> dict[str, Any]:
        return {"max_tokens": self._piece_tokens, "label": self.label, **self.chat_settings()}

    def fix_too_short(self) -> str:
        if self.label:
            return "Check --data.label against what `steerlet inspect` shows."
        return "Give longer documents."

    @property
    def _piece_tokens(self) -> int:
        """The most tokens that a piece predicts. It holds one more, since nothing predicts its first."""
        if self.max_tokens:
            return self.max_tokens
        if self.tokens.limit:
            return min(_CHAT_TOKENS, self.tokens.limit - 1)
        return _CHAT_TOKENS

    def _reply_pieces(self, ids: Ids, reply_start: int, tally: SkipCounter) -> Iterator[_ReplyPiece]:
        """Pieces that learn each token from `reply_start` on once, after as much of its context as fits."""
        size = self._piece_tokens
        start = reply_start
        is_context_cut = False
        while start < len(ids):
            # The context gets the room that the rest of the reply leaves, but at least half of the piece.
            context_room = max(size - (len(ids) - start), size // 2)
            context = self.tokens.last(ids[:start], context_room)
            learned = ids[start : start + size + 1 - len(context)]
            yield _ReplyPiece(context, learned)
            if len(context) < start:
                is_context_cut = True
            start += len(learned)
        if is_context_cut:
            tally[f"replies learned in only a part of their context, to fit {size} tokens"] += 1

    def _chat_examples(self, document: Document, tally: SkipCounter) -> Iterator[Example]:
        """The pieces of each reply. It is cut as a conversation's last, since a template may rewrite earlier turns."""
        chat = self.chat_of(document)
        identity = document.identity()
        template = template_of(self.tokens, self.uses_template(self.tokens), chat.variables)
        if document.is_pair:
            tally["rejected replies left out"] += 1
        for turn_index, turn in enumerate(chat.turns):
            if turn_index == 0 or turn["role"] != "assistant":
                continue
            if not turn.get("weight", 1):
                tally["replies of weight 0 read as context alone"] += 1
                continue
            turns = chat.turns[: turn_index + 1]
            if "tool_calls" in turn and not template.writes_calls(turns):
                tally["calls of tools left out, as the template does not write them"] += 1
                if not turn["content"].strip():
                    continue
            ids, reply_start = template.exchange(turns)
            for piece_index, (context, learned) in enumerate(self._reply_pieces(ids, reply_start, tally)):
                yield {
                    "id": integer(identity, turn_index, piece_index),
                    "document": identity,
                    "tokens": np.array(context + learned, np.int32),
                    "unlearned": max(len(context) - 1, 0),  # The first token is no target.
                }

    def _tokens_before(self, ids: Ids, start: int, identity: int) -> Ids:
        """What predicts the first token of the piece at `start`."""
        if self.tokens.start:
            return self.tokens.start
        if start > 0:
            return ids[start - 1 : start]
        # Where the tokenizer adds no start token, a prompt has none, and an empty prompt has one of ours. The LM must
        # learn both, so half of the documents get it.
        if identity % 2:
            return self.tokens.context([])
        return []

    def _text_examples(self, document: Document) -> Iterator[Example]:
        ids = self.tokens.encode([document.text])[0] + self.tokens.ending
        identity = document.identity()
        size = self._piece_tokens
        for start in range(0, len(ids), size):
            piece = self._tokens_before(ids, start, identity) + ids[start : start + size]
            if len(piece) > 1:  # A lone token has nothing to predict.
                yield {"id": integer(identity, start), "document": identity, "tokens": np.array(piece, np.int32)}

    def cut(self, documents: Iterable[Document], tally: SkipCounter) -> Iterator[Example]:
        wanted_label = None
        if self.label:
            wanted_label = label_key(named(self.label, self.corpus.class_names))
        for document in documents:
            if wanted_label and label_key(document.label or "") != wanted_label:
                tally["rows with another label skipped"] += 1
                continue
            self.check_kind(document)
            if self.has_chats:
                yield from self._chat_examples(document, tally)
            else:
                yield from self._text_examples(document)

    def collate(self, examples: list[Example]) -> ExampleBatch:
        pieces = [torch.tensor(example["tokens"], dtype=torch.long) for example in examples]
        batch = {
            "tokens": pad_sequence(pieces, batch_first=True),  # [examples, longest]
            "lengths": torch.tensor([len(piece) for piece in pieces]),
        }
        if self.has_chats:
            batch["unlearned"] = torch.tensor([example["unlearned"] for example in examples])
        return batch
