"""What the DataModules that take conversations or labels share."""

import sys
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from steerlet.calibration.trials import instructed
from steerlet.console import notice
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.labels import LabelCounts, classes, label_key, merged_spellings
from steerlet.data.messages import Chat, awaits_reply
from steerlet.datamodules.base import CorpusDataModule
from steerlet.errors import DataError
from steerlet.generation.prompts import conversation
from steerlet.tokenization.chat import Template
from steerlet.tokenization.tokens import Tokens


@dataclass(frozen=True)
class Room:
    """What must fit into the LM's context beside each prompt.

    Attributes:
        new_tokens: What the LM is to write, and `flag` the setting that says so.
        system: A system prompt that the LM is also asked with.
        instructions: Those that it is also asked with, each at the end of the user's turn.
    """

    new_tokens: int = 0
    flag: str = ""
    system: str | None = None
    instructions: tuple[str | None, ...] = ()


class ChatDataModule(CorpusDataModule):
    """A corpus whose rows may be conversations, preference pairs or labelled texts."""

    #: A module that has the LM write on the prompts sets it, before they are cut.
    room = Room()

    def __init__(self, chat: bool = False, chat_template_kwargs: dict[str, Any] | None = None, **kwargs: Any) -> None:
        """The corpus.

        Args:
            chat: Give plain prompts and responses in the LM's chat template too, as `messages` and preference pairs
                are wherever the LM has one.
            chat_template_kwargs: Variables of the template, such as {"enable_thinking": false}. A row's own win.
        """
        super().__init__(**kwargs)
        self.chat = chat
        self.chat_template_kwargs = chat_template_kwargs or {}
        if chat and not (self.corpus.first.turns or self.reads_prompts):
            raise DataError(f"--data.chat needs rows of prompt and response, and {self.corpus.name} has plain texts.")
        self.has_chats = chat or self.corpus.first.is_chat

    def uses_template(self, tokens: Tokens) -> bool:
        """Whether rows are put in the LM's chat template."""
        return self.chat or (self.has_chats and bool(tokens.tokenizer.chat_template))

    def chat_of(self, document: Document) -> Chat:
        """A document's turns, with the template's variables. Those of its row win over the flag's."""
        return Chat(document.turns, self.chat_template_kwargs | document.variables)

    def chat_settings(self) -> dict[str, Any]:
        """What the template adds to `cut_settings`."""
        if not self.has_chats:
            return {}
        if not self.uses_template(self.tokens):
            return {"template": False}
        return {"template": [self.tokens.tokenizer.chat_template, self.chat_template_kwargs]}

    def check_kind(self, document: Document) -> None:
        """Refuse a document that cannot be read in the way that the corpus's first one set."""
        first = self.corpus.first
        agrees_on_pairs = first.is_pair == document.is_pair
        agrees_on_chats = bool(document.turns) if self.has_chats else not document.is_chat
        if not (agrees_on_pairs and agrees_on_chats):
            fix = ", or add --data.chat true" if first.turns and agrees_on_pairs else ""
            raise DataError(f"{self.corpus.name} mixes {first.kind} with {document.kind}. Give one kind{fix}.")

    def sides_of(self, document: Document) -> list[Chat]:
        """A document's conversation. A pair has two: that with the rejected reply, and then that with the chosen."""
        chat = self.chat_of(document)
        if not document.is_pair:
            return [chat]
        assert document.parts
        rejected = document.parts["rejected"]
        if isinstance(rejected, str):  # It is a whole message only where it calls tools.
            rejected = {"role": "assistant", "content": rejected}
        return [replace(chat, turns=[*chat.turns[:-1], rejected]), chat]

    def request_of(self, document: Document, tally: SkipCounter) -> Chat | None:
        """A document's conversation up to where the LM is to reply, if it has one. A plain text is a user's turn."""
        turns = list(document.turns)
        if not turns:
            turns = list(conversation(document.text).turns)
        if turns[-1]["role"] == "assistant":
            tally["replies left out, for the LM to write its own"] += 1
        while turns and not awaits_reply(turns):
            turns.pop()
        if not turns:
            tally["conversations with no user's message skipped"] += 1
            return None
        return Chat(turns, self.chat_of(document).variables)

    def longest_context(self, chat: Chat) -> int:
        """The most tokens that the LM is given for a chat, with or without what the module adds to it."""
        template = Template(self.tokens, chat.variables)
        variants = [chat, conversation(chat, self.room.system)]
        variants += [instructed(chat, instruction) for instruction in self.room.instructions]
        texts = {template.text_before_answer(variant.turns) for variant in variants}
        if any(map(self.tokens.is_past_limit, texts)):
            return sys.maxsize  # A huge text is not worth encoding.
        return max(len(template.encode(text)) for text in texts)

    def has_room(self, document: Document, context_tokens: int, tally: SkipCounter) -> bool:
        """Whether a prompt leaves the LM room to write.

        One that does not is a bad row, so that it is met before training, and by all ranks.
        """
        limit = self.tokens.limit
        if limit is None or context_tokens + self.room.new_tokens <= limit:
            return True
        if self.corpus.settings.on_bad_row == "refuse":
            raise DataError(
                f"{document.place}: this prompt and the {self.room.new_tokens:,} tokens that are to follow it do not "
                f"fit the LM's context of {limit:,}. Shorten it, or lower {self.room.flag}. (--data.on_bad_row skip "
                "skips such rows.)"
            )
        tally["prompts too long for the LM skipped"] += 1
        return False

    @property
    def room_settings(self) -> dict[str, Any]:
        """What `has_room` adds to `cut_settings`."""
        return {"room": asdict(self.room), "limit": self.tokens.limit}

    @cached_property
    def label_counts(self) -> dict[str, int]:
        """How many training rows have each label, in order. It needs no model, so a wrong column is told at once."""
        counts = {split: LabelCounts(self.selection.some(split)) for split in self.corpus.splits}
        for message in merged_spellings(counts.values()):
            notice(message)
        return classes(self.corpus.name, counts)

    @cached_property
    def _labels_by_key(self) -> dict[str, str]:
        return {label_key(label): label for label in self.label_counts}

    def label_of(self, document: Document) -> str:
        """A document's label, as `label_counts` spells it."""
        label = self._labels_by_key.get(label_key(document.label or ""))
        if label is None:
            raise DataError(
                f"{self.corpus.name} has the label {document.label!r}, which is too rare to be in the sample that a "
                "stream's labels are taken from. Fix or remove its rows, or add --data.streaming false."
            )
        return label

    @property
    def class_names(self) -> list[str]:
        """The names of labels that the source stores as numbers."""
        return self.corpus.class_names
