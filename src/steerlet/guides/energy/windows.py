"""How a document becomes prefixes and their real continuations, in an energy's training and in its evaluation."""

from dataclasses import dataclass
from typing import Any

from steerlet.data.documents import Document, SkipCounter
from steerlet.tokenization.chat import Template
from steerlet.tokenization.tokens import Ids, Tokens

SEPARATOR = "\n"


def is_conditional(document: Document) -> bool:
    return "prompt" in (document.parts or {})


def prompt_and_response(
    tokens: Tokens, document: Document, uses_template: bool = False, variables: dict[str, Any] | None = None
) -> tuple[Ids, Ids] | None:
    """A prompt is in the chat template or ends with a line break, and a response ends with EOS."""
    if not (document.parts and is_conditional(document)):
        return None
    if uses_template:
        template = Template(tokens, {**(variables or {}), **document.variables})
        prompt, response = template.before_answer(document.turns[:-1]), template.answer(document.turns)
    else:
        prompt = tokens.encode([document.parts["prompt"] + SEPARATOR])[0]
        response = tokens.continuations([document.parts["response"]])[0]
    return prompt, response + ([] if tokens.eos is None else [tokens.eos])


@dataclass(frozen=True)
class Windows:
    """Windows tile each document. Whether one is kept depends on its prefix alone, so real continuations meet the
    document's end, and its EOS, as often as they truly do. Were they never to, an energy would learn that EOS is fake.
    """

    tokens: Tokens
    prefix_tokens: int
    continuation_tokens: int
    uses_template: bool = False
    variables: dict[str, Any] | None = None

    def of(self, documents: list[Document], tally: SkipCounter) -> list[list[tuple[int, Ids, Ids]]]:
        """Each document's windows, as (start, prefix, continuation)."""
        tally.update("rejected replies left out" for document in documents if document.is_pair)
        encoded = self.tokens.encode(["" if is_conditional(document) else document.text for document in documents])
        return [
            self._pair(document, tally) if is_conditional(document) else self._tiles(ids, tally)
            for document, ids in zip(documents, encoded, strict=True)
        ]

    def _pair(self, document: Document, tally: SkipCounter) -> list[tuple[int, Ids, Ids]]:
        """A long response is cut, as the LM's samples are."""
        if not document.turns[-1].get("weight", 1):
            tally["replies of weight 0 skipped"] += 1
            return []
        prompt, response = prompt_and_response(self.tokens, document, self.uses_template, self.variables) or ([], [])
        prefix = self.tokens.last(prompt, self.prefix_tokens)
        tally[f"prompts cut to their last {self.prefix_tokens} tokens"] += len(prefix) < len(prompt)
        tally[f"responses cut to {self.continuation_tokens} tokens"] += len(response) > self.continuation_tokens
        tally["empty responses skipped"] += not response
        return [(0, prefix, response[: self.continuation_tokens])] if response else []

    def _tiles(self, ids: Ids, tally: SkipCounter) -> list[tuple[int, Ids, Ids]]:
        size = self.prefix_tokens + self.continuation_tokens
        ending = [] if self.tokens.eos is None else [self.tokens.eos]
        shortest, ids, found = self.prefix_tokens + 1 if ending else size, ids + ending, []
        if len(ids) < shortest:
            tally[f"documents too short for a window (under {shortest - len(ending)} tokens) skipped"] += 1
            return []
        for start in range(0, len(ids), size):
            window = ids[start : start + size]
            if len(window) < shortest:
                tally["tokens left over after documents' last windows"] += len(window) - len(ending)
            else:
                found.append((start, window[: self.prefix_tokens], window[self.prefix_tokens :]))
        return found
