"""What a vector learns from: labelled texts or replies, preference pairs, or prompts for the LM to write pairs on."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

import datasets
import numpy as np
import torch

from steerlet.data.default import Reviews
from steerlet.data.documents import Document, SkipCounter
from steerlet.data.everyday import Requests
from steerlet.data.messages import Chat
from steerlet.datamodules.chats import ChatDataModule
from steerlet.datamodules.loaders import Batch
from steerlet.datamodules.order import Example
from steerlet.errors import UserError, require_at_least
from steerlet.generation.prompts import conversation, neutral_context
from steerlet.guides.vector.poles import poles_of, signs_of
from steerlet.lm.replies import Reply
from steerlet.tokenization.chat import template_of
from steerlet.tokenization.tokens import Ids, Tokens

_MOST_CONTEXT_TOKENS, _MOST_EXAMPLES_SEARCHED, _OPPOSING_TEXTS = 256, 2**15, 256


class ContrastDataModule(ChatDataModule):
    """A batch has `replies`, and their `signs` [replies, directions]: the end of each direction at which each lies.

    A pair's two replies follow each other, and count as two in `batch_size`.
    With `as_prompts` it has `chats` and their `ids`, to which the LM writes its own pairs.
    """

    noun = "examples"

    def __init__(
        self, max_tokens: int = 32, chat: bool | None = None, *, as_prompts: bool = False, **kwargs: Any
    ) -> None:
        """The labelled texts, the pairs, or with an instruction the prompts.

        Args:
            max_tokens: A vector learns from a text's first so many tokens, and the LM's own pairs have so many.
            chat: Read each text as a reply, in the LM's chat template. By default, wherever the LM has one.
            as_prompts: Rows are prompts. `--model.instruction` sets it.
        """
        require_at_least(1, "data", max_tokens=max_tokens)
        self.reads_prompts, self.default = as_prompts, Requests() if as_prompts else Reviews()
        super().__init__(**kwargs)
        self.max_tokens, self.wants_template = max_tokens, chat
        self.has_pairs = as_prompts or self.corpus.first.is_pair
        self.batch_size = max(self.batch_size // 2, 1) if self.has_pairs else self.batch_size
        ids = datasets.List(datasets.Value("int32"))
        self.features = {**dict.fromkeys(("context", "reply", "rejected"), ids), "label": datasets.Value("int32")}
        self.features = {"chat": datasets.Value("string")} if as_prompts else self.features

    @classmethod
    def linked(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"as_prompts": values.get("model.instruction") is not None}

    def uses_template(self, tokens: Tokens) -> bool:
        return bool(tokens.tokenizer.chat_template) if self.wants_template is None else self.wants_template

    def check(self) -> None:
        assert self.directions

    @cached_property
    def poles(self) -> dict[str, tuple[int, int]]:
        """Those of the labels that are learned."""
        return {} if self.has_pairs else poles_of(list(self.label_counts))

    @property
    def directions(self) -> int:
        return 1 + max((direction for direction, _ in self.poles.values()), default=0)

    def cut_settings(self) -> dict[str, Any]:
        template = self.uses_template(self.tokens) and self.tokens.tokenizer.chat_template
        own = {"max_tokens": self.max_tokens, "labels": list(self.poles), **self.room_settings}
        return {**own, "template": [template, self.chat_template_kwargs], "columns": list(self.features)}

    def fix_too_short(self) -> str:
        return "Give rows with a text and a label, or pairs whose replies differ, or prompts and --model.instruction."

    @property
    def _room(self) -> int:
        """For a context."""
        if self.tokens.limit and self.tokens.limit < self.max_tokens + 2:
            raise UserError(f"the LM's context holds {self.tokens.limit:,} tokens. Lower --data.max_tokens.")
        return min(_MOST_CONTEXT_TOKENS, (self.tokens.limit or 2**30) - self.max_tokens - 1)

    def _reply(self, chat: Chat | str, tally: SkipCounter) -> Reply:
        tokens, is_templated = self.tokens, self.uses_template(self.tokens)
        if isinstance(chat, str):
            context = neutral_context(tokens, is_templated, self.chat_template_kwargs)
            ids: Ids = tokens.openings([chat], self.max_tokens + 1)[0]
        else:
            template = template_of(tokens, is_templated, chat.variables)
            context, ids = template.before_answer(chat.turns[:-1]), template.answer(chat.turns)
        tally[f"texts cut to their first {self.max_tokens} tokens"] += len(ids) > self.max_tokens
        tally[f"prompts cut to their last {self._room} tokens"] += len(context) > self._room
        return Reply(tokens.last(context, self._room), ids[: self.max_tokens])

    def _sides(self, document: Document) -> Sequence[Chat | str]:
        """A document's reply, after the rejected one of a pair. Each is a chat, or a text if it has no prompt."""
        if document.has_prompt:
            return self.sides_of(document)
        if document.is_pair:
            return [side.turns[-1]["content"] for side in self.sides_of(document)]
        return [document.text]

    def _columns(self, document: Document, tally: SkipCounter) -> dict[str, Any] | None:
        if self.reads_prompts:
            chat = self.request_of(document, tally)
            if chat is None or not self.has_room(document, self.longest_context(chat), tally):
                return None
            return {"chat": json.dumps(asdict(chat), default=str)}
        self.check_kind(document)
        if not (self.has_pairs or document.label):
            tally["rows with no label skipped"] += 1
            return None
        if not self.has_pairs and (label := self.label_of(document)) not in self.poles:
            tally[f"rows labelled {label!r} skipped, which lies between the poles"] += 1
            return None
        *rejected, reply = (self._reply(side, tally) for side in self._sides(document))
        if not all(one.ids for one in (*rejected, reply)):
            tally["rows with an empty reply skipped"] += 1
            return None
        if rejected == [reply]:
            tally[f"pairs whose replies agree in their first {self.max_tokens} tokens skipped"] += 1
            return None
        parts = {"context": reply.context, "reply": reply.ids, "rejected": rejected[0].ids if rejected else []}
        place = 0 if self.has_pairs else list(self.poles).index(label)
        return {**{name: np.array(ids, np.int32) for name, ids in parts.items()}, "label": place}

    def cut(self, documents: Iterable[Document], tally: SkipCounter) -> Iterator[Example]:
        for document in documents:
            if columns := self._columns(document, tally):
                yield {"id": document.identity(), "document": document.identity(), **columns}

    def collate(self, examples: list[Example]) -> Batch:
        if self.has_pairs:
            signs = [[1], [-1]] * len(examples)
        else:
            signs = [signs_of(list(self.poles.values())[x["label"]], self.directions) for x in examples]
        if self.reads_prompts:
            return {
                "ids": [example["id"] for example in examples],
                "refreshes": [0] * len(examples),  # A prompt has the same pair in every epoch.
                "chats": [Chat(**json.loads(example["chat"])) for example in examples],
                "signs": torch.tensor(signs),
            }
        sides = ("reply", "rejected") if self.has_pairs else ("reply",)
        replies = [Reply(list(map(int, x["context"])), list(map(int, x[side]))) for x in examples for side in sides]
        return {"replies": replies, "signs": torch.tensor(signs)}

    def first_batch(self, replies: int) -> Batch:
        """Up to so many training replies, equally many of each pole. They are the same on every rank."""
        poles, seen, chosen = list(self.poles.values()) or [(0, 1)], Counter[tuple[int, int]](), []
        each = replies // 2 if self.has_pairs else replies // len(set(poles))
        for example in self.some_examples(_MOST_EXAMPLES_SEARCHED):
            if seen[pole := poles[example.get("label", 0)]] < each:
                seen[pole] += 1
                chosen.append(example)
            if len(chosen) == each * len(set(poles)):
                break
        return self.collate(chosen)

    @cached_property
    def _some_texts(self) -> Batch:
        return self.first_batch(_OPPOSING_TEXTS)

    def against_the_grain(self, replies: list[Reply], direction: int, sign: int, turn: int) -> list[Reply]:
        """Plain texts as replies to a text of the other end, so that a vector learns to hold against its prompt."""
        if self.corpus.first.turns or self.has_pairs:
            return replies
        tokens, pairs = self.tokens, zip(self._some_texts["replies"], self._some_texts["signs"], strict=True)
        others = [reply.ids for reply, signs in pairs if signs[direction] != sign]
        chat = conversation(tokens.decode(others[turn % len(others)]), None, self.chat_template_kwargs)
        context = template_of(tokens, self.uses_template(tokens), chat.variables).before_answer(chat.turns)
        return [Reply(tokens.last(context, self._room), reply.ids) for reply in replies]
