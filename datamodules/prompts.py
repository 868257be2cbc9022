"""Documents as prompts for the LM to continue."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

import datasets
import numpy as np

from steerlet.data.documents import Document, SkipCounter
from steerlet.data.messages import Chat
from steerlet.datamodules.chats import ChatDataModule
from steerlet.datamodules.duplicates import DuplicateKeys
from steerlet.datamodules.loaders import ExampleBatch
from steerlet.datamodules.order import Example
from steerlet.errors import require_at_least
from steerlet.generation.prompts import Prompt, in_chat
from steerlet.keys import integer
from steerlet.tokenization.chat import Lines
from steerlet.tokenization.tokens import Ids, Tokens


class _Encoded(NamedTuple):
    """A document's tokens, how many of them make one prompt, and its chat as JSON if it is in the LM's template."""

    ids: Ids
    prompt_tokens: int
    chat_json: str = ""


class PromptDataModule(ChatDataModule):
    """A batch has `prompts`, and the `ids` and `epochs` that key what the LM writes on them."""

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
        return {
            "prompt_tokens": self.prompt_tokens,
            "columns": list(self.features),
            **self.chat_settings(),
            **self.room_settings,
        }

    def fix_too_short(self) -> str:
        return "Give rows with a text or a prompt."

    def _encoded(self, document: Document, tally: SkipCounter) -> _Encoded | None:
        """A document's tokens, or None where it is skipped and counted."""
        chat = self.request_of(document, tally)
        if chat is None:
            return None
        is_chat = self.has_chats or document.is_chat
        if is_chat and self.uses_template(self.tokens):
            if not self.has_room(document, self.longest_context(chat), tally):
                return None
            ids = in_chat(self.tokens, chat, thinks=False).ids
            return _Encoded(ids, max(len(ids), 1), json.dumps(asdict(chat), default=str))

        is_one_prompt = is_chat or bool(document.turns) or self.corpus.settings.text_column == "prompt"
        if is_chat:
            ids = self.tokens.encode([Lines(self.tokens).text(chat.turns)], reads_special=False)[0]
        else:  # A prompt may spell out special tokens. In a corpus's text they stay text.
            ids = self.tokens.encode([document.text], reads_special=is_one_prompt)[0]
        prompt_tokens = max(len(ids), 1) if is_one_prompt else self.prompt_tokens
        if not self.has_room(document, len(self.tokens.context(ids[:prompt_tokens])), tally):
            return None
        return _Encoded(ids, prompt_tokens)

    def cut(self, documents: Iterable[Document], tally: SkipCounter) -> Iterator[Example]:
        keys = DuplicateKeys()
        for document in documents:
            encoded = self._encoded(document, tally)
            if encoded is None:
                continue
            ids, prompt_tokens, chat_json = encoded
            if len(ids) > prompt_tokens:
                tally["texts cut into several prompts"] += 1
            identity = document.identity()
            key = keys.next_key(identity)
            for start in range(0, len(ids), prompt_tokens):
                yield {
                    "id": integer(key, start),
                    "document": identity,
                    "turns": chat_json,
                    "tokens": np.array(ids[start : start + prompt_tokens], np.int32),
                }

    def _prompt(self, example: Example) -> Prompt:
        if example["turns"]:
            return in_chat(self.tokens, Chat(**json.loads(example["turns"])), thinks=False)
        return Prompt("", list(map(int, example["tokens"])))

    def collate(self, examples: list[Example]) -> ExampleBatch:
        return {
            "ids": [example["id"] for example in examples],
            "epochs": [example["epoch"] for example in examples],  # Rollouts are drawn anew in each epoch.
            "prompts": list(map(self._prompt, examples)),
        }


class RequestDataModule(PromptDataModule):
    """Prompts that are by default a user's requests, wherever the LM has a chat template."""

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
        if self.uses_template(tokens):
            self.has_chats = True
        super().prepare(tokens)
