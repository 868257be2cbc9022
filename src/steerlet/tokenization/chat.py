"""An LM's chat template. Its special tokens are tokens, and any that a message spells out are text."""

import inspect
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jinja2 import TemplateError

from steerlet.errors import UserError, first_line
from steerlet.tokenization.tokens import Ids, Tokens

Turns = list[dict[str, Any]]

# Between a special token's characters, it hides that token until the text is encoded.
_WEDGE = secrets.token_hex(16)
_STAND_IN_REPLY = {"role": "assistant", "content": f"\ue000{secrets.token_hex(16)}"}


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(one), len(other)))


def _wedged(value: Any, tokens: Tokens, kept: str = "") -> Any:
    """Each string within `value`. The special tokens that `kept` spells stay as they are."""
    if isinstance(value, str):
        return tokens.special_pattern.sub(lambda x: x[0] if x[0] in kept else _WEDGE.join(x[0]), value)
    if isinstance(value, Mapping):
        return {_wedged(name, tokens): _wedged(one, tokens, kept) for name, one in value.items()}
    return [_wedged(one, tokens, kept) for one in value] if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Template:
    """An LM's template, with the variables that `apply_chat_template` takes as keywords, such as `tools`."""

    tokens: Tokens
    variables: Mapping[str, Any] = field(default_factory=dict)

    def text(self, turns: Turns, awaits_reply: bool = True) -> str:
        """For `encode`, which takes the wedges out."""
        tokens, apply = self.tokens, self.tokens.tokenizer.apply_chat_template
        if not tokens.tokenizer.chat_template:
            raise UserError(
                "this LM has no chat template, so it takes no --chat, --system or messages. Give a plain prompt, or "
                "an instruction-tuned --lm."
            )
        reserved = {*inspect.signature(apply).parameters, *tokens.tokenizer.SPECIAL_TOKENS_ATTRIBUTES, "messages"}
        if taken := (reserved - {"tools", "documents"}) & self.variables.keys():
            raise UserError(f"chat_template_kwargs are the template's own variables, and {min(taken)!r} is none.")
        marks = "".join(tokens.thought_marks or ())
        hidden = [_wedged(turn, tokens, marks * (turn["role"] == "assistant")) for turn in turns]
        try:
            return apply(hidden, add_generation_prompt=awaits_reply, tokenize=False, **_wedged(self.variables, tokens))
        except (TemplateError, TypeError, ValueError) as error:  # A template is a program, and meets any values.
            raise UserError(f"this LM's chat template refuses the conversation: {first_line(error)}") from error

    def encode(self, text: str, continues: bool = False) -> Ids:
        tokens = self.tokens
        encode = tokens.continuations if continues else tokens.encode
        if _WEDGE not in text:
            return encode([text], reads_special=True)[0]
        first, *rest = tokens.special_pattern.split(text)
        ids = encode([first.replace(_WEDGE, "")])[0]
        for mark, after in zip(
            rest[::2], tokens.continuations([x.replace(_WEDGE, "") for x in rest[1::2]]), strict=True
        ):
            ids += [tokens.special[mark], *after]
        return tokens.checked(ids)

    def ids(self, turns: Turns, awaits_reply: bool = True) -> Ids:
        """What the LM is given for its reply, or else the finished conversation."""
        return self.encode(self.text(turns, awaits_reply))

    def _not_thinking(self) -> "Template":
        if not self.tokens.thought_marks:
            return self
        return replace(self, variables={**self.variables, "enable_thinking": False})

    def _answer_opening(self, turns: Turns) -> str:
        """What the template writes between its prompt and a reply's text, such as the mark of the final channel."""
        prompt = self.text(turns)
        whole = self.text([*turns, _STAND_IN_REPLY], False)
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
        return self.encode(self.text_before_answer(turns))

    def end_of_turn(self) -> str:
        """The special token that follows a reply, if any. Some generation configs leave it out."""
        text = self.text([{"role": "user", "content": "Hello"}, _STAND_IN_REPLY], False)
        found = self.tokens.special_pattern.match(text.partition(_STAND_IN_REPLY["content"])[2].lstrip())
        return found[0] if found else ""

    def _around_reply(self, turns: Turns) -> tuple[str, str, str]:
        """The finished conversation: what precedes its last message, that message, and the token that ends it.

        A template may rewrite earlier turns, or open thoughts in the prompt alone. The prompt is then no prefix of the
        whole, and the reply starts where another reply would make the text differ.
        """
        whole, prompt = self.text(turns, False), self.text(turns[:-1])
        other = prompt if whole.startswith(prompt) else self.text([*turns[:-1], _STAND_IN_REPLY], False)
        before, end = whole[: shared_length(whole, other)], self.end_of_turn()
        rest = whole[len(before) :]
        if not (end and end in rest):  # A call of a tool may end with a token of its own.
            end = next((x for x in self.tokens.special_pattern.findall(rest)[-1:] if rest.rstrip().endswith(x)), "")
        return before, rest.partition(end)[0] if end else rest.rstrip(), end

    def exchange(self, turns: Turns) -> tuple[Ids, int]:
        """A finished conversation up to the token that ends its last message, and where that message starts."""
        before, reply, end = self._around_reply(turns)
        ids = self.encode(before + reply + end) + ([] if end else self.tokens.ending)
        return ids, shared_length(ids, self.encode(before))

    def answer(self, turns: Turns) -> Ids:
        """The last message as it follows `before_answer`, with no thoughts and no end."""
        reply = self._around_reply(turns)[1]
        if marks := self.tokens.thought_marks:
            reply = marks.answer_in(reply) or ""
        opening = self._not_thinking()._answer_opening(turns[:-1])
        return self.encode(reply.removeprefix(opening), continues=True)

    def writes_calls(self, turns: Turns) -> bool:
        """Whether the last message's calls of tools show in the text."""
        bare = {name: value for name, value in turns[-1].items() if name != "tool_calls"}
        return self.text(turns, False) != self.text([*turns[:-1], bare], False)


class Lines(Template):
    """For an LM with no template: each turn ends with a line break, and a reply with EOS."""

    def text(self, turns: Turns, awaits_reply: bool = True) -> str:
        return "".join(f"{turn['content']}\n" for turn in turns)

    def encode(self, text: str, continues: bool = False) -> Ids:
        tokens = self.tokens
        return tokens.continuations([text])[0] if continues else tokens.context(tokens.encode([text])[0])

    def _answer_opening(self, turns: Turns) -> str:
        return ""

    def text_before_answer(self, turns: Turns) -> str:
        return self.text(turns)

    def _around_reply(self, turns: Turns) -> tuple[str, str, str]:
        return self.text(turns[:-1]), turns[-1]["content"], ""


def template_of(tokens: Tokens, is_used: bool, variables: Mapping[str, Any] | None = None) -> Template:
    return (Template if is_used else Lines)(tokens, variables or {})


def ends_of_turn(tokens: Tokens) -> Ids:
    """The id of the template's end of a turn, where there is a template and it has one."""
    end = Template(tokens).end_of_turn() if tokens.tokenizer.chat_template else ""
    return [tokens.special[end]] if end else []
