"""From the user's text or conversation to the tokens that the LM continues."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from steerlet.data.messages import Conversation, checked_conversation, is_text
from steerlet.errors import UserError
from steerlet.lm.chat import templated
from steerlet.lm.tokens import Ids, Tokens

#: One text or many, or one conversation or many.
Prompts = str | Iterable[Any]


@dataclass(frozen=True)
class Terms:
    """How one prompt is written, whichever others share its batch.

    Attributes:
        seed, row: They key its draws.
        stop: Strings that end a text.
        hear: It is told each sample's index and its text so far, after every token.
        is_dropped: Whether no one waits for it any more.
    """

    seed: int
    row: int
    new_tokens: int
    stop: tuple[str, ...] = ()
    hear: Callable[[int, str], None] | None = None
    is_dropped: Callable[[], bool] | None = None


class Asked(list[int]):
    """A chat's prompt as scorers get it: the tokens of the user's last turn. `turns` is the whole conversation."""

    def __init__(self, ids: Ids, turns: Conversation) -> None:
        super().__init__(ids)
        self.turns = turns


def turns_of(tokens: Tokens, prompt: Ids) -> Conversation:
    """Of a prompt that a scorer was given. A plain one is a user's turn."""
    return prompt.turns if isinstance(prompt, Asked) else conversation(tokens.decode(prompt))


@dataclass(frozen=True)
class Prompt:
    """The LM continues `ids`, which have no BOS. They hold a chat template where there is an `as_asked`."""

    text: str
    ids: Ids
    as_asked: Asked | None = field(default=None, kw_only=True)
    terms: Terms | None = field(default=None, kw_only=True)

    @property
    def is_chat(self) -> bool:
        return self.as_asked is not None

    @property
    def for_scorers(self) -> Ids:
        return self.ids if self.as_asked is None else self.as_asked


def checked(prompts: Prompts) -> list[Any]:
    """Texts and conversations. A list of messages is one conversation."""
    given: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    given = [given] if given and isinstance(given[0], Mapping) else given
    for number, one in enumerate(given, 1):
        if isinstance(one, list | tuple):
            given[number - 1] = checked_conversation(one, f"prompt {number}")
        elif not is_text(one):
            raise UserError(f"prompt {number} is not valid text. Give a string that UTF-8 can hold, or messages.")
    return given


def request_in(prompt: str | Conversation) -> str:
    """A text, or a conversation's last turn."""
    return prompt if isinstance(prompt, str) else prompt[-1]["content"]


def conversation(prompt: str | Conversation, system: str | None = None) -> Conversation:
    """A text is a user's turn. `system` comes first, before any system message that the conversation has."""
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if system:
        own = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
        turns.insert(0, {"role": "system", "content": "\n\n".join([system, *own])})
    return turns


def in_chat(tokens: Tokens, turns: Conversation, separator: str = "") -> Prompt:
    asked = Asked(tokens.encode([request_in(turns) + separator])[0], turns)
    return Prompt(request_in(turns), templated(tokens, turns), as_asked=asked)
