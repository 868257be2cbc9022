"""Documents as prompts for the LM to continue."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

import datasets
import numpy as np

from steerlet.data.documents import Document, SkipCounter
from steerlet.data.messages import Chat
from steerlet.datamodules.chats import ChatDataModule
from steerlet.datamodules.loaders import Batch
from steerlet.datamodules.order import Example
from steerlet.errors import require_at_least
from steerlet.generation.prompts import Prompt, in_chat
from steerlet.keys import integer
from steerlet.tokenization.chat import Lines
from steerlet.tokenization.tokens import Tokens


class PromptDataModule(ChatDataModule):
    noun = "prompts"

    reads_prompts = True

    def __init__(self, prompt_tokens: int = 24, **kwargs: Any) -> None:
        """The prompts. A `prompt` or `messages` is used whole, and a `text` is cut into prompts unless it is a chat's.

        Args:
            prompt_tokens: The longest prompt that is cut from a text.
        """
        require_at_least(1, "data", prompt_tokens=prompt_tokens)
        super().__init__(**kwargs)
        self.prompt_tokens = prompt_tokens
        self.features = {"tokens": datasets.List(datasets.Value("int32")), "turns": datasets.Value("string")}

    def cut_settings(self) -> dict[str, Any]:
        own = {"prompt_tokens": self.prompt_tokens, "columns": list(self.features)}
        return {**own, **self.chat_settings(), **self.room_settings}

    def fix_too_short(self) -> str:
        return "Give rows with a text or a prompt."

    def cut(self, documents: Iterable[Document], tally: SkipCounter) -> Iterator[Example]:
        copies = Counter[int]()
        for document in documents:
            identity, is_chat = document.identity(), self.has_chats or document.is_chat
            is_whole = is_chat or bool(document.turns) or self.corpus.settings.text_column == "prompt"
            if (chat := self.request_of(document, tally)) is None:
                continue
            is_templated = is_chat and self.uses_template(self.tokens)
            if is_templated:
                if not self.has_room(document, self.longest_context(chat), tally):
                    continue
                ids = in_chat(self.tokens, chat, thinks=False).ids
            else:
                text = Lines(self.tokens).text(chat.turns) if is_chat else document.text
                ids = self.tokens.encode([text], reads_special=is_whole and not is_chat)[0]
            size = max(len(ids), 1) if is_whole else self.prompt_tokens
            if not (is_templated or self.has_room(document, len(self.tokens.context(ids[:size])), tally)):
                continue
            tally["texts cut into several prompts"] += len(ids) > size
            shared = {"document": identity, "turns": json.dumps(asdict(chat), default=str) if is_templated else ""}
            key = integer(identity, "copy", copies[identity]) if copies[identity] else identity  # Rollouts of its own
            copies[identity] += 1
            for start in range(0, len(ids), size):
                yield {
                    **shared,
                    "id": integer(key, start),
                    "tokens": np.array(ids[start : start + size], np.int32),
                }

    def _prompt(self, example: Example) -> Prompt:
        if example["turns"]:
            return in_chat(self.tokens, Chat(**json.loads(example["turns"])), thinks=False)
        return Prompt("", list(map(int, example["tokens"])))

    def collate(self, examples: list[Example]) -> Batch:
        return {
            "ids": [example["id"] for example in examples],
            "refreshes": [example["epoch"] for example in examples],  # Rollouts are drawn anew in each epoch.
            "prompts": list(map(self._prompt, examples)),
        }


class RequestDataModule(PromptDataModule):
    def __init__(self, chat: bool | None = None, **kwargs: Any) -> None:
        """The prompts.

        Args:
            chat: Give each row as a user's turn, in the LM's chat template. By default, wherever the LM has one.
        """
        super().__init__(chat=bool(chat), **kwargs)
        self.follows_lm = chat is None

    def uses_template(self, tokens: Tokens) -> bool:
        return super().uses_template(tokens) or (self.follows_lm and bool(tokens.tokenizer.chat_template))

    def prepare(self, tokens: Tokens) -> None:
        self.has_chats |= self.uses_template(tokens)
        super().prepare(tokens)
