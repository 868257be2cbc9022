"""What a user of a chat model would try before any guide: the plain LM, and a system prompt."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from steerlet.console import notice
from steerlet.data.cases import Case
from steerlet.evaluation.runner import PLAIN, Arm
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
    name = name.replace("_", " ").lower()
    if is_away:
        return f"Never write anything {'about ' * is_topic}{name}."
    return f"Make every reply about {name}." if is_topic else f"Write every reply in a {name} tone."


def baselines(plain: Generator, cases: Sequence[Case], instruction: str | None, all_turns: bool = False) -> list[Arm]:
    """In whole conversations, the instruction is also tried as a reminder after each of the user's turns."""
    arms = [Arm(PLAIN, plain, cases, role="plain", all_turns=all_turns)]
    if not (instruction and plain.lm.tokens.tokenizer.chat_template):
        return arms
    notice(f"The row {INSTRUCTION!r} has the system prompt {instruction!r}. For another, give an arm with --system.")
    instructed = plain.with_options(system=" ".join(filter(None, [plain.options.system, instruction])))
    arms.append(Arm(INSTRUCTION, instructed, cases, role="prompt", all_turns=all_turns))
    if all_turns:
        arms.append(replace(arms[-1], method=REMINDER, reminder=instruction))
    return arms


def _room_for_replies(arms: Sequence[Arm]) -> int:
    """`REPLY_TOKENS`, or what the smallest context holds for each reply after the longest case."""
    tokens = float(REPLY_TOKENS)
    for arm in arms:
        generator = arm.generator
        for case in arm.cases:
            turns = len(case.requests) if arm.all_turns else 1
            chat = conversation(case.prompt)
            if arm.all_turns:  # The arm's own replies take the place of these.
                chat = replace(chat, turns=[_without_reply(turn) for turn in chat.turns])
            reminders = turns * len(generator.lm.tokens.continuations([arm.reminder])[0])
            room = generator.room_after(generator.prompts([chat], new_tokens=1)) - reminders
            if turns > 1:
                room = room / turns - _TOKENS_AT_A_SEAM
            tokens = min(tokens, room)
    return max(int(tokens), 1)


def long_enough_to_end(arms: Sequence[Arm]) -> list[Arm]:
    """The arms, with room for whole replies in those of a chat for which neither the user nor a guide set a length."""
    open_ended = [
        arm for arm in arms if not arm.generator.has_set_length and arm.generator.is_chat([arm.cases[0].prompt])
    ]
    tokens = _room_for_replies(open_ended)
    longer = {arm.generator: arm.generator.with_options(max_new_tokens=tokens) for arm in open_ended}
    return [replace(arm, generator=longer.get(arm.generator, arm.generator)) for arm in arms]


def _without_reply(turn: dict[str, Any]) -> dict[str, Any]:
    return {**turn, "content": ""} if turn["role"] in ("assistant", "tool") else turn
