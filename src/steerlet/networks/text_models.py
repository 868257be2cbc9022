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
_ROBERTAS_POSITIONS = 514  # For a model whose config names no limit
_RESERVED_POSITIONS = 2  # RoBERTa counts its positions from after its padding token.

#: A value for each text, from a model's output and the mask [texts, T] of the real tokens
Readout = Callable[[Any, Tensor], Tensor]


def _logits(output: Any, mask: Tensor) -> Tensor:
    return output.logits


def _mean_state(output: Any, mask: Tensor) -> Tensor:
    total = (output.last_hidden_state * mask[..., None]).sum(1)  # [texts, width]
    return total / mask.sum(1)[:, None]


class _TextModel:
    """A frozen model in fp32, with its tokenizer. A subclass names the `auto_class` that loads it."""

    auto_class: Any

    def __init__(self, name: str, device: str | None = None, trust_remote_code: bool = False) -> None:
        self.name = name
        source = portable_name(name)
        model = pretrained_weights(self.auto_class, source, trust_remote_code, torch.float32, pick_device(device))
        self.model = model.eval()
        self.tokenizer = Tokens.load(source, trust_remote_code).tokenizer
        self.tokenizer.truncation_side = "left"  # A long text loses its start, since its end is what was generated.
        self.tokenizer.padding_side = "right"
        positions = context_limit(self.model.config) or _ROBERTAS_POSITIONS
        self.limit = min(positions - _RESERVED_POSITIONS, self.tokenizer.model_max_length)

    def _encoded(self, texts: list[str]) -> list[Ids]:
        """Each text's ids. An empty one gets a token, since a model cannot read none."""
        encoded = self.tokenizer(texts, truncation=True, max_length=self.limit, split_special_tokens=True)
        stand_in = self.tokenizer.eos_token_id or 0
        return [ids if ids else [stand_in] for ids in encoded["input_ids"]]

    def _read_batch(self, rows: list[Ids], padding: int | None, readout: Readout) -> Tensor:
        lengths = [len(ids) for ids in rows]
        longest = max(lengths)
        padded = torch.tensor([ids + [padding] * (longest - len(ids)) for ids in rows])  # [texts, longest]
        mask = torch.arange(longest) < torch.tensor(lengths)[:, None]
        mask = mask.to(self.model.device)
        with torch.no_grad():
            output = self.model(input_ids=padded.to(self.model.device), attention_mask=mask.long())
            return readout(output, mask)

    def _read(self, rows: list[Ids], readout: Readout) -> Tensor:
        """The readout of each text, on the CPU. Texts of like length go together."""
        padding = getattr(self.model.config, "pad_token_id", None)
        batch_size = 1 if padding is None else _TEXTS_AT_ONCE
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        values = []
        for start in range(0, len(rows), batch_size):
            batch = [rows[index] for index in order[start : start + batch_size]]
            values.append(self._read_batch(batch, padding, readout))
        inverse_order = torch.tensor(order).argsort()
        return torch.cat(values).cpu()[inverse_order]


class Classifier(_TextModel):
    """A sequence classifier, or with one label a reward model."""

    auto_class = AutoModelForSequenceClassification

    @property
    def labels(self) -> list[str]:
        return [self.model.config.id2label[index] for index in range(self.model.config.num_labels)]

    def index(self, label: str | None) -> int:
        """The column of a label among the logits, in any case. A model with one output needs no label."""
        names = [name.casefold() for name in self.labels]
        if len(names) == 1 and not label:
            return 0
        wanted = (label or "").casefold()
        if wanted not in names:
            raise UserError(f"name one of the labels of {self.name}, as in NAME:LABEL: {', '.join(self.labels)}.")
        return names.index(wanted)

    def logits(self, texts: list[str]) -> Tensor:
        """The logits of each text, [texts, labels]."""
        return self._read(self._encoded(texts), _logits)

    def reply_logits(self, turns: Turns, replies: list[str]) -> Tensor:
        """The logits of each reply to a conversation, [replies, labels].

        A classifier reads the reply alone. A reward model reads the conversation, in its own template if any.
        """
        if len(self.labels) > 1:
            return self.logits(replies)
        chats = [[*turns, {"role": "assistant", "content": reply}] for reply in replies]
        if not self.tokenizer.chat_template:
            texts = []
            for chat in chats:
                texts.append("\n".join(turn["content"] for turn in chat))
            return self.logits(texts)

        tokens = Tokens(self.tokenizer)
        rows = []
        for chat in chats:
            ids = Template(tokens).ids(chat, awaits_reply=False)
            rows.append(tokens.last(ids, self.limit - 1))
        return self._read(rows, _logits)


class Embedder(_TextModel):
    """A sentence encoder."""

    auto_class = AutoModel

    def pooled(self, texts: list[str]) -> Tensor:
        """The mean of each text's last hidden states over its real tokens, [texts, width]."""
        return self._read(self._encoded(texts), _mean_state)
