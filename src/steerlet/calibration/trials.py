"""The prompts on which a guide is tried: a user's own, or everyday ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from steerlet.data.everyday import everyday_prompts
from steerlet.data.messages import Chat
from steerlet.data.settings import Split
from steerlet.errors import UserError
from steerlet.generation.prompts import Prompt, conversation, in_chat, in_plain
from steerlet.keys import permutation
from steerlet.lm.frozen import FrozenLM

TRIAL_PROMPTS = 32
#: A prompt must leave the LM's context room for so many tokens.
_SHORTEST_REPLY = 2


def instructed(chat: Chat, instruction: str | None) -> Chat:
    """The chat with an instruction at the end of the user's last turn. After a tool's turn it is a system prompt."""
    *earlier_turns, last_turn = chat.turns
    if not instruction or last_turn["role"] != "user":
        return conversation(chat, instruction)
    content = f"{last_turn['content']}\n\n{instruction}"
    return Chat([*earlier_turns, dict(last_turn, content=content)], chat.variables)


@dataclass(frozen=True)
class TrialPrompts:
    """The source of each split's trial prompts.

    Validation takes the user's requests from one end of a shuffle, and training from the other. The test always takes
    everyday ones. `variables` go to the chat template.
    """

    user_requests: Sequence[str | Chat] | None
    is_chat: bool
    variables: dict[str, Any] | None

    def _requests(self, split: Split) -> Sequence[str | Chat]:
        if not self.user_requests or split == "test":
            return everyday_prompts(self.is_chat, split)
        order = permutation(("prompts",), len(self.user_requests))
        if split == "train":
            order = order[::-1]
        rows = islice(cycle(order), 2 * TRIAL_PROMPTS)  # Where there are few, they repeat.
        return [self.user_requests[row] for row in rows]

    def _prompt(self, request: str | Chat, lm: FrozenLM, instruction: str | None) -> Prompt:
        if self.is_chat:
            chat = conversation(request, None, self.variables)
            return in_chat(lm.tokens, instructed(chat, instruction), thinks=False)
        if not isinstance(request, str):
            raise UserError("the prompts hold conversations, and this LM is not read as a chat model.")
        return in_plain(lm.tokens, request)

    def of(self, split: Split, lm: FrozenLM, instruction: str | None = None) -> list[Prompt]:
        """The prompts of a split. In a chat, each ends with the instruction, if there is one."""
        prompts = [self._prompt(request, lm, instruction) for request in self._requests(split)]
        for prompt in prompts:
            lm.check_room(len(prompt.context(lm.tokens)), _SHORTEST_REPLY, "a prompt", "Give shorter prompts.")
        return prompts
