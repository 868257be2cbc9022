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
from steerlet.data.everyday import EverydayShard
from steerlet.data.messages import Chat
from steerlet.datamodules.chats import ChatDataModule
from steerlet.datamodules.loaders import ExampleBatch
from steerlet.datamodules.order import Example
from steerlet.errors import UserError, require_at_least
from steerlet.generation.prompts import conversation, neutral_context
from steerlet.guides.vector.poles import poles_of, signs_of
from steerlet.lm.replies import Reply
from steerlet.tokenization.chat import template_of
from steerlet.tokenization.tokens import Ids, Tokens

_MOST_CONTEXT_TOKENS = 256
# `balanced_batch` gives up on a rare label after so many examples.
_MOST_EXAMPLES_SEARCHED = 2**15
# How many texts the opposing prompts are taken from
_OPPOSING_TEXTS = 256


class ContrastDataModule(ChatDataModule):
    """Replies that lie at opposite ends of a vector's directions. A pole is a direction, and 1 or −1 for its end.

    A batch has `replies`, and their `signs` [replies, directions]: the end of each direction at which each lies.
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
        self.reads_prompts = as_prompts
        self.default = EverydayShard() if as_prompts else Reviews()
        super().__init__(**kwargs)
        self.max_tokens = max_tokens
        self.wants_template = chat
        self.has_pairs = as_prompts or self.corpus.first.is_pair
        if self.has_pairs:
            self.batch_size = max(self.batch_size // 2, 1)
        if as_prompts:
            self.features = {"chat": datasets.Value("string")}
        else:
            ids = datasets.List(datasets.Value("int32"))
            self.features = {"context": ids, "reply": ids, "rejected": ids, "label": datasets.Value("int32")}

    @classmethod
    def linked(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"as_prompts": values.get("model.instruction") is not None}

    def uses_template(self, tokens: Tokens) -> bool:
        if self.wants_template is None:
            return bool(tokens.tokenizer.chat_template)
        return self.wants_template

    def check(self) -> None:
        _ = self.poles  # It raises if the labels will not do.

    @cached_property
    def poles(self) -> dict[str, tuple[int, int]]:
        """The pole of each label that is learned. Pairs have no labels."""
        if self.has_pairs:
            return {}
        return poles_of(list(self.label_counts))

    @property
    def directions(self) -> int:
        """How many directions the vector has."""
        return 1 + max((direction for direction, _ in self.poles.values()), default=0)

    def cut_settings(self) -> dict[str, Any]:
        template = self.tokens.tokenizer.chat_template if self.uses_template(self.tokens) else False
        return {
            "max_tokens": self.max_tokens,
            "labels": list(self.poles),
            "template": [template, self.chat_template_kwargs],
            "columns": list(self.features),
            **self.room_settings,
        }

    def fix_too_short(self) -> str:
        return "Give rows with a text and a label, or pairs whose replies differ, or prompts and --model.instruction."

    @property
    def _context_tokens(self) -> int:
        """The most tokens that a reply's context may have."""
        limit = self.tokens.limit
        if not limit:
            return _MOST_CONTEXT_TOKENS
        room = limit - self.max_tokens - 1
        if room < 1:
            raise UserError(f"the LM's context holds {limit:,} tokens. Lower --data.max_tokens.")
        return min(_MOST_CONTEXT_TOKENS, room)

    def _encoded(self, side: Chat | str, tally: SkipCounter) -> Reply:
        """A chat's last reply after its context, or a text after a neutral one. Both are cut to fit."""
        is_templated = self.uses_template(self.tokens)
        if isinstance(side, str):
            context = neutral_context(self.tokens, is_templated, self.chat_template_kwargs)
            ids = self.tokens.openings([side], self.max_tokens + 1)[0]  # One more shows whether it is cut.
        else:
            template = template_of(self.tokens, is_templated, side.variables)
            context = template.before_answer(side.turns[:-1])
            ids = template.answer(side.turns)
        if len(ids) > self.max_tokens:
            tally[f"texts cut to their first {self.max_tokens} tokens"] += 1
        if len(context) > self._context_tokens:
            tally[f"prompts cut to their last {self._context_tokens} tokens"] += 1
        return Reply(self.tokens.last(context, self._context_tokens), ids[: self.max_tokens])

    def _sides(self, document: Document) -> Sequence[Chat | str]:
        """A document's reply, after the rejected one of a pair. Each is a chat, or a text if it has no prompt."""
        if document.has_prompt:
            return self.sides_of(document)
        if document.is_pair:
            return [side.turns[-1]["content"] for side in self.sides_of(document)]
        return [document.text]

    def _prompt_columns(self, document: Document, tally: SkipCounter) -> dict[str, Any] | None:
        """The columns of a prompt's example, or None where it is skipped and counted."""
        chat = self.request_of(document, tally)
        if chat is None or not self.has_room(document, self.longest_context(chat), tally):
            return None
        return {"chat": json.dumps(asdict(chat), default=str)}

    def _label_index(self, document: Document, tally: SkipCounter) -> int | None:
        """The index of a document's label in `poles`, or None where it is skipped and counted."""
        if not document.label:
            tally["rows with no label skipped"] += 1
            return None
        label = self.label_of(document)
        if label not in self.poles:
            tally[f"rows labelled {label!r} skipped, which lies between the poles"] += 1
            return None
        return list(self.poles).index(label)

    def _reply_columns(self, document: Document, tally: SkipCounter) -> dict[str, Any] | None:
        """The columns of a labelled reply's example or a pair's, or None where it is skipped and counted."""
        self.check_kind(document)
        label_index = 0 if self.has_pairs else self._label_index(document, tally)
        if label_index is None:
            return None
        sides = [self._encoded(side, tally) for side in self._sides(document)]
        if not all(side.ids for side in sides):
            tally["rows with an empty reply skipped"] += 1
            return None

        reply = sides[-1]
        rejected_ids: Ids = []
        if self.has_pairs:
            rejected = sides[0]
            if rejected == reply:
                tally[f"pairs whose replies agree in their first {self.max_tokens} tokens skipped"] += 1
                return None
            rejected_ids = rejected.ids
        return {
            "context": np.array(reply.context, np.int32),
            "reply": np.array(reply.ids, np.int32),
            "rejected": np.array(rejected_ids, np.int32),
            "label": label_index,
        }

    def cut(self, documents: Iterable[Document], tally: SkipCounter) -> Iterator[Example]:
        columns_of = self._prompt_columns if self.reads_prompts else self._reply_columns
        for document in documents:
            columns = columns_of(document, tally)
            if columns is not None:
                identity = document.identity()
                yield {"id": identity, "document": identity, **columns}

    def _signs(self, examples: list[Example]) -> torch.Tensor:
        """[replies, directions]. A pair's chosen reply comes first."""
        if self.has_pairs:
            return torch.tensor([[1], [-1]] * len(examples))
        poles = list(self.poles.values())
        return torch.tensor([signs_of(poles[example["label"]], self.directions) for example in examples])

    def collate(self, examples: list[Example]) -> ExampleBatch:
        if self.reads_prompts:
            return {
                "ids": [example["id"] for example in examples],
                "epochs": [0] * len(examples),  # A prompt has the same pair in every epoch.
                "chats": [Chat(**json.loads(example["chat"])) for example in examples],
                "signs": self._signs(examples),
            }
        sides = ("reply", "rejected") if self.has_pairs else ("reply",)
        replies = []
        for example in examples:
            for side in sides:
                replies.append(Reply(list(map(int, example["context"])), list(map(int, example[side]))))
        return {"replies": replies, "signs": self._signs(examples)}

    def balanced_batch(self, replies: int) -> ExampleBatch:
        """Up to so many training replies, equally many of each pole. They are the same on every rank."""
        if self.has_pairs:
            poles = [(0, 1)]  # A pair holds both ends, so all pairs count alike.
            examples_per_pole = replies // 2
        else:
            poles = list(self.poles.values())  # By the label's index. Several labels may share one.
            examples_per_pole = replies // len(set(poles))

        counts = Counter[tuple[int, int]]()
        chosen = []
        for example in self.some_examples(_MOST_EXAMPLES_SEARCHED):
            pole = poles[example.get("label", 0)]
            if counts[pole] < examples_per_pole:
                counts[pole] += 1
                chosen.append(example)
            if len(chosen) == examples_per_pole * len(set(poles)):
                break
        return self.collate(chosen)

    @cached_property
    def _opposing_texts(self) -> ExampleBatch:
        return self.balanced_batch(_OPPOSING_TEXTS)

    def with_opposing_prompt(self, replies: list[Reply], direction: int, sign: int, turn: int) -> list[Reply]:
        """The replies after an opposing prompt, so that a vector learns to hold against one.

        The prompt is the `turn`th of the training texts that do not lie at the `sign` end of `direction`. Replies that
        have prompts of their own, and pairs, stay as they are.
        """
        if self.corpus.first.turns or self.has_pairs:
            return replies
        texts = zip(self._opposing_texts["replies"], self._opposing_texts["signs"], strict=True)
        opposing = [text.ids for text, signs in texts if signs[direction] != sign]
        prompt = self.tokens.decode(opposing[turn % len(opposing)])
        chat = conversation(prompt, None, self.chat_template_kwargs)
        template = template_of(self.tokens, self.uses_template(self.tokens), chat.variables)
        context = template.before_answer(chat.turns)
        return [Reply(self.tokens.last(context, self._context_tokens), reply.ids) for reply in replies]
