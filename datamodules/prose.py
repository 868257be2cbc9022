"""Someone's writing, as pieces that the LM could have written."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

import datasets
import numpy as np

from steerlet import spacing
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.messages import Chat
from steerlet.data.settings import TextUnit
from steerlet.datamodules.chats import ChatDataModule
from steerlet.datamodules.loaders import Batch
from steerlet.datamodules.order import Example
from steerlet.errors import DataError, UserError, require_at_least
from steerlet.guides.voice.prose import PROSE_VERSION, prose_of
from steerlet.keys import integer
from steerlet.tokenization.tokens import Ids, Tokens

LEAST_TOKENS = 2000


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
        self.max_tokens, self.wants_template = max_tokens, chat
        self.features = {"tokens": datasets.List(datasets.Value("int32")), "ends": datasets.Value("bool")}
        self.features["request"] = datasets.Value("string")

    def uses_template(self, tokens: Tokens) -> bool:
        return bool(tokens.tokenizer.chat_template) if self.wants_template is None else self.wants_template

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
        total = sum(len(one["tokens"]) for one in self.some_examples(LEAST_TOKENS))
        if total < LEAST_TOKENS:
            raise DataError(
                f"{self.corpus.name} has {total:,} tokens to train on, which is too little to show a manner. A voice "
                f"needs {LEAST_TOKENS:,}, or about five pages. {self.fix_too_short()}"
            )

    def _texts(self, document: Document, tally: SkipCounter) -> Iterator[tuple[str, Chat | None]]:
        """Each of the assistant's messages, with what it answers, or else the text."""
        tally["rejected replies left out"] += document.is_pair
        if not document.has_prompt:
            prose = prose_of(document.text)
            tally.update(prose.left_out)
            yield prose.text, None
            return
        chat, marks = self.chat_of(document), self.tokens.thought_marks
        for number, turn in enumerate(chat.turns):
            if number and turn["role"] == "assistant" and turn.get("weight", 1):
                text = (marks.answer_in(turn["content"]) or "") if marks else turn["content"]
                yield text.strip(), Chat(chat.turns[:number], chat.variables)

    def _pieces(self, ids: Ids) -> Iterator[Ids]:
        """Each ends with a sentence, where one ends in its second half."""
        start, size = 0, self.max_tokens
        while start < len(ids):
            ends = range(start + size, start + size // 2, -1) if start + size < len(ids) else ()
            finished = (x for x in ends if spacing.ends_a_sentence(self.tokens.decode(ids[x - 2 : x])))
            yield ids[start : (start := next(finished, start + size))]

    def cut(self, documents: Iterable[Document], tally: SkipCounter) -> Iterator[Example]:
        for document in documents:
            for text, request in self._texts(document, tally):
                pieces = list(self._pieces(self.tokens.continuations([text])[0]))
                tally["empty texts skipped"] += not pieces
                for place, piece in enumerate(pieces, 1):
                    # A later piece does not answer the request: it goes on from the piece before it.
                    asked = json.dumps(asdict(request), default=str) if request and place == 1 else ""
                    own = {"tokens": np.array(piece, np.int32), "ends": bool(request) and place == len(pieces)}
                    yield {"id": integer(asked, *piece), "document": integer(*piece), "request": asked, **own}

    def coverage(self, visits: float | None = None) -> dict[str, Any] | None:
        """An index counts pieces as documents, so their share is turned into one of the rows."""
        if (found := super().coverage(visits)) and found["of"] and self.epoch_examples:
            found["documents"] = round(found["of"] * min(found["documents"] * self.reuse / self.epoch_examples, 1))
        return found

    def collate(self, examples: list[Example]) -> Batch:
        return {
            "ids": [example["id"] for example in examples],
            "refreshes": [example["epoch"] for example in examples],
            "texts": [list(map(int, example["tokens"])) for example in examples],
            "ends": [bool(example["ends"]) for example in examples],
            "requests": [Chat(**json.loads(x["request"])) if x["request"] else None for x in examples],
        }
