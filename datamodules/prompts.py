"""Documents as prompts for the LM to continue."""

from collections.abc import Iterable, Iterator
from typing import Any

import datasets
import numpy as np

from steerlet.data.documents import Document, Tally
from steerlet.datamodules.base import CorpusDataModule
from steerlet.datamodules.feed import Batch
from steerlet.datamodules.order import Example
from steerlet.errors import DataError, require_at_least
from steerlet.generation.prompts import Prompt, in_chat
from steerlet.keys import integer


class PromptDataModule(CorpusDataModule):
    noun = "prompts"

    def __init__(self, prompt_tokens: int = 24, chat: bool = False, **kwargs: Any) -> None:
        """The prompts. A `prompt` column is used whole, and a `text` column is cut into prompts.

        Args:
            prompt_tokens: The longest prompt that is cut from a text.
            chat: Give each row whole, as a user's turn in the LM's chat template.
        """
        require_at_least(1, "data", prompt_tokens=prompt_tokens)
        try:
            super().__init__(**kwargs)
        except DataError as error:
            if "there is no column 'text'" not in str(error) or "'prompt'" not in str(error).casefold():
                raise
            super().__init__(**{**kwargs, "text_column": "prompt"})
        self.prompt_tokens, self.chat = prompt_tokens, chat
        self.features = dict.fromkeys(("tokens", "as_asked"), datasets.List(datasets.Value("int32")))

    def cut_settings(self) -> dict[str, Any]:
        return {"prompt_tokens": self.prompt_tokens, "chat": self.chat}

    def fix_too_short(self) -> str:
        return "Give rows with a text or a prompt."

    def cut(self, documents: Iterable[Document], tally: Tally) -> Iterator[Example]:
        for document in documents:
            text, identity = (document.parts or {}).get("prompt", document.text), document.identity()
            is_whole = self.chat or text is not document.text or self.corpus.settings.text_column == "prompt"
            ids = self.tokens.encode([text])[0]
            size = max(len(ids), 1) if is_whole else self.prompt_tokens
            tally["texts cut into several prompts"] += len(ids) > size
            for start in range(0, len(ids), size):
                piece = ids[start : start + size]
                given = in_chat(self.tokens, [text])[0] if self.chat else piece
                both = {"tokens": np.array(given, np.int32), "as_asked": np.array(piece, np.int32)}
                yield {"id": integer(identity, start), "document": identity, **both}

    def collate(self, examples: list[Example]) -> Batch:
        pairs = ([list(map(int, example[name])) for name in ("tokens", "as_asked")] for example in examples)
        return {
            "ids": [example["id"] for example in examples],
            "refreshes": [example["epoch"] for example in examples],  # Rollouts are drawn anew in each epoch.
            "prompts": [Prompt("", ids, as_asked=own) for ids, own in pairs],
        }
