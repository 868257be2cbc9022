"""Someone's writing, as pieces that the LM could have written."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

import datasets
import numpy as np

from steerlet import spacing
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.messages import Chat
from steerlet.data.settings import TextUnit
from steerlet.datamodules.chats import ChatDataModule
from steerlet.datamodules.loaders import ExampleBatch
from steerlet.datamodules.order import Example
from steerlet.errors import DataError, UserError, require_at_least
from steerlet.guides.voice.prose import PROSE_VERSION, prose_of
from steerlet.keys import integer
from steerlet.tokenization.tokens import Ids, Tokens

#: Less text than this shows no manner.
LEAST_TOKENS = 2000
# How many tokens are decoded to see whether a sentence ends: its stop, and perhaps a closing quote
_ENDING_TOKENS = 2


class _Writing(NamedTuple):
    """A text to learn from, and the conversation that it answers if it is a reply."""

    text: str
    request: Chat | None = None


class ProseDataModule(ChatDataModule):
    """A batch has `texts` as ids, whether each `ends` a reply, and the `requests` that any of them answer.

    It is pieces that are held out, and not documents, since one long file may be all that there is.
    """

    noun = "pieces of text"

    def __init__(
        self,
        max_tokens: int = 128,
        chat: bool | None = None,
        markdown: bool = True,
        text_unit: TextUnit = "file",
        **kwargs: Any,
    ) -> None:
        """The writing: plain texts, or replies with their prompts.

        Args:
            max_tokens: The longest piece.
            chat: Read each text as a reply, in the LM's chat template. By default, wherever the LM has one.
            markdown: Read the .md files that lie beside other data too.
            text_unit: What one text is in those files.
        """
        require_at_least(2, "data", max_tokens=max_tokens)
        super().__init__(markdown=markdown, text_unit=text_unit, **kwargs)
        self.max_tokens = max_tokens
        self.wants_template = chat
        self.features = {
            "tokens": datasets.List(datasets.Value("int32")),
            "ends": datasets.Value("bool"),
            "request": datasets.Value("string"),
        }

    def uses_template(self, tokens: Tokens) -> bool:
        if self.wants_template is None:
            return bool(tokens.tokenizer.chat_template)
        return self.wants_template

    def cut_settings(self) -> dict[str, Any]:
        return {
            "max_tokens": self.max_tokens,
            "variables": self.chat_template_kwargs,
            "columns": list(self.features),
            "prose": PROSE_VERSION,
            "requests": "of first pieces",
        }

    def fix_too_short(self) -> str:
        return "Give about twenty pages of prose."

    def prepare(self, tokens: Tokens) -> None:
        if tokens.limit and tokens.limit < 2 * self.max_tokens:
            raise UserError(f"the LM's context holds {tokens.limit:,} tokens. Lower --data.max_tokens to half of that.")
        super().prepare(tokens)
        total = sum(len(example["tokens"]) for example in self.some_examples(LEAST_TOKENS))
        if total < LEAST_TOKENS:
            raise DataError(
                f"{self.corpus.name} has {total:,} tokens to train on, which is too little to show a manner. A voice "
                f"needs {LEAST_TOKENS:,}, or about five pages. {self.fix_too_short()}"
            )

    def _writings(self, document: Document, tally: SkipCounter) -> Iterator[_Writing]:
        """Each of the assistant's messages, without its thoughts, or else the prose of a plain text."""
        if document.is_pair:
            tally["rejected replies left out"] += 1
        if not document.has_prompt:
            prose = prose_of(document.text)
            tally.update(prose.left_out)
            yield _Writing(prose.text)
            return
        chat = self.chat_of(document)
        thought_marks = self.tokens.thought_marks
        for index, turn in enumerate(chat.turns):
            if index == 0 or turn["role"] != "assistant" or not turn.get("weight", 1):
                continue
            text = turn["content"]
            if thought_marks:
                text = thought_marks.answer_in(text) or ""
            yield _Writing(text.strip(), Chat(chat.turns[:index], chat.variables))

    def _piece_end(self, ids: Ids, start: int) -> int:
        """Where the piece from `start` ends: after the last sentence that ends in its second half, or else full."""
        full_end = start + self.max_tokens
        if full_end >= len(ids):
            return len(ids)
        for end in range(full_end, start + self.max_tokens // 2, -1):
            if spacing.ends_a_sentence(self.tokens.decode(ids[end - _ENDING_TOKENS : end])):
                return end
        return full_end

    def _pieces(self, ids: Ids) -> Iterator[Ids]:
        start = 0
        while start < len(ids):
            end = self._piece_end(ids, start)
            yield ids[start:end]
            start = end

    def cut(self, documents: Iterable[Document], tally: SkipCounter) -> Iterator[Example]:
        for document in documents:
            for text, request in self._writings(document, tally):
                pieces = list(self._pieces(self.tokens.continuations([text])[0]))
                if not pieces:
                    tally["empty texts skipped"] += 1
                for index, piece in enumerate(pieces):
                    # A later piece does not answer the request: it goes on from the piece before it.
                    request_json = ""
                    if request is not None and index == 0:
                        request_json = json.dumps(asdict(request), default=str)
                    yield {
                        "id": integer(request_json, *piece),
                        "document": integer(*piece),  # So it is pieces that the hash holds out.
                        "request": request_json,
                        "tokens": np.array(piece, np.int32),
                        "ends": request is not None and index == len(pieces) - 1,
                    }

    def coverage(self, visits: float | None = None) -> dict[str, Any] | None:
        """As in the base class. An index counts pieces as documents, so their share is turned into one of the rows."""
        coverage = super().coverage(visits)
        if coverage and coverage["of"] and self.epoch_examples:
            share_of_pieces = min(coverage["documents"] * self.reuse / self.epoch_examples, 1)
            coverage["documents"] = round(coverage["of"] * share_of_pieces)
        return coverage

    def collate(self, examples: list[Example]) -> ExampleBatch:
        requests = []
        for example in examples:
            request_json = example["request"]
            requests.append(Chat(**json.loads(request_json)) if request_json else None)
        return {
            "ids": [example["id"] for example in examples],
            "epochs": [example["epoch"] for example in examples],
            "texts": [list(map(int, example["tokens"])) for example in examples],
            "ends": [bool(example["ends"]) for example in examples],
            "requests": requests,
        }
