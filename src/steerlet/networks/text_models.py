"""Hugging Face models that read whole texts: classifiers, reward models and sentence encoders."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoModelForSequenceClassification

from steerlet.errors import UserError
from steerlet.lm.frozen import context_limit
from steerlet.models.devices import pick_device
from steerlet.models.names import portable_name
from steerlet.models.pretrained import pretrained_weights
from steerlet.tokenization.chat import Template, Turns
from steerlet.tokenization.tokens import Ids, Tokens

_TEXTS_AT_ONCE = 32


class _TextModel:
    auto_class: Any

    def __init__(self, name: str, device: str | None = None, trust_remote_code: bool = False) -> None:
        self.name, home = name, portable_name(name)
        model = pretrained_weights(self.auto_class, home, trust_remote_code, torch.float32, pick_device(device))
        self.model, self.tokenizer = model.eval(), Tokens.load(home, trust_remote_code).tokenizer
        self.limit = min((context_limit(self.model.config) or 514) - 2, self.tokenizer.model_max_length)
        # A long text loses its start, since its end is what was generated.
        self.tokenizer.truncation_side, self.tokenizer.padding_side = "left", "right"

    def _encoded(self, texts: list[str]) -> list[Ids]:
        options = {"truncation": True, "max_length": self.limit, "split_special_tokens": True}
        return [ids or [self.tokenizer.eos_token_id or 0] for ids in self.tokenizer(texts, **options)["input_ids"]]

    def _each(self, rows: list[Ids], take: Callable[[Any, Tensor], Tensor]) -> Tensor:
        """Texts of like length go together. A model that knows no padding reads one at a time."""
        padding = getattr(self.model.config, "pad_token_id", None)
        size = 1 if padding is None else _TEXTS_AT_ONCE
        order, parts = sorted(range(len(rows)), key=lambda index: len(rows[index])), []
        for start in range(0, len(rows), size):
            some = [rows[index] for index in order[start : start + size]]
            given = torch.tensor([ids + [padding] * (len(some[-1]) - len(ids)) for ids in some])
            mask = (torch.arange(given.shape[1]) < torch.tensor(list(map(len, some)))[:, None]).to(self.model.device)
            with torch.no_grad():
                parts.append(take(self.model(input_ids=given.to(mask.device), attention_mask=mask.long()), mask))
        return torch.cat(parts).cpu()[torch.tensor(order).argsort()]


class Classifier(_TextModel):
    auto_class = AutoModelForSequenceClassification

    @property
    def labels(self) -> list[str]:
        return [self.model.config.id2label[index] for index in range(self.model.config.num_labels)]

    def index(self, label: str | None) -> int:
        names = [name.casefold() for name in self.labels]
        if len(names) == 1 and not label:
            return 0
        if (label or "").casefold() not in names:
            raise UserError(f"name one of the labels of {self.name}, as in NAME:LABEL: {', '.join(self.labels)}.")
        return names.index((label or "").casefold())

    def logits(self, texts: list[str]) -> Tensor:
        return self._each(self._encoded(texts), lambda output, _: output.logits)

    def reply_logits(self, turns: Turns, replies: list[str]) -> Tensor:
        """A classifier reads the reply alone. A reward model reads the conversation, in its own template if any."""
        chats, tokens = [[*turns, {"role": "assistant", "content": reply}] for reply in replies], Tokens(self.tokenizer)
        if len(self.labels) > 1:
            return self.logits(replies)
        if not self.tokenizer.chat_template:
            return self.logits(["\n".join(turn["content"] for turn in chat) for chat in chats])
        rows = [tokens.last(Template(tokens).ids(chat, awaits_reply=False), self.limit - 1) for chat in chats]
        return self._each(rows, lambda output, _: output.logits)


class Embedder(_TextModel):
    auto_class = AutoModel

    def pooled(self, texts: list[str]) -> Tensor:
        """The mean of each text's last hidden states, over its real tokens."""
        return self._each(
            self._encoded(texts),
            lambda out, mask: (out.last_hidden_state * mask[..., None]).sum(1) / mask.sum(1)[:, None],
        )
