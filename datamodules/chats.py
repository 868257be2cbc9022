"""What the DataModules that take conversations share."""

from typing import Any

from steerlet.data.documents import Document
from steerlet.data.messages import Chat
from steerlet.datamodules.base import CorpusDataModule
from steerlet.errors import DataError
from steerlet.tokenization.tokens import Tokens


class ChatDataModule(CorpusDataModule):
    def __init__(self, chat: bool = False, chat_template_kwargs: dict[str, Any] | None = None, **kwargs: Any) -> None:
        """The corpus.

        Args:
            chat: Give plain prompts and responses in the LM's chat template too, as `messages` and preference pairs
                are wherever the LM has one.
            chat_template_kwargs: Variables of the template, such as {"enable_thinking": false}. A row's own win.
        """
        super().__init__(**kwargs)
        self.chat, self.chat_template_kwargs = chat, chat_template_kwargs or {}
        if chat and not (self.corpus.first.turns or self.reads_prompts):
            raise DataError(f"--data.chat needs rows of prompt and response, and {self.corpus.name} has plain texts.")
        self.has_chats = chat or self.corpus.first.is_chat

    def uses_template(self, tokens: Tokens) -> bool:
        return self.chat or (self.has_chats and bool(tokens.tokenizer.chat_template))

    def chat_of(self, document: Document) -> Chat:
        return Chat(document.turns, {**self.chat_template_kwargs, **document.variables})

    def chat_settings(self) -> dict[str, Any]:
        """For `cut_settings`."""
        template = self.uses_template(self.tokens) and [self.tokens.tokenizer.chat_template, self.chat_template_kwargs]
        return {"template": template} if self.has_chats else {}

    def check_kind(self, document: Document) -> None:
        first = self.corpus.first
        if first.is_pair != document.is_pair or (not document.turns if self.has_chats else document.is_chat):
            fix = ", or add --data.chat true" if first.turns and first.is_pair == document.is_pair else ""
            raise DataError(f"{self.corpus.name} mixes {first.kind} with {document.kind}. Give one kind{fix}.")
