"""An LM's chat template. Its special tokens are tokens, and any that a message spells out are text."""

import re
import secrets

from jinja2 import TemplateError

from steerlet.errors import UserError, first_line
from steerlet.lm.tokens import ENCODING, Ids, Tokens


def _marks(tokens: Tokens) -> dict[str, int]:
    return {one.content: index for index, one in tokens.tokenizer.added_tokens_decoder.items() if one.special}


def _any_of(marks: dict[str, int]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(marks, key=len, reverse=True))) or '(?!)'})")


def _rendered(tokens: Tokens, turns: list[dict[str, str]], awaits_reply: bool = True) -> str:
    if not tokens.tokenizer.chat_template:
        raise UserError(
            "this LM has no chat template, so it takes no --chat, --system or messages. Give a plain prompt, or an "
            "instruction-tuned --lm."
        )
    try:
        return tokens.tokenizer.apply_chat_template(turns, add_generation_prompt=awaits_reply, tokenize=False)
    except TemplateError as error:
        raise UserError(f"this LM's chat template refuses the conversation: {first_line(error)}") from error


def templated(tokens: Tokens, turns: list[dict[str, str]], awaits_reply: bool = True) -> Ids:
    """What the LM is given for its reply, or else the finished conversation, without BOS."""
    marks, wedge = _marks(tokens), secrets.token_hex(16)
    pattern = _any_of(marks)
    # A wedge between its characters hides a special token from the split below.
    hidden = [{**turn, "content": pattern.sub(lambda found: wedge.join(found[0]), turn["content"])} for turn in turns]
    whole = _rendered(tokens, hidden, awaits_reply)
    if hidden == turns:
        with ENCODING:
            ids = tokens.tokenizer.encode(whole, add_special_tokens=False, verbose=False)
    else:
        parts = (([marks[x]] if x in marks else tokens.encode([x.replace(wedge, "")])[0]) for x in pattern.split(whole))
        ids = [token for part in parts for token in part]
    return tokens.checked(ids[1:] if ids[:1] == tokens.start != [] else ids)


def end_of_turn(tokens: Tokens) -> Ids:
    """The special token that the template puts after a reply, if any. Some generation configs leave it out."""
    reply, marks = secrets.token_hex(16), _marks(tokens)
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": reply}]
    found = _any_of(marks).match(_rendered(tokens, turns, False).partition(reply)[2].lstrip())
    return [marks[found[0]]] if found else []


def before_reply(tokens: Tokens, turns: list[dict[str, str]], uses_template: bool) -> Ids:
    """With no template, each turn ends with a line break."""
    return (
        templated(tokens, turns) if uses_template else tokens.encode(["".join(f"{x['content']}\n" for x in turns)])[0]
    )
