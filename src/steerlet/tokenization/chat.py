"""An LM's chat template. Its special tokens are tokens, and any that a message spells out are text."""

import inspect
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from jinja2 import TemplateError

from steerlet.errors import UserError, first_line
from steerlet.tokenization.tokens import Ids, Tokens

Turns = list[dict[str, Any]]

# Between a special token's characters, it hides that token until the text is encoded.
_WEDGE = secrets.token_hex(16)
# A reply that no template holds or alters, which shows where in its text a reply goes
_STAND_IN_REPLY = {"role": "assistant", "content": f"\ue000{secrets.token_hex(16)}"}


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the start that two sequences have in common."""
    for place, (in_first, in_second) in enumerate(zip(first, second, strict=False)):
        if in_first != in_second:
            return place
    return min(len(first), len(second))


def _wedged(value: Any, tokens: Tokens, allowed: str = "") -> Any:
    """`value`, with the special tokens in all of its strings hidden, but for those that `allowed` spells."""

    def hidden(match: re.Match[str]) -> str:
        token = match[0]
        return token if token in allowed else _WEDGE.join(token)

    if isinstance(value, str):
        return tokens.special_pattern.sub(hidden, value)
    if isinstance(value, Mapping):
        return {_wedged(name, tokens): _wedged(item, tokens, allowed) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_wedged(item, tokens, allowed) for item in value]
    return value


def _unwedged(text: str) -> str:
    return text.replace(_WEDGE, "")


class _AroundReply(NamedTuple):
    """A finished conversation's text: what precedes its last message, that message, and the token that ends it."""

    before: str
    reply: str
    end: str


@dataclass(frozen=True)
class Template:
    """An LM's template, with the variables that `apply_chat_template` takes as keywords, such as `tools`.

    The texts that it gives are for its `encode`, which takes the wedges out.
    """

    tokens: Tokens
    variables: Mapping[str, Any] = field(default_factory=dict)

    def text(self, turns: Turns, awaits_reply: bool = True) -> str:
        """What the LM is given for its reply, or else the finished conversation."""
        return self._rendered(turns, add_generation_prompt=awaits_reply)

    def text_to_continue(self, turns: Turns) -> str:
        """The conversation with its last message left open, so that the LM writes the rest of it."""
        return self._rendered(turns, continue_final_message=True)

    def _rendered(self, turns: Turns, **ending: bool) -> str:
        self._check()
        thought_marks = "".join(self.tokens.thought_marks or ())
        messages = []
        for turn in turns:
            allowed = thought_marks if turn["role"] == "assistant" else ""
            messages.append(_wedged(turn, self.tokens, allowed))
        variables = _wedged(self.variables, self.tokens)
        try:
            return self.tokens.tokenizer.apply_chat_template(messages, tokenize=False, **ending, **variables)
        except (TemplateError, TypeError, ValueError) as error:  # A template is a program, and meets any values.
            raise UserError(f"this LM's chat template refuses the conversation: {first_line(error)}") from error

    def _check(self) -> None:
        """Refuse an LM with no template, and a variable that `transformers` would take for something else."""
        tokenizer = self.tokens.tokenizer
        if not tokenizer.chat_template:
            raise UserError(
                "this LM has no chat template, so it takes no --chat, --system or messages. Give a plain prompt, or "
                "an instruction-tuned --lm."
            )
        keywords = inspect.signature(tokenizer.apply_chat_template).parameters
        reserved = {*keywords, *tokenizer.SPECIAL_TOKENS_ATTRIBUTES, "messages"} - {"tools", "documents"}
        clashing = reserved & self.variables.keys()
        if clashing:
            raise UserError(f"chat_template_kwargs are the template's own variables, and {min(clashing)!r} is none.")

    def encode(self, text: str, continues: bool = False) -> Ids:
        """The ids of a text that this template gave. One that `continues` another gets no space before it."""
        tokens = self.tokens
        encode = tokens.continuations if continues else tokens.encode
        if _WEDGE not in text:
            return encode([text], reads_special=True)[0]
        # The pattern has a group, so after the first piece, special tokens and the texts between them alternate.
        first, *rest = tokens.special_pattern.split(text)
        ids = encode([_unwedged(first)])[0]
        between = tokens.continuations([_unwedged(piece) for piece in rest[1::2]])
        for special, following in zip(rest[::2], between, strict=True):
            ids += [tokens.special[special], *following]
        return tokens.checked(ids)

    def ids(self, turns: Turns, awaits_reply: bool = True) -> Ids:
        """`text`, encoded."""
        return self.encode(self.text(turns, awaits_reply))

    def _not_thinking(self) -> "Template":
        if not self.tokens.thought_marks:
            return self
        return replace(self, variables={**self.variables, "enable_thinking": False})

    def _answer_opening(self, turns: Turns) -> str:
        """What the template writes between its prompt and a reply's text, such as the mark of the final channel."""
        prompt = self.text(turns)
        whole = self.text([*turns, _STAND_IN_REPLY], awaits_reply=False)
        before_reply, reply, _ = whole.partition(_STAND_IN_REPLY["content"])
        if not (reply and before_reply.startswith(prompt)):
            return ""
        opening = before_reply.removeprefix(prompt)
        marks = self.tokens.thought_marks
        if marks and marks.opening in opening:  # Empty thoughts, which a model that does not think never writes
            return ""
        return opening if opening.strip() else ""  # A space alone is part of the reply's first token.

    def text_before_answer(self, turns: Turns) -> str:
        """The prompt after which a reasoning model answers at once. Guides learn from answers, and judge them."""
        template = self._not_thinking()
        text = template.text(turns)
        marks = self.tokens.thought_marks
        if marks and marks.are_open_after(text):
            return f"{text}\n{marks.closing}\n\n"
        return text + template._answer_opening(turns)

    def before_answer(self, turns: Turns) -> Ids:
        """`text_before_answer`, encoded."""
        return self.encode(self.text_before_answer(turns))

    def end_of_turn(self) -> str:
        """The special token that follows a reply, if any. Some generation configs leave it out."""
        text = self.text([{"role": "user", "content": "Hello"}, _STAND_IN_REPLY], awaits_reply=False)
        _, _, after_reply = text.partition(_STAND_IN_REPLY["content"])
        special = self.tokens.special_pattern.match(after_reply.lstrip())
        return special[0] if special else ""

    def _around_reply(self, turns: Turns) -> _AroundReply:
        """Find the last message in the finished conversation.

        A template may rewrite earlier turns, or open thoughts in the prompt alone. The prompt is then no prefix of the
        whole, and the reply starts where another reply would make the text differ.
        """
        whole = self.text(turns, awaits_reply=False)
        before = self.text(turns[:-1])
        if not whole.startswith(before):
            with_another_reply = self.text([*turns[:-1], _STAND_IN_REPLY], awaits_reply=False)
            before = whole[: shared_length(whole, with_another_reply)]
        rest = whole[len(before) :]

        end = self.end_of_turn()
        if not (end and end in rest):  # A call of a tool may end with a token of its own.
            end = self._final_special_token(rest)
        reply = rest.partition(end)[0] if end else rest.rstrip()
        return _AroundReply(before, reply, end)

    def _final_special_token(self, text: str) -> str:
        """The special token that a text ends with, if any."""
        specials = self.tokens.special_pattern.findall(text)
        if specials and text.rstrip().endswith(specials[-1]):
            return specials[-1]
        return ""

    def exchange(self, turns: Turns) -> tuple[Ids, int]:
        """A finished conversation up to the token that ends its last message, and where that message starts."""
        before, reply, end = self._around_reply(turns)
        ids = self.encode(before + reply + end)
        if not end:
            ids = ids + self.tokens.ending
        return ids, shared_length(ids, self.encode(before))

    def answer(self, turns: Turns) -> Ids:
        """The last message as it follows `before_answer`, with no thoughts and no end."""
        reply = self._around_reply(turns).reply
        marks = self.tokens.thought_marks
        if marks:
            answer = marks.answer_in(reply)
            reply = "" if answer is None else answer
        opening = self._not_thinking()._answer_opening(turns[:-1])
        return self.encode(reply.removeprefix(opening), continues=True)

    def writes_calls(self, turns: Turns) -> bool:
        """Whether the last message's calls of tools show in the text."""
        without_calls = {name: value for name, value in turns[-1].items() if name != "tool_calls"}
        return self.text(turns, awaits_reply=False) != self.text([*turns[:-1], without_calls], awaits_reply=False)


class Lines(Template):
    """The template of an LM that has none: each turn ends with a line break, and a reply with EOS."""

    def text(self, turns: Turns, awaits_reply: bool = True) -> str:
        return "".join(f"{turn['content']}\n" for turn in turns)

    def encode(self, text: str, continues: bool = False) -> Ids:
        if continues:
            return self.tokens.continuations([text])[0]
        return self.tokens.context(self.tokens.encode([text])[0])

    def _answer_opening(self, turns: Turns) -> str:
        return ""

    def text_before_answer(self, turns: Turns) -> str:
        return self.text(turns)

    def _around_reply(self, turns: Turns) -> _AroundReply:
        return _AroundReply(self.text(turns[:-1]), turns[-1]["content"], "")


def template_of(tokens: Tokens, is_used: bool, variables: Mapping[str, Any] | None = None) -> Template:
    """The LM's own template if it `is_used`, and otherwise plain lines."""
    kind = Template if is_used else Lines
    return kind(tokens, variables or {})


def ends_of_turn(tokens: Tokens) -> Ids:
    """The id of the template's end of a turn, where there is a template and it has one."""
    if not tokens.tokenizer.chat_template:
        return []
    end = Template(tokens).end_of_turn()
    return [tokens.special[end]] if end else []
