"""What a user of a chat model would try before any guide: the plain LM, and a system prompt."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from steerlet.console import notice
from steerlet.data.cases import Case
from steerlet.data.messages import Chat
from steerlet.evaluation.runner import PLAIN, Arm
from steerlet.evaluation.tasks import way_of_asking
from steerlet.generation.generator import Generator
from steerlet.generation.prompts import conversation

INSTRUCTION = "instruction"
REMINDER = "instruction at every turn"
NO_CLICHES = "Write as a person would, in plain words. Avoid clichés, stock phrases and purple prose."
#: The most tokens of a chat's reply, where neither the user nor a guide says. Nearly all replies end before that.
REPLY_TOKENS = 512
#: A reply may take a few more tokens when it is read again as a part of the history.
_TOKENS_AT_A_SEAM = 4


def instruction_for(name: str, is_topic: bool, is_away: bool = False) -> str:
    """The system prompt that asks for a topic or a tone, or with `is_away` forbids it."""
    name = name.replace("_", " ").lower()
    if is_away and is_topic:
        return f"Never write anything about {name}."
    if is_away:
        return f"Never write anything {name}."
    if is_topic:
        return f"Make every reply about {name}."
    return f"Write every reply in a {name} tone."


def baselines(plain: Generator, cases: Sequence[Case], instruction: str | None, all_turns: bool = False) -> list[Arm]:
    """The arms of the plain LM and, on a chat model, of the instruction as a system prompt.

    In whole conversations, the instruction is also tried as a reminder after each of the user's turns.
    """
    arms = [Arm(PLAIN, plain, cases, role="plain", all_turns=all_turns)]
    if not (instruction and plain.lm.tokens.tokenizer.chat_template):
        return arms
    notice(f"The row {INSTRUCTION!r} has the system prompt {instruction!r}. For another, give an arm with --system.")
    system = f"{plain.options.system} {instruction}" if plain.options.system else instruction
    instructed = plain.with_options(system=system)
    arms.append(Arm(INSTRUCTION, instructed, cases, role="prompt", all_turns=all_turns))
    if all_turns:
        arms.append(replace(arms[-1], method=REMINDER, reminder=instruction))
    return arms


def _without_replies(chat: Chat) -> Chat:
    """The conversation with its replies and its tools' results emptied."""
    turns = []
    for turn in chat.turns:
        if turn["role"] in ("assistant", "tool"):
            turns.append({**turn, "content": ""})
        else:
            turns.append(turn)
    return replace(chat, turns=turns)


def _room_for_a_reply(arm: Arm) -> float:
    """The tokens that the LM's context holds for each reply, in the arm's tightest case."""
    generator = arm.generator
    reminder_tokens = len(generator.lm.tokens.continuations([arm.reminder])[0])
    rooms = []
    for row, case in enumerate(arm.cases):
        chat = conversation(case.prompt)
        turns = 1
        if arm.all_turns:  # The arm's own replies take the place of the case's.
            chat = _without_replies(chat)
            turns = len(case.requests)
        prompts = generator.prompts([chat], first_row=row, new_tokens=1)
        room = generator.room_after(prompts) - turns * reminder_tokens
        if turns > 1:
            room = room / turns - _TOKENS_AT_A_SEAM
        rooms.append(room)
    return min(rooms)


def _what_decides_room(arm: Arm) -> Hashable:
    """A key that two arms share only if they have the same room. Most guides take none, and so are not in it."""
    generator = arm.generator
    if not generator.is_autoregressive:  # Its guides may give the LM a prompt of their own.
        return arm
    additions = []
    for preferences in generator.preferences:
        if preferences.separator or preferences.lookahead:
            additions.append((preferences.separator, preferences.lookahead))
    return id(arm.cases), arm.all_turns, arm.reminder, generator.lm.limit, way_of_asking(generator), tuple(additions)


def _room_for_replies(arms: Sequence[Arm]) -> int:
    """`REPLY_TOKENS`, or what the smallest context holds for each reply after the longest case."""
    distinct = {_what_decides_room(arm): arm for arm in arms}
    rooms = [_room_for_a_reply(arm) for arm in distinct.values()]
    return max(int(min([REPLY_TOKENS, *rooms])), 1)


def _is_open_ended(arm: Arm) -> bool:
    """Whether the arm replies in a chat, and neither the user nor a guide has set a length."""
    return not arm.generator.has_set_length and arm.generator.is_chat([arm.cases[0].prompt])


def long_enough_to_end(arms: Sequence[Arm]) -> list[Arm]:
    """The arms, with room for whole replies in those of a chat for which neither the user nor a guide set a length."""
    open_ended = [arm for arm in arms if _is_open_ended(arm)]
    tokens = _room_for_replies(open_ended)
    # Arms that share a generator go on sharing one.
    longer = {arm.generator: arm.generator.with_options(max_new_tokens=tokens) for arm in open_ended}
    return [replace(arm, generator=longer.get(arm.generator, arm.generator)) for arm in arms]
