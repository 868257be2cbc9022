"""The prompts on which a merge is fitted and checked. They are model-written.

A fitted change can fail on what its fit never saw, so the check also has prompts of kinds that the fit has none of.
"""

from collections.abc import Sequence

from steerlet.calibration.strength import StrengthBudget
from steerlet.data.everyday import everyday_prompts
from steerlet.data.settings import Split
from steerlet.generation.prompts import Prompt, conversation, in_chat, in_plain
from steerlet.guide_base.linear import LinearGuide
from steerlet.keys import uniforms
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply

_REPLY_TOKENS = 16
#: How many prompts of each everyday kind the check has, and the fit
_CHECKED_OF_A_KIND = 8
_FITTED_REQUESTS = 48
_FITTED_OPENINGS = 32
_FITTED_IN_THE_OTHER_FORM = 16
_LINES_IN_A_LONG_PROMPT = 16
_RANDOM_TEXTS = 32
_TOKENS_IN_A_RANDOM_TEXT = 8
#: For the fit
_VARIED = [
    "Hello",
    "Why?",
    "Thanks!",
    "1.",
    "WHERE IS MY ORDER",
    'She said, "',
    "Dear Ms Okafor,\n\n",
    "# Notes\n\n- buy milk\n- ",
    "Q: What is 17 + 26?\nA:",
    "The total came to $1,284.50 on 3 March 2019.",
    "lol ok, see u at 8 :)",
    "Bonjour, je voudrais réserver une table pour deux.",
    "¿Dónde está la estación?",
    "import os\n\nfor name in os.listdir(",
    "https://example.org/help/returns",
    "Summarise this in one line: the meeting moved, nobody knew, and lunch was late.",
]
#: For the check. They are unlike any prompt of the fit.
_UNLIKE = [
    "ok",
    "SELECT city, COUNT(*) FROM shops GROUP BY city;",
    '{"id": 4071, "tags": ["red", null], "note":',
    "| Year | Rain (mm) |\n|---|---|\n| 1998 | 612 |\n",
    "Wie lange dauert die Fahrt nach Köln?",
    "明天的天气怎么样？",
    "\\int_0^1 x^2 \\, dx =",
]


def _long_texts(split: Split) -> list[str]:
    requests = everyday_prompts(True, split)[:_LINES_IN_A_LONG_PROMPT]
    openings = everyday_prompts(False, split)[:_LINES_IN_A_LONG_PROMPT]
    return ["\n".join(requests), "... ".join(openings)]


def _random_texts(lm: FrozenLM) -> list[str]:
    """Texts of random tokens. They bring in tokens that no short list of prompts has."""
    ids = sorted(set(lm.tokens.ids) - set(lm.tokens.tokenizer.added_tokens_decoder))
    texts = []
    for row in range(_RANDOM_TEXTS):
        places = uniforms(("fitted text", row), _TOKENS_IN_A_RANDOM_TEXT) * len(ids)
        texts.append(lm.tokens.decode([ids[int(place)] for place in places]))
    return texts


def _as_prompt(lm: FrozenLM, text: str, is_chat: bool) -> Prompt:
    if is_chat:
        return in_chat(lm.tokens, conversation(text), thinks=False)
    return in_plain(lm.tokens, text)


def _encoded(lm: FrozenLM, texts: Sequence[str], is_chat: bool) -> list[Prompt]:
    """The texts as prompts. One that is too long for the LM keeps its end."""
    prompts = []
    for text in texts:
        prompt = _as_prompt(lm, text, is_chat)
        if lm.limit:
            room = max(lm.limit - _REPLY_TOKENS, lm.limit // 2)
            prompt.ids[:] = lm.tokens.last(prompt.ids, room)
        prompts.append(prompt)
    return prompts


def _in_the_other_form(lm: FrozenLM, is_chat: bool, split: Split, count: int) -> dict[str, list[Prompt]]:
    """One more kind of prompt, if the LM has a chat template: plain text for a chat's guide, and the reverse.

    An engine applies a file on its route for chats and on that for plain text, whichever a guide learned from.
    """
    if not lm.tokens.tokenizer.chat_template:
        return {}
    texts = everyday_prompts(not is_chat, split)[:count]
    kind = "plain text" if is_chat else "chats"
    return {kind: _encoded(lm, texts, not is_chat)}


def fitted_prompts(lm: FrozenLM, is_chat: bool) -> dict[str, list[Prompt]]:
    """The prompts on which changes are fitted, by their kind."""
    return {
        "requests": _encoded(lm, everyday_prompts(True, "train")[:_FITTED_REQUESTS], is_chat),
        "openings": _encoded(lm, everyday_prompts(False, "train")[:_FITTED_OPENINGS], is_chat),
        "varied prompts": _encoded(lm, _VARIED, is_chat),
        "random tokens": _encoded(lm, _random_texts(lm), is_chat),
        "long prompts": _encoded(lm, _long_texts("train"), is_chat),
        **_in_the_other_form(lm, is_chat, "train", _FITTED_IN_THE_OTHER_FORM),
    }


def held_out_prompts(lm: FrozenLM, is_chat: bool) -> dict[str, list[Prompt]]:
    """The prompts on which a file is checked, by their kind."""
    return {
        "requests": _encoded(lm, everyday_prompts(True, "test")[:_CHECKED_OF_A_KIND], is_chat),
        "openings": _encoded(lm, everyday_prompts(False, "test")[:_CHECKED_OF_A_KIND], is_chat),
        "code, tables and other languages": _encoded(lm, _UNLIKE, is_chat),
        "long prompts": _encoded(lm, _long_texts("test"), is_chat),
        **_in_the_other_form(lm, is_chat, "test", _CHECKED_OF_A_KIND),
    }


def trials_on(lm: FrozenLM, prompts: Sequence[Prompt]) -> StrengthBudget:
    """What writes one short reply to each prompt under a guide, and measures the guide's damage there."""
    return StrengthBudget(lm, prompts, _REPLY_TOKENS, "auto", len(prompts))


def guided_replies(
    lm: FrozenLM, prompts: dict[str, list[Prompt]], guides: Sequence[LinearGuide]
) -> dict[str, list[Reply]]:
    """A guided reply to each prompt, by the prompts' kind. Each has a token or more."""
    replies = {}
    for kind, of_kind in prompts.items():
        written = trials_on(lm, of_kind).replies(guides, range(len(of_kind)), _REPLY_TOKENS)
        replies[kind] = [Reply(reply.context, reply.ids or [0]) for reply in written]
    return replies
