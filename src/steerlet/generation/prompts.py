"""From the user's text to the tokens that the LM continues."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from steerlet.errors import UserError
from steerlet.lm.tokens import Ids, Tokens

_PLACEHOLDER = "STEERLET-USER-TEXT"


@dataclass(frozen=True)
class Prompt:
    """The LM continues `ids`, which have no BOS. Where they hold a chat template, `as_asked` is the text without it."""

    text: str
    ids: Ids
    as_asked: Ids | None = field(default=None, kw_only=True)

    @property
    def for_scorers(self) -> Ids:
        return self.ids if self.as_asked is None else self.as_asked


def checked(prompts: str | Iterable[str]) -> list[str]:
    texts = [prompts] if isinstance(prompts, str) else list(prompts)
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
            raise UserError(f"prompt {number} is not valid text. Give a string that UTF-8 can hold.")
    return texts


def in_chat(tokens: Tokens, texts: list[str]) -> list[Ids]:
    """Each text as a user's turn. The template's special tokens are tokens, and any that a text spells out are text."""
    tokenizer = tokens.tokenizer
    if not tokenizer.chat_template:
        raise UserError("this LM has no chat template. Leave out --chat, or give an instruction-tuned --lm.")
    turn = [{"role": "user", "content": _PLACEHOLDER}]
    whole = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    before, _, after = whole.partition(_PLACEHOLDER)
    special = [token.content for token in tokenizer.added_tokens_decoder.values()]
    # The plain text beside the user's is tokenised together with it, as it would be in one string.
    start = max((before.rfind(mark) + len(mark) for mark in special if mark in before), default=0)
    end = min((after.find(mark) for mark in special if mark in after), default=len(after))
    opening, closing = (tokenizer.encode(part, add_special_tokens=False) for part in (before[:start], after[end:]))
    opening = opening[1:] if opening[:1] == tokens.start != [] else opening
    turns = tokens.encode([before[start:] + text + after[:end] for text in texts])
    return [tokens.checked(opening + ids + closing) for ids in turns]
