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
        chat: The whole conversation, but for a message of the assistant's that is to be continued.
        is_thinking: Whether the prompt has opened the thoughts, so that a reply starts within them.
    """

    def __init__(self, ids: Ids, chat: Chat, is_thinking: bool = False) -> None:
        super().__init__(ids)
        self.chat = chat
        self.is_thinking = is_thinking

    def answer_in(self, tokens: Tokens, reply: Ids) -> Ids | None:
        """A reply's tokens after its thoughts. It is None until an answer has begun."""
        marks = tokens.thought_marks
        if not marks:
            return reply
        text = tokens.decode(reply)
        answer = marks.answer_in(text, self.is_thinking)
        if answer == text:
            return reply
        if not answer:
            return None
        characters_of_thoughts = len(text) - len(answer)

        def reaches_the_answer(index: int) -> bool:
            return len(tokens.decode(reply[: index + 1])) > characters_of_thoughts

        first = bisect_left(range(len(reply)), True, key=reaches_the_answer)
        return reply[first:]


def chat_of(tokens: Tokens, prompt: Ids) -> Chat:
    """The conversation behind a prompt that a scorer was given. A plain prompt is a user's turn."""
    if isinstance(prompt, Asked):
        return prompt.chat
    return conversation(tokens.decode(prompt))


@dataclass(frozen=True)
class Prompt:
    """A prompt that has been encoded.

    Attributes:
        text: The plain text, or the user's last turn.
        ids: The plain text's, or all that the chat template gave.
        as_asked: What scorers get, if it is a chat.
    """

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
        if self.is_chat and self.ids:
            return self.ids
        return tokens.context(self.ids)


class ExactPrompt(Prompt):
    """A prompt that was given as token ids, to which nothing is added."""

    def context(self, tokens: Tokens) -> Ids:
        return self.ids


def checked(prompts: Prompts) -> list[Any]:
    """The user's prompts, as a list of texts and `Chat`s. A list of messages is one conversation."""
    listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    if listed and isinstance(listed[0], Mapping):
        listed = [listed]
    texts_and_chats = []
    for number, prompt in enumerate(listed, 1):
        if isinstance(prompt, list | tuple):
            texts_and_chats.append(Chat(checked_conversation(prompt, f"prompt {number}", may_continue=True)))
        elif is_text(prompt) or isinstance(prompt, Chat):
            texts_and_chats.append(prompt)
        else:
            raise UserError(f"prompt {number} is not valid text. Give a string that UTF-8 can hold, or messages.")
    return texts_and_chats


def conversation(prompt: str | Chat, system: str | None = None, variables: Mapping[str, Any] | None = None) -> Chat:
    """A prompt as a `Chat`. A text is a user's turn.

    `system` comes before the conversation's own system prompt, and the conversation's own variables win.
    """
    chat = Chat([{"role": "user", "content": prompt}]) if isinstance(prompt, str) else prompt
    turns = list(chat.turns)
    if system:
        message: dict[str, Any] = {"role": "system"}
        if turns[0]["role"] == "system":
            message = dict(turns.pop(0))
        contents = filter(None, [system, message.get("content")])
        message["content"] = "\n\n".join(contents)
        turns.insert(0, message)
    all_variables = dict(variables or {})
    all_variables.update(chat.variables)
    return Chat(turns, all_variables)


def check_length(tokens: Tokens, text: str, what: str) -> None:
    """Refuse a text that is sure not to fit, before it is encoded, which takes long for a huge one."""
    if tokens.is_past_limit(text):
        raise UserError(
            f"{what} has {len(text):,} characters, but the LM's context holds {tokens.limit:,} tokens. Shorten it."
        )


def in_plain(tokens: Tokens, text: str, separator: str = "", what: str = "a prompt") -> Prompt:
    """A text as a prompt, with no template.

    A special token that it spells out is that token, as in `transformers`, so it may be templated already.
    """
    check_length(tokens, text, what)
    return Prompt(text, tokens.encode([text + separator], reads_special=True)[0])


def in_chat(tokens: Tokens, chat: Chat, separator: str = "", what: str = "a prompt", thinks: bool = True) -> Prompt:
    """A conversation as a prompt, in the LM's template. Unless it `thinks`, a reasoning model must answer at once.

    A last message of the assistant's is continued, within any thoughts that it leaves open.
    """
    template = Template(tokens, chat.variables)
    marks = tokens.thought_marks
    if chat.turns and chat.turns[-1]["role"] == "assistant":
        text = template.text_to_continue(chat.turns)
        is_thinking = marks is not None and marks.answer_in(chat.turns[-1]["content"]) is None
        chat = Chat(chat.turns[:-1], chat.variables)
    else:
        text = template.text(chat.turns) if thinks else template.text_before_answer(chat.turns)
        is_thinking = marks is not None and marks.are_open_after(text)
    check_length(tokens, text, what)
    asked = Asked(tokens.encode([chat.request + separator])[0], chat, is_thinking)
    return Prompt(chat.request, template.encode(text), as_asked=asked)


def of_prefix(prefix: Ids, is_templated: bool) -> Prompt:
    """The prompt of an energy's window, whose prefix is in the chat template if it learned from chats."""
    asked = Asked(prefix, Chat([])) if is_templated else None
    return Prompt("", prefix, as_asked=asked)


def neutral_context(tokens: Tokens, is_chat: bool, variables: Mapping[str, Any] | None = None) -> Ids:
    """What comes before a text that has no prompt of its own."""
    if not is_chat:
        return tokens.context([])
    turns = conversation("Write a few words.").turns
    return Template(tokens, variables or {}).before_answer(turns)
