"""From the user's text or conversation to the tokens that the LM continues."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from steerlet.data.messages import Chat, checked_conversation, is_text
from steerlet.errors import UserError
from steerlet.tokenization.chat import Template
from steerlet.tokenization.tokens import Ids, Tokens

#: One text or many, or one conversation or many.
Prompts = str | Iterable[Any]


@dataclass(frozen=True)
class SamplingParams:
    """One prompt's own seed, length and stop strings, whichever others share its batch.

    Attributes:
        seed, row: They key its draws.
        stop: Strings that end a text.
        on_text: It is told each sample's index and its text so far, after every token.
        is_dropped: Whether no one waits for it any more.
        keeps_stop_token: Whether a sample's `token_ids` hold the EOS that ended it.
    """

    seed: int
    row: int
    new_tokens: int
    stop: tuple[str, ...] = ()
    on_text: Callable[[int, str], None] | None = None
    is_dropped: Callable[[], bool] | None = None
    keeps_stop_token: bool = False


class Asked(list[int]):
    """A chat's prompt as scorers get it: the tokens of the user's last turn.

    Attributes:
        chat: The whole conversation.
        is_thinking: Whether the template has opened the thoughts, so that a reply starts within them.
    """

    def __init__(self, ids: Ids, chat: Chat, is_thinking: bool = False) -> None:
        super().__init__(ids)
        self.chat, self.is_thinking = chat, is_thinking

    def answer_in(self, tokens: Tokens, reply: Ids) -> Ids | None:
        """A reply's tokens after its thoughts. It is None until an answer has begun."""
        if not (marks := tokens.thought_marks):
            return reply
        text = tokens.decode(reply)
        if (answer := marks.answer_in(text, self.is_thinking)) == text:
            return reply
        if not answer:
            return None
        ends, thoughts = range(1, len(reply) + 1), len(text) - len(answer)
        return reply[bisect_left(ends, True, key=lambda end: len(tokens.decode(reply[:end])) > thoughts) :]


def chat_of(tokens: Tokens, prompt: Ids) -> Chat:
    """Of a prompt that a scorer was given. A plain one is a user's turn."""
    return prompt.chat if isinstance(prompt, Asked) else conversation(tokens.decode(prompt))


@dataclass(frozen=True)
class Prompt:
    """`ids` are a plain text's, or with `as_asked` all that the chat template gave."""

    text: str
    ids: Ids
    as_asked: Asked | None = field(default=None, kw_only=True)
    params: SamplingParams | None = field(default=None, kw_only=True)

    @property
    def is_chat(self) -> bool:
        return self.as_asked is not None

    @property
    def for_scorers(self) -> Ids:
        return self.ids if self.as_asked is None else self.as_asked

    def context(self, tokens: Tokens) -> Ids:
        """What the LM is given."""
        return self.ids if self.is_chat and self.ids else tokens.context(self.ids)


class ExactPrompt(Prompt):
    """One that was given as token ids, to which nothing is added."""

    def context(self, tokens: Tokens) -> Ids:
        return self.ids


def checked(prompts: Prompts) -> list[Any]:
    """Texts and `Chat`s. A list of messages is one conversation."""
    given: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    given = [given] if given and isinstance(given[0], Mapping) else given
    for number, one in enumerate(given, 1):
        if isinstance(one, list | tuple):
            given[number - 1] = Chat(checked_conversation(one, f"prompt {number}"))
        elif not (is_text(one) or isinstance(one, Chat)):
            raise UserError(f"prompt {number} is not valid text. Give a string that UTF-8 can hold, or messages.")
    return given


def conversation(prompt: str | Chat, system: str | None = None, variables: Mapping[str, Any] | None = None) -> Chat:
    """A text is a user's turn. `system` comes before the conversation's own, and its own variables win."""
    chat = Chat([{"role": "user", "content": prompt}]) if isinstance(prompt, str) else prompt
    turns = list(chat.turns)
    if system:
        own = turns.pop(0) if turns[0]["role"] == "system" else {}
        turns.insert(0, {**own, "role": "system", "content": "\n\n".join(filter(None, [system, own.get("content")]))})
    return Chat(turns, {**(variables or {}), **chat.variables})


def check_length(tokens: Tokens, text: str, what: str) -> None:
    """Before it is encoded, which takes long for a huge text."""
    if tokens.is_past_limit(text):
        raise UserError(
            f"{what} has {len(text):,} characters, but the LM's context holds {tokens.limit:,} tokens. Shorten it."
        )


def in_plain(tokens: Tokens, text: str, separator: str = "", what: str = "a prompt") -> Prompt:
    """A special token that it spells out is that token, as in `transformers`, so it may be templated already."""
    check_length(tokens, text, what)
    return Prompt(text, tokens.encode([text + separator], reads_special=True)[0])


def in_chat(tokens: Tokens, chat: Chat, separator: str = "", what: str = "a prompt", thinks: bool = True) -> Prompt:
    """Unless it `thinks`, a reasoning model is made to answer at once."""
    template, marks = Template(tokens, chat.variables), tokens.thought_marks
    check_length(tokens, text := (template.text if thinks else template.text_before_answer)(chat.turns), what)
    asked = Asked(tokens.encode([chat.request + separator])[0], chat, bool(marks and marks.are_open_after(text)))
    return Prompt(chat.request, template.encode(text), as_asked=asked)


def of_prefix(prefix: Ids, is_templated: bool) -> Prompt:
    """From an energy's window, whose prefix is in the chat template if it learned from chats."""
    return Prompt("", prefix, as_asked=Asked(prefix, Chat([])) if is_templated else None)


def neutral_context(tokens: Tokens, is_chat: bool, variables: Any = None) -> Ids:
    """What comes before a text that has no prompt of its own."""
    turns = conversation("Write a few words.").turns
    return Template(tokens, variables or {}).before_answer(turns) if is_chat else tokens.context([])
