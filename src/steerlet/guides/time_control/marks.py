"""How a decoder spells an outline: a tag opens each section, and a boundary ends each sentence."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch

from steerlet.data.outline import Outline
from steerlet.tokenization.tokens import Ids, Tokens

# Exports hold these spellings in their tokenizers.
_BOUNDARY, _BLANK, _ANSWER = "<|sentence|>", "<|blank|>", "<|answer|>"


def _tag(number: int) -> str:
    return f"<|section {number}|>"


@dataclass(frozen=True)
class Marks:
    """`sections` are the names that have a tag. The empty name, if it is among them, stands for all others."""

    tokens: Tokens
    sections: list[str]

    @classmethod
    def added_to(cls, model: Any, tokenizer: Any, sections: list[str]) -> "Marks":
        """Give an LM the marks. Each starts as its own name, moved toward a line break, to be quick to learn."""
        if tokenizer.bos_token is None and tokenizer.eos_token is None:  # BERT's has other names for them.
            tokenizer.bos_token, tokenizer.eos_token = tokenizer.cls_token, tokenizer.sep_token
        old = Tokens(tokenizer)
        names = {_BOUNDARY: ".", _BLANK: "_", _ANSWER: ":", **{_tag(i): name for i, name in enumerate(sections)}}
        known = tokenizer.get_vocab()
        likes = {mark: old.encode(["\n", f" {name}"]) for mark, name in names.items() if mark not in known}
        tokenizer.add_tokens(list(likes), special_tokens=True)
        if len(tokenizer) > len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        with torch.no_grad():
            for table in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
                for mark, parts in likes.items():
                    line_break, name = (table[ids or [0]].mean(0) for ids in parts)
                    other = name if mark == _BOUNDARY else table[: len(known)].mean(0)
                    table[tokenizer.convert_tokens_to_ids(mark)] = name + (line_break - other) / 2
        return cls(Tokens(tokenizer), sections)

    def _id(self, mark: str) -> int:
        return self.tokens.tokenizer.convert_tokens_to_ids(mark)

    @cached_property
    def boundary(self) -> int:
        return self._id(_BOUNDARY)

    @cached_property
    def tags(self) -> Ids:
        return [self._id(_tag(number)) for number in range(len(self.sections))]

    @property
    def start(self) -> Ids:
        return self.tokens.context([])

    @property
    def edges(self) -> Ids:
        """The tokens after which a sentence starts."""
        return [*self.start, self.boundary, self._id(_ANSWER)]

    def spelled(self, outline: Outline) -> list[Ids]:
        """Each sentence's tokens, with its tag and its boundary."""
        tags = dict(zip(self.sections, self.tags, strict=True))
        spelled = []
        for index, ids in enumerate(self.tokens.encode([f" {sentence}" for sentence in outline.sentences])):
            tag = tags.get(outline.openings[index], tags.get("")) if index in outline.openings else None
            spelled.append([*([] if tag is None else [tag]), *ids, self.boundary])
        return spelled

    def numbers(self, outline: Outline) -> list[int]:
        """Each sentence's section: the place of the last tag so far, from 1, or else 0."""
        places = {name: number for number, name in enumerate(self.sections, 1)}
        opened = {index: places.get(name, places.get("")) for index, name in outline.openings.items()}
        return list(accumulate(range(len(outline)), lambda last, index: opened.get(index) or last, initial=0))[1:]

    def question(self, before: list[Ids], after: list[Ids]) -> Ids:
        """The ILM form: the text with a blank. The missing sentence is to follow."""
        sentences = [*before, [self._id(_BLANK)], *after, [self._id(_ANSWER)]]
        return [token for ids in sentences for token in ids]

    def outline(self, ids: Ids) -> Outline:
        """The inverse of `spelled`. A tag ends a sentence too, and sentences with no text are dropped."""
        names = dict(zip(self.tags, self.sections, strict=True))
        outline, start = Outline(), 0
        for end, token in enumerate([*ids, self.boundary]):
            if token == self.boundary or token in names:
                if words := self.tokens.decode(ids[start:end]).split():
                    outline.sentences.append(" ".join(words))
                if token in names:
                    outline.openings[len(outline)] = names[token]
                start = end + 1
        outline.openings.pop(len(outline), None)
        return outline
