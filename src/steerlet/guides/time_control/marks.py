"""How a decoder spells an outline: a tag opens each section, and a boundary ends each sentence."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from steerlet.data.outline import Outline
from steerlet.tokenization.tokens import Ids, Tokens

# Exports hold these spellings in their tokenizers.
_BOUNDARY = "<|sentence|>"
_BLANK = "<|blank|>"
_ANSWER = "<|answer|>"


def _tag(number: int) -> str:
    return f"<|section {number}|>"


def _mean_embedding(table: Tensor, ids: Ids) -> Tensor:
    """The mean row of a text's tokens. The first row stands in where the tokenizer gives it none."""
    return table[ids if ids else [0]].mean(0)


@dataclass(frozen=True)
class Marks:
    """The special tokens of a decoder, and the spelling of outlines with them.

    `sections` are the names that have a tag. The empty name, if it is among them, stands for all others.
    """

    tokens: Tokens
    sections: list[str]

    @classmethod
    def added_to(cls, model: Any, tokenizer: Any, sections: list[str]) -> "Marks":
        """Give an LM the marks. Each starts as its own name, moved toward a line break, to be quick to learn."""
        if tokenizer.bos_token is None and tokenizer.eos_token is None:  # BERT's has other names for them.
            tokenizer.bos_token = tokenizer.cls_token
            tokenizer.eos_token = tokenizer.sep_token
        names = {_BOUNDARY: ".", _BLANK: "_", _ANSWER: ":"}
        for number, name in enumerate(sections):
            names[_tag(number)] = name

        old_tokens = Tokens(tokenizer)
        old_vocabulary = tokenizer.get_vocab()
        (line_break_ids,) = old_tokens.encode(["\n"])
        name_ids = {}
        for mark, name in names.items():
            if mark not in old_vocabulary:
                (name_ids[mark],) = old_tokens.encode([f" {name}"])
        tokenizer.add_tokens(list(name_ids), special_tokens=True)
        if len(tokenizer) > len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)

        with torch.no_grad():
            for table in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
                for mark, ids in name_ids.items():
                    line_break = _mean_embedding(table, line_break_ids)
                    named = _mean_embedding(table, ids)
                    # The boundary goes half way from "." to a line break. The others move by half of what sets a line
                    # break apart from the mean token, and so keep all of their name.
                    origin = named if mark == _BOUNDARY else table[: len(old_vocabulary)].mean(0)
                    table[tokenizer.convert_tokens_to_ids(mark)] = named + (line_break - origin) / 2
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
        """What the LM reads before a document."""
        return self.tokens.context([])

    @property
    def edges(self) -> Ids:
        """The tokens after which a sentence starts."""
        return [*self.start, self.boundary, self._id(_ANSWER)]

    def _section_number(self, name: str | None) -> int:
        """The place of a section's tag, from 1, or 0 if it has none."""
        if name is None:
            return 0
        for tagged_name in (name, ""):
            if tagged_name in self.sections:
                return 1 + self.sections.index(tagged_name)
        return 0

    def spelled(self, outline: Outline) -> list[Ids]:
        """Each sentence's tokens, with its tag and its boundary."""
        sentences = []
        for index, ids in enumerate(self.tokens.encode([f" {sentence}" for sentence in outline.sentences])):
            number = self._section_number(outline.openings.get(index))
            tag = [self.tags[number - 1]] if number else []
            sentences.append([*tag, *ids, self.boundary])
        return sentences

    def numbers(self, outline: Outline) -> list[int]:
        """Each sentence's section: the place of the last tag so far, from 1, or else 0."""
        numbers = []
        current = 0
        for index in range(len(outline)):
            opened = self._section_number(outline.openings.get(index))
            if opened:
                current = opened
            numbers.append(current)
        return numbers

    def question(self, before: list[Ids], after: list[Ids]) -> Ids:
        """The text with a blank, in the form of ILM (Donahue et al., 2020). The missing sentence is to follow."""
        return [*chain.from_iterable(before), self._id(_BLANK), *chain.from_iterable(after), self._id(_ANSWER)]

    def outline(self, ids: Ids) -> Outline:
        """The inverse of `spelled`. A tag ends a sentence too, and sentences with no text are dropped."""
        name_of_tag = dict(zip(self.tags, self.sections, strict=True))
        outline = Outline()
        start = 0
        for end, token in enumerate([*ids, self.boundary]):
            if token != self.boundary and token not in name_of_tag:
                continue
            words = self.tokens.decode(ids[start:end]).split()
            if words:
                outline.sentences.append(" ".join(words))
            if token in name_of_tag:
                outline.openings[len(outline)] = name_of_tag[token]
            start = end + 1
        outline.openings.pop(len(outline), None)  # A section that no sentence followed
        return outline
