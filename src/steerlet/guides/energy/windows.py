"""How a document becomes prefixes and their real continuations, in an energy's training and in its evaluation."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from steerlet.data.documents import Document, SkipCounter
from steerlet.tokenization.chat import Template
from steerlet.tokenization.tokens import Ids, Tokens

SEPARATOR = "\n"  # It ends a prompt that is in no chat template.


class RealWindow(NamedTuple):
    """A prefix and its real continuation, from token `start` of their document on."""

    start: int
    prefix: Ids
    continuation: Ids


class LaterWindow(NamedTuple):
    """The window that begins at token `start` of a long continuation. What comes before it serves as its prefix."""

    prompt: Ids
    continuation: Ids
    start: int


def is_conditional(document: Document) -> bool:
    """Whether a document is a prompt with its response, and not a running text."""
    return bool(document.parts and "prompt" in document.parts)


def _ending(tokens: Tokens) -> Ids:
    return [] if tokens.eos is None else [tokens.eos]


def prompt_and_response(
    tokens: Tokens, document: Document, uses_template: bool = False, variables: dict[str, Any] | None = None
) -> tuple[Ids, Ids]:
    """A conditional document's ids. The prompt is in the chat template or ends a line, and EOS ends the response."""
    assert document.parts
    if uses_template:
        all_variables = dict(variables or {})
        all_variables.update(document.variables)
        template = Template(tokens, all_variables)
        prompt = template.before_answer(document.turns[:-1])
        response = template.answer(document.turns)
    else:
        prompt = tokens.encode([document.parts["prompt"] + SEPARATOR])[0]
        response = tokens.continuations([document.parts["response"]])[0]
    return prompt, response + _ending(tokens)


@dataclass(frozen=True)
class Windows:
    """Cuts documents into windows.

    Windows tile each document. Whether one is kept depends on its prefix alone, so real continuations meet the
    document's end, and its EOS, as often as they truly do. Were they never to, an energy would learn that EOS is fake.
    """

    tokens: Tokens
    prefix_tokens: int
    continuation_tokens: int
    uses_template: bool = False
    variables: dict[str, Any] | None = None

    def of(self, documents: list[Document], tally: SkipCounter) -> list[list[RealWindow]]:
        """Each document's windows. `tally` counts what is cut or left out."""
        tally.update("rejected replies left out" for document in documents if document.is_pair)
        texts = ["" if is_conditional(document) else document.text for document in documents]
        windows = []
        for document, ids in zip(documents, self.tokens.encode(texts), strict=True):
            if is_conditional(document):
                windows.append(self._of_response(document, tally))
            else:
                windows.append(self._tiles(ids, tally))
        return windows

    def _of_response(self, document: Document, tally: SkipCounter) -> list[RealWindow]:
        """The one window of a prompt and its response, or none. A long response is cut, as the LM's samples are."""
        if not document.turns[-1].get("weight", 1):
            tally["replies of weight 0 skipped"] += 1
            return []
        prompt, response = prompt_and_response(self.tokens, document, self.uses_template, self.variables)
        prefix = self.tokens.last(prompt, self.prefix_tokens)
        if len(prefix) < len(prompt):
            tally[f"prompts cut to their last {self.prefix_tokens} tokens"] += 1
        if len(response) > self.continuation_tokens:
            tally[f"responses cut to {self.continuation_tokens} tokens"] += 1
        if not response:
            tally["empty responses skipped"] += 1
            return []
        return [RealWindow(0, prefix, response[: self.continuation_tokens])]

    def _tiles(self, ids: Ids, tally: SkipCounter) -> list[RealWindow]:
        """The windows of a running text."""
        size = self.prefix_tokens + self.continuation_tokens
        ending = _ending(self.tokens)
        ids = ids + ending
        # A continuation may be short only if EOS ends it, as the LM's samples are.
        shortest = self.prefix_tokens + 1 if ending else size
        if len(ids) < shortest:
            tally[f"documents too short for a window (under {shortest - len(ending)} tokens) skipped"] += 1
            return []
        windows = []
        for start in range(0, len(ids), size):
            tile = ids[start : start + size]
            if len(tile) < shortest:
                tally["tokens left over after documents' last windows"] += len(tile) - len(ending)
            else:
                windows.append(RealWindow(start, tile[: self.prefix_tokens], tile[self.prefix_tokens :]))
        return windows
